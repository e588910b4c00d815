// A run's output folder: whether it may be used, going on from its checkpoints, and saving more.
#include "base/decimal.h"
#include "base/sizes.h"
#include "engine/fit.h"
#include "formats/export.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

static bool holds_a_run(const char *folder, bool *holds, osp_error *error) {
    struct stat log;
    int64_t step;
    if (!checkpoint_latest(folder, INT64_MAX, &step, error))
        return false;
    *holds = step || path_exists(path_join(folder, "config.json").text) ||
             path_exists(path_join(folder, ADAPTER_CONFIG_FILE).text) ||
             (!stat(path_join(folder, "log.jsonl").text, &log) && log.st_size);
    return true;
}

bool fit_check_folder(const fit *self, osp_error *error) {
    const osp_engine *engine = self->engine;
    bool holds;
    if (!export_check_folder(self->folder, engine->folder.text, engine->adapter.rank, error) ||
        !holds_a_run(self->folder, &holds, error))
        return false;
    if (*engine->options.adapter && path_is_same(self->folder, engine->options.adapter))
        return FAIL(error, OSP_ERROR_USAGE,
                    "%s is the adapter to go on from; choose another --output-dir", self->folder);
    return !holds || engine->options.resume ||
           FAIL(error, OSP_ERROR_INPUT,
                "%s holds an earlier run; go on with --resume, or choose another --output-dir",
                self->folder);
}

bool fit_lock_folder(fit *self, osp_error *error) {
    if (self->lock >= 0)
        return true;
    if (!folder_make(self->folder, error))
        return false;
    path_text log = path_join(self->folder, "log.jsonl");
    if ((self->lock = open(log.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) < 0)
        return FAIL_SYSTEM(error, "cannot open %s", log.text);
    // A file system without locks fails otherwise, and is no reason not to train.
    return !flock(self->lock, LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK ||
           FAIL(error, OSP_ERROR_INPUT, "another run is writing to %s", self->folder);
}

// 0 for never.
static int64_t steps_between_saves(const fit *self) {
    const osp_options *options = &self->engine->options;
    if (options->save_strategy == SAVE_EPOCH)
        return divide_up(self->training.count, self->engine->trainer.recipe.step_rows);
    return options->save_strategy == SAVE_STEPS ? fit_whole_steps(self, options->save_steps) : 0;
}

// The most that stand at once: the oldest goes only when the next is whole.
static int64_t checkpoints_expected(const fit *self) {
    const osp_engine *engine = self->engine;
    const osp_options *options = &engine->options;
    int64_t interval = steps_between_saves(self), steps = engine->trainer.recipe.total_steps;
    int64_t count = interval ? (steps - 1) / interval : 0;
    if (options->save_strategy != SAVE_NO && options->save_minutes > 0)
        count = max64(count, (int64_t)fmin(engine->plan.seconds / 60 / options->save_minutes,
                                           (double)steps - 1));
    return options->save_total_limit ? min64(count, options->save_total_limit + 1) : count;
}

bool fit_check_disk(const fit *self, osp_error *error) {
    const osp_engine *engine = self->engine;
    disk_facts output, spill;
    if (!disk_inspect(self->folder, &output, error) ||
        !disk_inspect(engine->spill_folder.text, &spill, error))
        return false;
    int64_t checkpoints = checkpoints_expected(self);
    for (int64_t step = INT64_MAX; checkpoints > 1; checkpoints--) { // those there now make way
        if (!checkpoint_latest(self->folder, step, &step, error))
            return false;
        if (!step)
            break;
    }
    bool shared = output.device == spill.device && engine->plan.disk_bytes;
    int64_t bytes =
        engine_export_bytes(engine) + checkpoints * checkpoint_bytes(&engine->model) +
        (shared ? engine->disk_sharers * (engine->plan.disk_bytes - store_disk_bytes(engine->store))
                : 0);
    char purpose[160];
    snprintf(purpose, sizeof purpose, "%sthe export%s", shared ? "the spill files and " : "",
             checkpoints ? ", with checkpoints (see --save-total-limit and --save-strategy no)"
                         : "");
    return disk_require(self->folder, bytes, purpose, error);
}

bool fit_recall_beginning(const fit *self, osp_error *error) {
    osp_engine *engine = self->engine;
    run_state run = engine_run_state(engine, 0);
    run_origin origin = {0};
    for (int64_t step = INT64_MAX; engine->options.resume && step && !origin.step_rows;) {
        if (!checkpoint_latest(self->folder, step, &step, error))
            return false;
        if (step &&
            !checkpoint_origin(&run, checkpoint_path(self->folder, step).text, &origin, error))
            return false;
    }
    if (!engine_load_text(engine, error))
        return false;
    engine->trainer.began_at = origin.began_at ? origin.began_at : time(NULL);
    encoder_set_time(engine->encoder, (time_t)engine->trainer.began_at);
    if (recipe_keep_batch(&engine->trainer.recipe, origin.rank_rows, origin.step_rows))
        notify(&engine->observer, "A step keeps the %lld rows that it had on other ranks",
               (long long)origin.step_rows);
    return true;
}

bool fit_check_leader_has_checkpoints(const fit *self, osp_error *error) {
    comm *ranks = self->engine->comm;
    rank_note mine = {0};
    if (!ranks || !self->engine->options.resume || self->engine->options.dry_run)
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

bool fit_clear_leftovers(fit *self, osp_error *error) {
    return !path_exists(self->folder) ||
           (fit_lock_folder(self, error) &&
            checkpoint_prune(io_queue_calls(self->engine->io), self->folder, 0, 0, &self->damaged,
                             error));
}

// The newest whole checkpoint's step, or 0. Those that would be kept beside the next one are
// checked as well, since a damaged one must not take a whole one's place.
static bool find_whole(fit *self, const run_state *run, int64_t *newest, osp_error *error) {
    osp_engine *engine = self->engine;
    int64_t whole = 0, wanted = max64(engine->options.save_total_limit - 1, 1);
    for (int64_t step = INT64_MAX; whole < wanted;) {
        if (!checkpoint_latest(self->folder, step, &step, error))
            return false;
        if (!step)
            break;
        path_text path = checkpoint_path(self->folder, step);
        if (!checkpoint_recover(io_queue_calls(engine->io), path.text, error) ||
            !checkpoint_verify(run, path.text, error)) {
            if (error->status != OSP_ERROR_INPUT)
                return false;
            notify(&engine->observer, "Passing over %s: %s", path.text, error->message);
            BUFFER_PUSH(&self->damaged, int64_t, step);
        } else if (!whole++) {
            *newest = step;
        }
    }
    return buffer_check(&self->damaged, error);
}

bool fit_resume(fit *self, osp_error *error) {
    osp_engine *engine = self->engine;
    run_state run = engine_run_state(engine, self->training.facts.content_hash);
    int64_t step = 0;
    if ((engine_leads(engine) && !find_whole(self, &run, &step, error)) ||
        !comm_share(engine->comm, "resuming", &step, sizeof step, error))
        return false;
    path_text path = checkpoint_path(self->folder, step);
    if (!step)
        notify(&engine->observer, "%s holds no whole checkpoint, so the run starts from step 1",
               self->folder);
    else if (checkpoint_load(&run, path.text, error))
        notify(&engine->observer, "Going on from %s", path.text);
    else
        return false;
    return true;
}

static bool save(fit *self, osp_error *error) {
    osp_engine *engine = self->engine;
    run_state run = engine_run_state(engine, self->training.facts.content_hash);
    int64_t step = engine->trainer.steps;
    path_text path = checkpoint_path(self->folder, step);
    if (!model_flush(&engine->model, error)) // work that the next step is spared
        return false;
    double start = monotonic_seconds();
    if ((self->log && !train_log_sync(self->log, error)) ||
        !checkpoint_save(&run, path.text, error))
        return false;
    self->saved_at = monotonic_seconds();
    engine->checkpoint_seconds = self->saved_at - start;
    notify(&engine->observer, "Saved %s: %s in %s s", path.text,
           size_format(checkpoint_bytes(&engine->model)).text,
           decimal_round(engine->checkpoint_seconds, 3).text);
    return !engine_leads(engine) ||
           checkpoint_prune(io_queue_calls(engine->io), self->folder, step,
                            engine->options.save_total_limit, &self->damaged, error);
}

bool fit_save_if_due(fit *self, osp_error *error) {
    enum { STOPPING, BY_CLOCK };
    const osp_engine *engine = self->engine;
    const osp_options *options = &engine->options;
    bool saves = options->save_strategy != SAVE_NO;
    int64_t interval = steps_between_saves(self);
    int64_t any[] = {!may_continue(&engine->observer, error),
                     options->save_minutes > 0 &&
                         monotonic_seconds() - self->saved_at >= options->save_minutes * 60};
    if (!comm_most(engine->comm, "whether to save", any, COUNT_OF(any), error))
        return false;
    if (saves &&
        (any[STOPPING] || any[BY_CLOCK] || (interval && engine->trainer.steps % interval == 0))) {
        if (!save(self, error))
            return false;
        // A request that came during the save should not wait for another step and another save.
        any[STOPPING] |= !may_continue(&engine->observer, error);
    }
    return !any[STOPPING] ||
           FAIL(error, OSP_ERROR_STOPPED, "stopped after step %lld%s",
                (long long)engine->trainer.steps, saves ? "; go on with --resume" : "");
}
