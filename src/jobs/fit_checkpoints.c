// A run's checkpoints: the room that they need, going on from them, and saving more.
#include "base/decimal.h"
#include "base/sizes.h"
#include "jobs/fit_state.h"
#include "train/run_identity.h"

run_state fit_run_state(const fit *self) {
    run_state run = training_run_state(self->session, self->training.facts.content_hash);
    run.weights_hash = self->weights_hash;
    run.any_length = true;
    run.data_rows = self->training.facts.rows;
    run.data_tokens = self->training.facts.tokens;
    return run;
}

// 0 for never.
static int64_t steps_between_saves(const fit *self) {
    const osp_options *options = &self->runtime->options;
    return fit_interval(self, options->save_strategy, options->save_steps);
}

// By itself, or beside the model, as an adapter's usually is.
static bool state_is_small(const model *trained) {
    enum { SMALL_BYTES = 256 << 20, SMALL_SHARE = 20 };
    int64_t all = 0, changed = 0;
    for (int i = 0; i < trained->parameter_count; i++) {
        const parameter *each = &trained->parameters[i];
        all += each->shape.rows * each->shape.columns;
        changed += each->trainable ? each->shape.rows * each->shape.columns : 0;
    }
    return checkpoint_bytes(trained) <= SMALL_BYTES || changed * SMALL_SHARE <= all;
}

// Whether a run that ends at `step` saves there.
static bool saves_last(const fit *self, int64_t step) {
    const osp_options *options = &self->runtime->options;
    const int64_t interval = steps_between_saves(self);
    return options->save_strategy != EVERY_NEVER &&
           (OPTION_GIVEN(options, save_strategy) || self->chooses_best ||
            (interval && step % interval == 0) || state_is_small(&self->loaded->model));
}

// The most checkpoints that are on disk at once: the oldest goes only when the next is whole.
static int64_t checkpoints_expected(const fit *self) {
    const osp_options *options = &self->runtime->options;
    int64_t interval = steps_between_saves(self), steps = self->session->trainer.recipe.total_steps;
    int64_t own = BUFFER_COUNT(&self->checkpoints, own_checkpoint);
    if (own && BUFFER_ITEMS(&self->checkpoints, own_checkpoint)[own - 1].step == steps)
        return 0; // only the export is left to do
    if (options->save_strategy == EVERY_NEVER)
        return 0;
    int64_t count = interval ? (steps - 1) / interval : 0, limit = options->save_total_limit;
    if (options->save_minutes > 0)
        count = max64(count, (int64_t)fmin(self->placed->plan.seconds / 60 / options->save_minutes,
                                           (double)steps - 1));
    if (self->chooses_best && fit_steps_between_evaluations(self)) // each may be the best so far
        count = max64(count, (steps - 1) / fit_steps_between_evaluations(self));
    count += saves_last(self, steps);
    return limit ? min64(count, max64(limit, 1 + self->chooses_best) + 1) : count;
}

bool fit_check_disk(const fit *self, osp_error *error) {
    disk_facts output, spill;
    if (!disk_inspect(self->folder, &output, error) ||
        !disk_inspect(self->runtime->spill_folder.text, &spill, error))
        return false;
    int64_t checkpoints = checkpoints_expected(self);
    for (int64_t step = INT64_MAX; checkpoints > 1; checkpoints--) { // those there now make way
        if (!checkpoint_latest(self->folder, step, &step, error))
            return false;
        if (!step)
            break;
    }
    const placed_model *placed = self->placed;
    bool shared = output.device == spill.device && placed->plan.disk_bytes;
    int64_t spill_bytes = placed->plan.disk_bytes - store_disk_bytes(self->loaded->store);
    int64_t bytes = self->export.bytes + checkpoints * checkpoint_bytes(&self->loaded->model) +
                    (shared ? placed->disk_sharers * spill_bytes : 0);
    char purpose[160];
    snprintf(purpose, sizeof purpose, "%sthe export%s", shared ? "the spill files and " : "",
             checkpoints ? ", with checkpoints (see --save-total-limit and --save-strategy no)"
                         : "");
    return disk_require(self->folder, bytes, purpose, error);
}

bool fit_check_file_sizes(const fit *self, osp_error *error) {
    return (!checkpoints_expected(self) ||
            checkpoint_check_size(&self->loaded->model,
                                  path_join(self->folder, "checkpoint-*").text, error)) &&
           file_check_size(self->folder, export_largest_file_bytes(&self->export.request), error);
}

// How the run began, by the newest checkpoint that says so, or else by the folder's record.
static bool find_origin(const fit *self, run_origin *origin, osp_error *error) {
    run_state run = fit_run_state(self);
    for (int64_t step = INT64_MAX; step && !origin->step_rows;) {
        json_object *saved = NULL;
        if (!checkpoint_latest(self->folder, step, &step, error) ||
            !(step ? checkpoint_read_state(&run, checkpoint_path(self->folder, step).text, &saved,
                                           error)
                   : export_record_read(self->folder, &saved, error)))
            return false;
        *origin = run_identity_origin(saved);
        json_object_put(saved);
    }
    return true;
}

bool fit_recall_beginning(const fit *self, osp_error *error) {
    run_origin origin = {0};
    if (self->runtime->options.resume && !find_origin(self, &origin, error))
        return false;
    if (!loaded_open_text(self->loaded, error))
        return false;
    self->session->trainer.began_at = origin.began_at ? origin.began_at : time(NULL);
    encoder_set_time(self->loaded->text.encoder, (time_t)self->session->trainer.began_at);
    if (recipe_keep_batch(&self->session->trainer.recipe, origin.rank_rows, origin.step_rows))
        notify(&self->runtime->observer, "A step keeps the %lld rows that it had on other ranks",
               (long long)origin.step_rows);
    return true;
}

bool fit_check_leader_has_checkpoints(const fit *self, osp_error *error) {
    comm *ranks = self->runtime->comm;
    rank_note mine = {0};
    if (!ranks || !self->runtime->options.resume || self->runtime->options.dry_run)
        return true;
    if (!checkpoint_latest(self->folder, INT64_MAX, &mine.counts[0], error) ||
        !comm_meet(ranks, "finding checkpoints", mine, error))
        return false;
    for (int rank = 1; rank < comm_ranks(ranks); rank++)
        if (comm_note(ranks, rank)->counts[0] > comm_note(ranks, 0)->counts[0])
            return FAIL(error, OSP_ERROR_INPUT,
                        "rank %d sees %s and rank 0 does not; copy the folder to rank 0's host, or "
                        "list that host first",
                        rank,
                        checkpoint_path(self->folder, comm_note(ranks, rank)->counts[0]).text);
    return true;
}

// The newest whole checkpoint's step, or 0. Those that would be kept beside the next one are
// checked as well, since a damaged one must not take a whole one's place.
static bool find_whole(fit *self, const run_state *run, int64_t *newest, osp_error *error) {
    int64_t whole = 0, wanted = max64(self->runtime->options.save_total_limit - 1, 1);
    for (int64_t i = BUFFER_COUNT(&self->checkpoints, own_checkpoint) - 1; i >= 0 && whole < wanted;
         i--) {
        own_checkpoint *each = &BUFFER_ITEMS(&self->checkpoints, own_checkpoint)[i];
        path_text path = checkpoint_path(self->folder, each->step);
        if (!checkpoint_verify(run, path.text, error)) {
            if (error->status != OSP_ERROR_INPUT)
                return false;
            notify(&self->runtime->observer, "Passing over %s: %s", path.text, error->message);
            each->damaged = true;
        } else if (!whole++) {
            *newest = each->step;
        }
    }
    return true;
}

// A run cannot end before the step that it has reached, and a finished one is not trained again.
static bool check_length(const fit *self, int64_t saved_step, osp_error *error) {
    const int64_t ended_at = self->runtime->options.overwrite_output_dir ? 0 : self->ended_at;
    const int64_t reached = max64(saved_step, ended_at);
    if (reached > self->session->trainer.recipe.total_steps)
        return FAIL(
            error, OSP_ERROR_INPUT,
            "cannot go on in %s: the run has taken %lld steps, so it cannot be shortened to "
            "%lld. Give --max-steps %lld or more; or to start afresh, choose another "
            "--output-dir, or pass --overwrite-output-dir without --resume",
            self->folder, (long long)reached, (long long)self->session->trainer.recipe.total_steps,
            (long long)reached);
    return saved_step >= ended_at ||
           FAIL(error, OSP_ERROR_INPUT,
                "cannot extend the run in %s: it finished after step %lld, of which there is no "
                "whole checkpoint. Train its export with another --output-dir, or pass "
                "--overwrite-output-dir to train again from step %lld",
                self->folder, (long long)ended_at, (long long)saved_step + 1);
}

// As in Trainer, a run that had stopped early is given its patience again.
static bool note_new_length(fit *self, const run_state *run, const char *path, osp_error *error) {
    trainer *state = &self->session->trainer;
    json_object *saved = NULL;
    if (runtime_is_leader(self->runtime) && !checkpoint_read_state(run, path, &saved, error))
        return false;
    int64_t before = run_identity_origin(saved).total_steps, now = state->recipe.total_steps;
    json_object_put(saved);
    if (!comm_share(self->runtime->comm, "a run's length", &before, sizeof before, error))
        return false;
    if (!before || before == now)
        return true;
    notify(&self->runtime->observer,
           "The run is %s from %lld to %lld steps, and follows the new schedule from here",
           now > before ? "extended" : "shortened", (long long)before, (long long)now);
    if (scoreboard_says_stop(&state->scores, &self->rule))
        state->scores.misses = 0;
    return true;
}

bool fit_resume(fit *self, osp_error *error) {
    run_state run = fit_run_state(self);
    int64_t step = 0;
    if ((runtime_is_leader(self->runtime) &&
         !(find_whole(self, &run, &step, error) && check_length(self, step, error))) ||
        !comm_share(self->runtime->comm, "resuming", &step, sizeof step, error))
        return false;
    if (!step) {
        notify(&self->runtime->observer,
               "%s holds no whole checkpoint, so the run starts from step 1", self->folder);
        return true;
    }
    path_text path = checkpoint_path(self->folder, step);
    if (!checkpoint_load(&run, path.text, error))
        return false;
    self->is_saved = true;
    notify(&self->runtime->observer, "Going on from %s", path.text);
    return note_new_length(self, &run, path.text, error);
}

static bool prune(fit *self, osp_error *error) {
    const trainer *state = &self->session->trainer;
    return !runtime_is_leader(self->runtime) ||
           checkpoint_prune(io_queue_calls(self->runtime->io), self->folder, state->steps,
                            state->scores.best.step, self->runtime->options.save_total_limit,
                            &self->checkpoints, error);
}

static bool save(fit *self, osp_error *error) {
    run_state run = fit_run_state(self);
    int64_t step = self->session->trainer.steps;
    path_text path = checkpoint_path(self->folder, step);
    if (!model_flush(&self->loaded->model, error)) // so that the update is not timed as saving
        return false;
    double start = monotonic_seconds();
    if ((self->log && !train_log_sync(self->log, error)) ||
        !checkpoint_save(&run, path.text, error))
        return false;
    self->is_saved = true;
    self->saved_at = monotonic_seconds();
    self->session->checkpoint_seconds = self->saved_at - start;
    notify(&self->runtime->observer, "Saved %s: %s in %s s", path.text,
           size_format(checkpoint_bytes(&self->loaded->model)).text,
           decimal_round(self->session->checkpoint_seconds, 3).text);
    if (!runtime_is_leader(self->runtime))
        return true;
    checkpoint_note_own(&self->checkpoints, step);
    return buffer_check(&self->checkpoints, error) && prune(self, error);
}

bool fit_save_last(fit *self, osp_error *error) {
    if (!saves_last(self, self->session->trainer.steps))
        return true;
    return self->is_saved ? prune(self, error) : save(self, error);
}

bool fit_save_if_due(fit *self, osp_error *error) {
    enum { STOPPING, BY_CLOCK };
    const osp_options *options = &self->runtime->options;
    const trainer *state = &self->session->trainer;
    bool saves = options->save_strategy != EVERY_NEVER;
    int64_t interval = steps_between_saves(self);
    int64_t any[] = {!may_continue(&self->runtime->observer, error),
                     options->save_minutes > 0 &&
                         monotonic_seconds() - self->saved_at >= options->save_minutes * 60};
    if (!comm_most(self->runtime->comm, "whether to save", any, COUNT_OF(any), error))
        return false;
    if (saves && (any[STOPPING] || any[BY_CLOCK] || state->scores.best.step == state->steps ||
                  (interval && state->steps % interval == 0))) {
        if (!save(self, error))
            return false;
        // A request that came during the save should not wait for another step and another save.
        any[STOPPING] |= !may_continue(&self->runtime->observer, error);
    }
    return !any[STOPPING] || FAIL(error, OSP_ERROR_STOPPED, "stopped after step %lld%s",
                                  (long long)state->steps, saves ? "; go on with --resume" : "");
}
