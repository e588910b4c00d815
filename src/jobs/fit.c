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
    self->export.rows[0] = rows;
    self->export.rows[1] = eval_rows;
    return done;
}

static bool prepare(fit *self, const osp_rows *rows, const osp_rows *eval_rows, osp_error *error) {
    recipe *how = &self->session->trainer.recipe;
    if (!fit_check_evaluation_flags(self, error) || !training_begin(self->session, error))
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
        (eval_rows && !placed_read_held_out(self->placed, eval_rows, &self->evaluation, error)) ||
        !training_settle(self->session, self->training.count, error))
        return false;
    fit_settle_rule(self);
    // Again, since the rows may have given the export end tokens of its own.
    return open_export(self, rows, eval_rows, error) &&
           (!has_folder || fit_survey_folder(self, error)) &&
           comm_share(self->runtime->comm, "whether the run is finished", &self->finished,
                      sizeof self->finished, error) &&
           comm_share(self->runtime->comm, "where it ended", &self->ended_at, sizeof self->ended_at,
                      error);
}

static bool plan_run(fit *self, osp_error *error) {
    const recipe *how = &self->session->trainer.recipe;
    workload job = training_workload(
        self->session, &self->training,
        divide_up(min64(how->step_rows, self->training.count), comm_ranks(self->runtime->comm)));
    job.evaluates = self->evaluates;
    job.longest = max64(job.longest, self->evaluation.facts.longest_row);
    job.tokens = max64(job.tokens, job.longest);
    job.other_bytes = LOG_MEMORY_BYTES;
    self->job = job;
    return fit_plan(self, error);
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

// A step that shows the run to have diverged is still logged.
static bool take_step(fit *self, osp_progress *progress, osp_error *error) {
    trainer *state = &self->session->trainer;
    const double start = monotonic_seconds();
    osp_step step = {0};
    if (!batch_of_step(&self->placed->batch, &self->training, &state->recipe, state->steps,
                       self->runtime->comm, error))
        return false;
    self->is_saved = false;
    bool stepped = trainer_step(state, &self->loaded->model, &self->placed->batch, &step, error);
    if (!stepped && error->status != OSP_ERROR_DIVERGED)
        return false;
    step.seconds = monotonic_seconds() - start;
    progress->done = state->steps;
    progress->tokens += state->step_tokens;
    if (!fit_log_step(self, &step, error))
        return false;
    notify_progress(&self->runtime->observer, *progress);
    if (stepped)
        return fit_call_back_step(self, error);
    (void)fit_call_back_step(self, &(osp_error){0});
    return false;
}

static bool take_steps(fit *self, osp_error *error) {
    const osp_observer *observer = &self->runtime->observer;
    const trainer *state = &self->session->trainer;
    const int64_t steps_before = state->steps;
    if (!steps_before && self->runtime->options.eval_on_start && !fit_evaluate(self, error))
        return false;
    osp_progress progress = {"training", "steps", state->steps, state->recipe.total_steps, 0};
    double start = self->saved_at = monotonic_seconds(), first_loss = 0;
    notify_progress(observer, progress);
    while (!fit_is_over(self)) {
        if (!take_step(self, &progress, error))
            return false;
        if (fit_evaluation_is_due(self)) {
            if (!fit_evaluate(self, error))
                return false;
            notify_progress(observer, progress); // in place of the evaluation's
        }
        if (state->steps == steps_before + 1)
            first_loss = self->latest.step.loss;
        if (fit_is_over(self))
            break;
        if (!fit_save_if_due(self, error))
            return false;
        fit_announce_end(self, state->steps - steps_before, monotonic_seconds() - start);
    }
    if (self->evaluates && state->scores.latest.step != state->steps && !fit_evaluate(self, error))
        return false;
    if (state->steps < state->recipe.total_steps)
        notify(observer,
               "Stopping early after step %lld of %lld: %lld score%s in a row brought no gain",
               (long long)state->steps, (long long)state->recipe.total_steps,
               (long long)state->scores.misses, state->scores.misses == 1 ? "" : "s");
    if (!state->updates)
        return FAIL(error, OSP_ERROR_DIVERGED,
                    "every step was skipped, since its gradients were not finite, so nothing was "
                    "learned; check the model's weights%s",
                    state->recipe.compute_type == DTYPE_F16
                        ? ", or take more steps so that the loss scale can fall, or train in bf16"
                        : "");
    if (progress.tokens)
        notify_trained(self, progress.tokens, monotonic_seconds() - start, first_loss,
                       self->latest.step.loss);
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
    fit_adopt_scores(self);
    return !leads || (fit_take_folder(self, error) && fit_open_log(self, error));
}

static bool finish(fit *self, osp_error *error) {
    return fit_save_last(self, error) && fit_load_best(self, error) && fit_export(self, error);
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
    if (!comm_vote(self->runtime->comm, "exporting", logged && finish(self, error), error))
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
    session->run_folder = folder;
    bool done = prepare(&self, rows, eval_rows, error) && run(&self, error);
    session->run_folder = NULL;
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
