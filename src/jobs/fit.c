#include "jobs/fit.h"

#include "base/decimal.h"
#include "base/sizes.h"
#include "jobs/fit_state.h"
#include "placing/reading.h"

#include <unistd.h>

enum { ASSUMED_STEPS = 100 };

static bool open_export(fit *self, const osp_rows *rows, const osp_rows *eval_rows,
                        osp_error *error) {
    export_job_close(&self->export);
    bool done =
        export_job_open(&self->export, self->placed, self->folder, EXPORT_OF_RUN, true, error);
    self->export.rows[0] = rows ? rows->path : NULL;
    self->export.rows[1] = eval_rows ? eval_rows->path : NULL;
    return done;
}

static bool prepare(fit *self, const osp_rows *rows, const osp_rows *eval_rows, osp_error *error) {
    recipe *how = &self->session->trainer.recipe;
    if (!training_begin(self->session, error))
        return false;
    if (self->session->trainer.steps)
        return FAIL(error, OSP_ERROR_USAGE,
                    "this engine has already trained; open a new one for a whole run");
    *how = self->runtime->settings.recipe;
    bool has_folder = !self->runtime->options.dry_run && runtime_is_leader(self->runtime);
    if (!fit_check_leader_has_checkpoints(self, error) ||
        (has_folder && (!open_export(self, rows, eval_rows, error) ||
                        !fit_check_folder(self, error) || !fit_recall_beginning(self, error))) ||
        !comm_share(self->runtime->comm, "the batch size", &how->step_rows, sizeof how->step_rows,
                    error) ||
        !placed_read_training(self->placed, rows, how->packing, ASSUMED_STEPS * how->step_rows,
                              &self->training, &self->evaluation, error) ||
        !training_learn_end_tokens(self->session, error) ||
        (eval_rows && !placed_read_samples(self->placed, eval_rows, 0, &self->evaluation, error)) ||
        !training_settle(self->session, self->training.count, error))
        return false;
    // Again, since the rows may have given the export end tokens of its own.
    return open_export(self, rows, eval_rows, error) &&
           (!has_folder || fit_survey_folder(self, error)) &&
           comm_share(self->runtime->comm, "whether the run is finished", &self->finished,
                      sizeof self->finished, error);
}

static bool plan_run(fit *self, osp_error *error) {
    const recipe *how = &self->session->trainer.recipe;
    workload job = training_workload(
        self->session, &self->training,
        divide_up(min64(how->step_rows, self->training.count), comm_ranks(self->runtime->comm)));
    job.evaluates = self->evaluates;
    job.longest = max64(job.longest, self->evaluation.facts.longest_row);
    job.tokens = max64(job.tokens, job.longest);
    job.other_bytes = 256 * KIB; // for the log
    job = placed_workload(self->placed, job);
    return placed_plan(self->placed, &job, error);
}

static bool evaluate_if_due(fit *self, bool last, osp_error *error) {
    int64_t step = self->session->trainer.steps,
            interval = fit_whole_steps(self, self->runtime->options.eval_steps);
    if (!self->evaluation.data || !(last || (interval && step % interval == 0)))
        return true;
    osp_score score;
    if (!evaluate(&self->loaded->model, &self->evaluation, &self->placed->batch, NULL, NULL, &score,
                  error))
        return false;
    notify(&self->runtime->observer, "Evaluation after step %lld: loss %s, perplexity %s",
           (long long)step, decimal_round(score.loss, 5).text,
           decimal_round(score.perplexity, 5).text);
    return !self->log || train_log_eval(self->log, step, &score, error);
}

static void notify_trained(const fit *self, int64_t tokens, double seconds, double first_loss,
                           double last_loss) {
    notify(&self->runtime->observer,
           "Trained on %lld tokens in %s s, %.0f a second; the loss went from %s to %s",
           (long long)tokens,
           decimal_round(seconds < 100 ? seconds : round(seconds), seconds < 100 ? 3 : 9).text,
           (double)tokens / seconds, decimal_round(first_loss, 4).text,
           decimal_round(last_loss, 4).text);
}

static bool take_steps(fit *self, osp_error *error) {
    const osp_observer *observer = &self->runtime->observer;
    trainer *state = &self->session->trainer;
    osp_progress progress = {"training", "steps", state->steps, state->recipe.total_steps, 0};
    double start = self->saved_at = monotonic_seconds(), logged_at = start, first_loss = 0;
    osp_step step = {0};
    notify_progress(observer, progress);
    while (state->steps < state->recipe.total_steps) {
        if (!batch_of_step(&self->placed->batch, &self->training, &state->recipe, state->steps,
                           self->runtime->comm, error))
            return false;
        bool stepped =
            trainer_step(state, &self->loaded->model, &self->placed->batch, &step, error);
        if (!stepped && error->status != OSP_ERROR_DIVERGED)
            return false;
        step.seconds = monotonic_seconds() - logged_at;
        logged_at += step.seconds;
        first_loss = progress.tokens ? first_loss : step.loss;
        progress.done = state->steps;
        progress.tokens += state->step_tokens;
        if (self->log && !train_log_step(self->log, &step, error))
            return false;
        if (observer->step)
            observer->step(observer->context, &step);
        notify_progress(observer, progress);
        bool last = progress.done == progress.total;
        if (!stepped || !evaluate_if_due(self, last, error) ||
            (!last && !fit_save_if_due(self, error)))
            return false;
    }
    if (!state->updates)
        return FAIL(error, OSP_ERROR_DIVERGED,
                    "every step was skipped, since its gradients were not finite, so nothing was "
                    "learned; check the model's weights%s",
                    state->recipe.compute_type == DTYPE_F16
                        ? ", or take more steps so that the loss scale can fall, or train in bf16"
                        : "");
    if (progress.tokens)
        notify_trained(self, progress.tokens, monotonic_seconds() - start, first_loss, step.loss);
    return true;
}

static bool begin(fit *self, osp_error *error) {
    bool leads = runtime_is_leader(self->runtime);
    if ((leads && (!fit_clear_leftovers(self, error) || !fit_check_disk(self, error))) ||
        !comm_meet(self->runtime->comm, "checking the disk", (rank_note){0}, error))
        return false;
    placed_announce(self->placed);
    if (!placed_carry_out_plan(self->placed, error) ||
        (leads && (!fit_lock_folder(self, error) || !fit_check_file_sizes(self, error))) ||
        (self->runtime->options.resume && !fit_resume(self, error)))
        return false;
    return !leads || (fit_take_folder(self, error) &&
                      (self->log = train_log_open(self->folder, self->session->trainer.steps,
                                                  &self->runtime->observer, error)));
}

static bool run(fit *self, osp_error *error) {
    if (self->finished)
        return (!runtime_is_leader(self->runtime) || fit_clear_leftovers(self, error)) &&
               fit_adopt_export(self, error);
    if (!plan_run(self, error))
        return false;
    if (self->runtime->options.dry_run)
        return placed_forecast(self->placed, error);
    // After this meeting, all ranks reach fit_rescue or none does.
    if (!comm_vote(self->runtime->comm, "beginning", begin(self, error), error))
        return false;
    bool logged = take_steps(self, error) && (!self->log || train_log_sync(self->log, error));
    if (!comm_vote(self->runtime->comm, "exporting",
                   logged && export_job_write(&self->export, error), error))
        return fit_rescue(self, logged, error);
    notify(&self->runtime->observer, "Saved the %s in %s",
           loaded_has_adapter(self->loaded) ? "adapter" : "model", self->folder);
    return true;
}

bool fit_run(training_session *session, const osp_rows *rows, const osp_rows *eval_rows,
             const char *folder, osp_error *error) {
    if (!folder && !session->runtime->options.dry_run)
        return FAIL(error, OSP_ERROR_USAGE, "training needs an output folder");
    const bool holds_out = session->runtime->options.eval_fraction > 0;
    if (holds_out && eval_rows)
        return FAIL(error, OSP_ERROR_USAGE, "give --eval-data or --eval-fraction, not both");
    fit self = {.runtime = session->runtime,
                .loaded = session->loaded,
                .placed = session->placed,
                .session = session,
                .folder = folder,
                .evaluates = eval_rows || holds_out,
                .lock = -1};
    placed_begin_job(self.placed);
    bool done = prepare(&self, rows, eval_rows, error) && run(&self, error);
    train_log_close(self.log);
    if (self.lock >= 0)
        close(self.lock);
    export_job_close(&self.export);
    buffer_free(&self.checkpoints);
    buffer_free(&self.leftovers);
    buffer_free(&self.to_remove);
    samples_close(&self.training);
    samples_close(&self.evaluation);
    return done;
}
