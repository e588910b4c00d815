// What a run does between steps for those who watch it: the log, evaluations, the caller's
// callbacks, and when it expects to end.
#include "base/decimal.h"
#include "base/duration.h"
#include "base/sizes.h"
#include "jobs/fit_state.h"

#include <time.h>
#include <xxhash.h>

static double epoch_of(const fit *self) {
    return (double)self->session->trainer.steps / (double)fit_epoch_steps(self);
}

// ---- Callbacks

// Jobs that a callback runs must leave room for what the run holds meanwhile.
static void count_held_memory(fit *self, int sign) {
    self->runtime->process_bytes += sign * (3 * (int64_t)DATASET_MEMORY_BYTES + LOG_MEMORY_BYTES);
}

// Any such job may have placed the model for itself.
static bool place_again(fit *self, osp_error *error) {
    const model *trained = &self->loaded->model;
    int64_t lost = !trained->workspace || trained->job.kind != JOB_TRAIN;
    return comm_most(self->runtime->comm, "going on after a callback", &lost, 1, error) &&
           (!lost || (fit_plan(self, error) && placed_carry_out_plan(self->placed, error)));
}

// ---- Steps

// A folder for each run, as in Trainer. --logging-dir may be shared by runs that begin together.
static path_text events_path(const fit *self) {
    const char *shared = self->runtime->options.logging_dir;
    const time_t began_at = (time_t)self->session->trainer.began_at;
    const path_text output = path_resolve(self->folder);
    struct tm parts = {0};
    char date[64];
    gmtime_r(&began_at, &parts);
    strftime(date, sizeof date, "%Y-%m-%d_%H-%M-%S", &parts);
    path_text folder =
        *shared ? path_format("%s/%.200s_%s_%08x", shared, strrchr(output.text, '/') + 1, date,
                              (unsigned)XXH3_64bits(output.text, strlen(output.text)))
                : path_format("%s/runs/%s", self->folder, date);
    return path_format("%s/events.out.tfevents.%lld.overspill", folder.text, (long long)began_at);
}

bool fit_open_log(fit *self, osp_error *error) {
    const osp_options *options = &self->runtime->options;
    const path_text events = events_path(self);
    const log_setup setup = {
        .folder = self->folder,
        .resumed_step = self->session->trainer.steps,
        .line_steps = fit_interval(self, options->logging_strategy, options->logging_steps),
        .first_step_is_line = options->logging_first_step,
        .events_path = options->tensorboard ? events.text : NULL,
        .began_at = self->session->trainer.began_at,
        .observer = &self->runtime->observer};
    return (self->log = train_log_open(&setup, error));
}

bool fit_log_step(fit *self, const osp_step *step, osp_error *error) {
    const osp_observer *observer = &self->runtime->observer;
    const osp_callbacks *callbacks = &self->session->callbacks;
    osp_logged_step line = {0};
    self->latest = trainer_describe_step(&self->session->trainer, step, epoch_of(self));
    if (self->log && !train_log_step(self->log, &self->latest, &line, error))
        return false;
    if (observer->step)
        observer->step(observer->context, step);
    if (line.step.step && callbacks->log)
        callbacks->log(callbacks->context, &line);
    return true;
}

bool fit_call_back_step(fit *self, osp_error *error) {
    const osp_callbacks *callbacks = &self->session->callbacks;
    count_held_memory(self, 1);
    if (callbacks->step)
        callbacks->step(callbacks->context, &self->latest);
    count_held_memory(self, -1);
    return place_again(self, error);
}

void fit_announce_end(const fit *self, int64_t steps_timed, double seconds) {
    const trainer *state = &self->session->trainer;
    const int64_t steps_left = state->recipe.total_steps - state->steps;
    int64_t leading = steps_timed;
    while (leading % 10 == 0)
        leading /= 10;
    if (leading != 1)
        return;
    const double left = seconds / (double)steps_timed * (double)steps_left;
    const time_t end = time(NULL) + (time_t)fmin(left, 1e11); // a date that has four digits
    struct tm parts = {0};
    char date[64];
    localtime_r(&end, &parts);
    strftime(date, sizeof date, "%Y-%m-%d %H:%M %Z", &parts);
    notify(&self->runtime->observer, "Expected to end at %s, in %s%s", date,
           duration_format(left).text, self->rule.patience ? ", unless it stops early" : "");
}

// ---- Evaluations

int64_t fit_steps_between_evaluations(const fit *self) {
    enum { TRAINERS_LOGGING_STEPS = 500 };
    const osp_options *options = &self->runtime->options;
    double steps = options->eval_steps;
    if (!steps && OPTION_GIVEN(options, eval_strategy))
        steps =
            OPTION_GIVEN(options, logging_steps) ? options->logging_steps : TRAINERS_LOGGING_STEPS;
    return self->evaluates ? fit_interval(self, options->eval_strategy, steps) : 0;
}

bool fit_evaluation_is_due(const fit *self) {
    const osp_options *options = &self->runtime->options;
    const int64_t step = self->session->trainer.steps,
                  interval = fit_steps_between_evaluations(self);
    const double elapsed = options->eval_strategy == EVERY_EPOCH ? epoch_of(self) : (double)step;
    return interval && step % interval == 0 && elapsed >= options->eval_delay;
}

// The score before the first step is that of no checkpoint, so it cannot be the best.
static void note_score(fit *self, osp_evaluation *result) {
    scoreboard *scores = &self->session->trainer.scores;
    scores->latest = (step_score){result->step, result->score.loss, result->mean_token_accuracy};
    if (self->chooses_best && result->step)
        scoreboard_judge(scores, &self->rule);
    result->is_best = result->step && scores->best.step == result->step;
    self->is_saved = false;
}

bool fit_evaluate(fit *self, osp_error *error) {
    const osp_observer *observer = &self->runtime->observer;
    const osp_callbacks *callbacks = &self->session->callbacks;
    // A request to stop waits for the score, which the checkpoint has to hold.
    const osp_observer progress_only = {observer->context, .progress = observer->progress};
    osp_evaluation result = {.step = self->session->trainer.steps, .epoch = epoch_of(self)};
    if (!evaluate(&self->loaded->model, &self->evaluation, &self->placed->batch, NULL,
                  &progress_only, &result.score, &result.mean_token_accuracy, error))
        return false;
    note_score(self, &result);
    notify(observer, "Evaluation after step %lld: loss %s, perplexity %s, token accuracy %s%s",
           (long long)result.step, decimal_round(result.score.loss, 5).text,
           decimal_round(result.score.perplexity, 5).text,
           decimal_round(result.mean_token_accuracy, 4).text,
           result.is_best ? "; the best so far" : "");
    if (self->log && !train_log_eval(self->log, &result, error))
        return false;
    count_held_memory(self, 1);
    if (callbacks->evaluation)
        callbacks->evaluation(callbacks->context, &result);
    count_held_memory(self, -1);
    return place_again(self, error);
}
