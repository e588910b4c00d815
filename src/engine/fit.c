// A whole training run, from the checks before it to the export.
#include "engine/fit.h"

#include "base/decimal.h"
#include "base/sizes.h"

#include <unistd.h>

enum { ASSUMED_STEPS = 100 };

static bool open_export(fit *self, const osp_rows *rows, const osp_rows *eval_rows,
                        osp_error *error) {
    export_job_close(&self->export);
    bool done = export_job_open(&self->export, self->engine, self->folder, EXPORT_OF_RUN, error);
    self->export.rows[0] = rows ? rows->path : NULL;
    self->export.rows[1] = eval_rows ? eval_rows->path : NULL;
    return done;
}

static bool prepare(fit *self, const osp_rows *rows, const osp_rows *eval_rows, osp_error *error) {
    osp_engine *engine = self->engine;
    recipe *how = &engine->trainer.recipe;
    if (!engine_begin_training(engine, error))
        return false;
    if (engine->trainer.steps)
        return FAIL(error, OSP_ERROR_USAGE,
                    "this engine has already trained; open a new one for a whole run");
    *how = engine->settings.recipe;
    bool has_folder = !engine->options.dry_run && engine_leads(engine);
    if (!fit_check_leader_has_checkpoints(self, error) ||
        (has_folder && (!open_export(self, rows, eval_rows, error) ||
                        !fit_check_folder(self, error) || !fit_recall_beginning(self, error))) ||
        !comm_share(engine->comm, "the batch size", &how->step_rows, sizeof how->step_rows,
                    error) ||
        !engine_read_samples(engine, rows, how->packing, ASSUMED_STEPS * how->step_rows,
                             &self->training, error) ||
        !engine_learn_end_tokens(engine, error) ||
        (eval_rows &&
         !engine_read_samples(engine, eval_rows, false, 0, &self->evaluation, error)) ||
        !(engine->settled = recipe_settle(how, self->training.count, error)))
        return false;
    // Again, since the rows may have given the export end tokens of its own.
    return open_export(self, rows, eval_rows, error) &&
           (!has_folder || fit_survey_folder(self, error)) &&
           comm_share(engine->comm, "whether the run is finished", &self->finished,
                      sizeof self->finished, error);
}

static bool plan_run(fit *self, osp_error *error) {
    osp_engine *engine = self->engine;
    const recipe *how = &engine->trainer.recipe;
    workload job = engine_training_workload(
        engine, &self->training,
        divide_up(min64(how->step_rows, self->training.count), comm_ranks(engine->comm)));
    job.evaluates = self->evaluates;
    job.longest = max64(job.longest, self->evaluation.facts.longest_row);
    job.tokens = max64(job.tokens, job.longest);
    job.other_bytes = 256 * KIB; // the log's
    job = engine_workload(engine, job);
    return engine_plan(engine, &job, error);
}

static bool evaluate_if_due(fit *self, bool last, osp_error *error) {
    osp_engine *engine = self->engine;
    int64_t step = engine->trainer.steps,
            interval = fit_whole_steps(self, engine->options.eval_steps);
    if (!self->evaluation.data || !(last || (interval && step % interval == 0)))
        return true;
    osp_score score;
    if (!evaluate(&engine->model, &self->evaluation, &engine->batch, NULL, &score, error))
        return false;
    notify(&engine->observer, "Evaluation after step %lld: loss %s, perplexity %s", (long long)step,
           decimal_round(score.loss, 5).text, decimal_round(score.perplexity, 5).text);
    return !self->log || train_log_eval(self->log, step, &score, error);
}

static bool take_steps(fit *self, osp_error *error) {
    osp_engine *engine = self->engine;
    trainer *state = &engine->trainer;
    osp_progress progress = {"training", "steps", state->steps, state->recipe.total_steps, 0};
    double start = self->saved_at = monotonic_seconds(), logged_at = start, first_loss = 0;
    osp_step step = {0};
    notify_progress(&engine->observer, progress);
    while (state->steps < state->recipe.total_steps) {
        if (!batch_of_step(&engine->batch, &self->training, &state->recipe, state->steps,
                           engine->comm, error))
            return false;
        bool stepped = trainer_step(state, &engine->model, &engine->batch, &step, error);
        if (!stepped && error->status != OSP_ERROR_DIVERGED)
            return false;
        step.seconds = monotonic_seconds() - logged_at;
        logged_at += step.seconds;
        first_loss = progress.tokens ? first_loss : step.loss;
        progress.done = state->steps;
        progress.tokens += state->step_tokens;
        if (self->log && !train_log_step(self->log, &step, error))
            return false;
        if (engine->observer.step)
            engine->observer.step(engine->observer.context, &step);
        notify_progress(&engine->observer, progress);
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
    double seconds = monotonic_seconds() - start;
    if (progress.tokens)
        notify(&engine->observer,
               "Trained on %lld tokens in %s s, %.0f a second; the loss went from %s to %s",
               (long long)progress.tokens,
               decimal_round(seconds < 100 ? seconds : round(seconds), seconds < 100 ? 3 : 9).text,
               (double)progress.tokens / seconds, decimal_round(first_loss, 4).text,
               decimal_round(step.loss, 4).text);
    return true;
}

static bool begin(fit *self, osp_error *error) {
    osp_engine *engine = self->engine;
    bool leads = engine_leads(engine);
    if ((leads && (!fit_clear_leftovers(self, error) || !fit_check_disk(self, error))) ||
        !comm_meet(engine->comm, "checking the disk", (rank_note){0}, error))
        return false;
    engine_announce(engine);
    if (!engine_carry_out_plan(engine, error) ||
        (leads && (!fit_lock_folder(self, error) || !fit_check_file_sizes(self, error))) ||
        (engine->options.resume && !fit_resume(self, error)))
        return false;
    return !leads || (fit_take_folder(self, error) &&
                      (self->log = train_log_open(self->folder, engine->trainer.steps,
                                                  &engine->observer, error)));
}

static bool run(fit *self, osp_error *error) {
    osp_engine *engine = self->engine;
    if (self->finished)
        return (!engine_leads(engine) || fit_clear_leftovers(self, error)) &&
               fit_adopt_export(self, error);
    if (!plan_run(self, error))
        return false;
    if (engine->options.dry_run)
        return engine_forecast(engine, error);
    // After this meeting, all ranks reach fit_rescue or none does.
    if (!comm_vote(engine->comm, "beginning", begin(self, error), error))
        return false;
    bool logged = take_steps(self, error) && (!self->log || train_log_sync(self->log, error));
    if (!comm_vote(engine->comm, "exporting", logged && export_job_write(&self->export, error),
                   error))
        return fit_rescue(self, logged, error);
    notify(&engine->observer, "Saved the %s in %s", engine->adapter.rank ? "adapter" : "model",
           self->folder);
    return true;
}

bool osp_fit(osp_engine *engine, const osp_rows *rows, const osp_rows *eval_rows,
             const char *output_dir, osp_error *error) {
    if (!output_dir && !engine->options.dry_run)
        return engine_conclude(
            engine, FAIL(error, OSP_ERROR_USAGE, "training needs an output folder"), error);
    fit self = {.engine = engine, .folder = output_dir, .evaluates = eval_rows, .lock = -1};
    engine_begin_job(engine);
    bool done = prepare(&self, rows, eval_rows, error) && run(&self, error);
    train_log_close(self.log);
    if (self.lock >= 0)
        close(self.lock);
    export_job_close(&self.export);
    buffer_free(&self.own);
    buffer_free(&self.leftovers);
    buffer_free(&self.doomed);
    samples_close(&self.training);
    samples_close(&self.evaluation);
    return engine_conclude(engine, done, error);
}
