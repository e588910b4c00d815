// A whole training run, from the checks before it to the export. Only rank 0 touches its folder.
#include "base/decimal.h"
#include "base/sizes.h"
#include "engine/engine.h"
#include "formats/export.h"
#include "train/log.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ASSUMED_STEPS = 100 };

typedef struct {
    osp_engine *engine;
    const char *folder;
    samples training, evaluation;
    int lock;
    train_log *log;
    double saved_at;
    buffer damaged; // the steps of such checkpoints, as int64_t
} fit;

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

static bool check_folder(const fit *self, osp_error *error) {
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

static bool lock_folder(fit *self, osp_error *error) {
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

// Below 1, as in Trainer, a number of steps is a share of the run.
static int64_t whole_steps(const fit *self, double steps) {
    double total = (double)self->engine->trainer.recipe.total_steps;
    return (int64_t)(steps < 1 ? ceil(steps * total) : steps);
}

// 0 for never.
static int64_t steps_between_saves(const fit *self) {
    const osp_options *options = &self->engine->options;
    if (options->save_strategy == SAVE_EPOCH)
        return divide_up(self->training.count, self->engine->trainer.recipe.step_rows);
    return options->save_strategy == SAVE_STEPS ? whole_steps(self, options->save_steps) : 0;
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

static bool check_disk(const fit *self, osp_error *error) {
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

// A run keeps the date that it began with, which some chat templates write into each row; and its
// batch size, when nothing but the number of ranks has changed.
static bool recall_beginning(const fit *self, osp_error *error) {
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

// Without this, a job whose hosts come in another order would quietly start again.
static bool check_leader_has_checkpoints(const fit *self, osp_error *error) {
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
    if (!check_leader_has_checkpoints(self, error) ||
        (has_folder && (!check_folder(self, error) || !recall_beginning(self, error))) ||
        !comm_share(engine->comm, "the batch size", &how->step_rows, sizeof how->step_rows,
                    error) ||
        !engine_read_samples(engine, rows, how->packing, ASSUMED_STEPS * how->step_rows,
                             &self->training, error) ||
        (eval_rows &&
         !engine_read_samples(engine, eval_rows, false, 0, &self->evaluation, error)) ||
        !(engine->settled = recipe_settle(how, self->training.count, error)))
        return false;
    workload job = engine_training_workload(
        engine, &self->training,
        divide_up(min64(how->step_rows, self->training.count), comm_ranks(engine->comm)));
    job.evaluates = eval_rows;
    job.longest = max64(job.longest, self->evaluation.facts.longest_row);
    job.tokens = max64(job.tokens, job.longest);
    job.other_bytes = 256 * KIB; // the log's
    job = engine_workload(engine, job);
    return engine_plan(engine, &job, error);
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

static bool resume(fit *self, osp_error *error) {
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

static bool save_if_due(fit *self, osp_error *error) {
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

static bool evaluate_if_due(fit *self, bool last, osp_error *error) {
    osp_engine *engine = self->engine;
    int64_t step = engine->trainer.steps, interval = whole_steps(self, engine->options.eval_steps);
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
        if (!stepped || !evaluate_if_due(self, last, error) || (!last && !save_if_due(self, error)))
            return false;
    }
    double seconds = monotonic_seconds() - start;
    notify(&engine->observer,
           "Trained on %lld tokens in %s s, %.0f a second; the loss went from %s to %s",
           (long long)progress.tokens,
           decimal_round(seconds < 100 ? seconds : round(seconds), seconds < 100 ? 3 : 9).text,
           (double)progress.tokens / seconds, decimal_round(first_loss, 4).text,
           decimal_round(step.loss, 4).text);
    return true;
}

// What a killed run left half written goes first, or it would count against the free space.
static bool clear_leftovers(fit *self, osp_error *error) {
    return !path_exists(self->folder) ||
           (lock_folder(self, error) &&
            checkpoint_prune(io_queue_calls(self->engine->io), self->folder, 0, 0, &self->damaged,
                             error));
}

static bool run(fit *self, osp_error *error) {
    osp_engine *engine = self->engine;
    bool leads = engine_leads(engine);
    if ((leads && (!clear_leftovers(self, error) || !check_disk(self, error))) ||
        !comm_meet(engine->comm, "checking the disk", (rank_note){0}, error))
        return false;
    engine_announce(engine);
    if (!engine_carry_out_plan(engine, error) || (leads && !lock_folder(self, error)) ||
        (engine->options.resume && !resume(self, error)) ||
        (leads && !(self->log = train_log_open(self->folder, engine->trainer.steps, error))) ||
        !take_steps(self, error) || (leads && !train_log_sync(self->log, error)) ||
        !engine_export(engine, self->folder, error))
        return false;
    notify(&engine->observer, "Saved the %s in %s", engine->adapter.rank ? "adapter" : "model",
           self->folder);
    return true;
}

bool osp_fit(osp_engine *engine, const osp_rows *rows, const osp_rows *eval_rows,
             const char *output_dir, osp_error *error) {
    if (!output_dir && !engine->options.dry_run)
        return engine_conclude(
            engine, FAIL(error, OSP_ERROR_USAGE, "training needs an output folder"), error);
    fit self = {.engine = engine, .folder = output_dir, .lock = -1};
    engine_begin_job(engine);
    bool done = prepare(&self, rows, eval_rows, error) &&
                (engine->options.dry_run ? engine_forecast(engine, error) : run(&self, error));
    if (self.log)
        train_log_close(self.log);
    if (self.lock >= 0)
        close(self.lock);
    buffer_free(&self.damaged);
    samples_close(&self.training);
    samples_close(&self.evaluation);
    return engine_conclude(engine, done, error);
}
