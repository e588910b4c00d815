// The state of one training run, which fit.c shares with the files beside it.
#pragma once

#include "base/sizes.h"
#include "jobs/export_job.h"
#include "jobs/training.h"
#include "train/log.h"

#include <math.h>

typedef struct {
    runtime *runtime;
    loaded_model *loaded;
    placed_model *placed;
    training_session *session;
    const char *folder;
    samples training, evaluation;
    bool evaluates;
    workload job;   // before placed_workload, so that it can be planned again after a callback
    int lock;       // a descriptor of log.jsonl, or -1
    train_log *log; // rank 0's
    osp_logged_step latest;
    bool chooses_best;
    best_rule rule;
    double saved_at;
    bool is_saved;         // a checkpoint holds the present step, and its score
    bool left_last_step;   // the best checkpoint has been loaded, or a part of it
    int64_t exported_step; // set by fit_load_best; 0 if it failed half way
    uint64_t weights_hash; // of the model that the run begins with
    export_job export;

    // What rank 0 found in the folder.
    bool has_record, finished; // of this job
    int64_t ended_at;          // the last step of the run whose export is there, or 0
    buffer checkpoints;        // of this job, as own_checkpoint
    buffer leftovers;          // names of the checkpoints that a killed run left half written
    buffer to_remove;          // names of logs and checkpoints that --overwrite-output-dir gives up
} fit;

static inline int64_t fit_epoch_steps(const fit *self) {
    return divide_up(self->training.count, self->session->trainer.recipe.step_rows);
}

// The steps from one log line, evaluation or save to the next; 0 for never. Below 1, as in Trainer,
// `steps` is a share of the run.
static inline int64_t fit_interval(const fit *self, strategy when, double steps) {
    double total = (double)self->session->trainer.recipe.total_steps;
    if (when == EVERY_N_STEPS)
        return (int64_t)(steps < 1 ? ceil(steps * total) : steps);
    return when == EVERY_EPOCH ? fit_epoch_steps(self) : 0;
}

// Whether no step is left to take.
static inline bool fit_is_over(const fit *self) {
    const trainer *state = &self->session->trainer;
    return state->steps >= state->recipe.total_steps ||
           scoreboard_says_stop(&state->scores, &self->rule);
}

static inline bool fit_plan(fit *self, osp_error *error) {
    const workload job = placed_workload(self->placed, self->job);
    return placed_plan(self->placed, &job, error);
}

// ---- fit_claim.c, for rank 0 alone: what in the folder is this job's

// Before the rows are read, refuses what it can without knowing the job.
bool fit_check_folder(fit *self, osp_error *error);
// Refuses a folder with anything in the way. Changes nothing.
bool fit_survey_folder(fit *self, osp_error *error);
// Removes what a killed run left half written, which would count against the free space.
bool fit_clear_leftovers(fit *self, osp_error *error);
// Makes the folder if need be, and keeps other runs out of it.
bool fit_lock_folder(fit *self, osp_error *error);
// Before the export: adds to its record how the run ended.
bool fit_record_ending(fit *self, osp_error *error);
// Once nothing stands in the way of the first step: removes `to_remove`, and writes the record.
bool fit_take_folder(fit *self, osp_error *error);

// ---- fit_checkpoints.c, for any rank

run_state fit_run_state(const fit *self);

// ---- fit_checkpoints.c, for rank 0 alone

// A run keeps the date that it began with, which some chat templates write into each row; and its
// batch size, when nothing but the number of ranks has changed.
bool fit_recall_beginning(const fit *self, osp_error *error);
bool fit_check_disk(const fit *self, osp_error *error);
bool fit_check_file_sizes(const fit *self, osp_error *error); // against `ulimit -f`

// ---- fit_checkpoints.c, for all ranks together

// Without this, a job whose hosts come in another order would quietly start again.
bool fit_check_leader_has_checkpoints(const fit *self, osp_error *error);
bool fit_resume(fit *self, osp_error *error);
// After any step but the last. Fails with OSP_ERROR_STOPPED if any rank was asked to stop.
bool fit_save_if_due(fit *self, osp_error *error);
// After the last, so that the run can be extended; unless the state is large and nobody asked.
bool fit_save_last(fit *self, osp_error *error);

// ---- fit_watching.c, for all ranks together

bool fit_open_log(fit *self, osp_error *error); // on rank 0 alone
bool fit_log_step(fit *self, const osp_step *step, osp_error *error);
// After fit_log_step. The model is placed for the run again when it returns, as after fit_evaluate.
bool fit_call_back_step(fit *self, osp_error *error);
// Speaks after 1, 10, 100... steps, which took so long with their evaluations and saves.
void fit_announce_end(const fit *self, int64_t steps_timed, double seconds);
int64_t fit_steps_between_evaluations(const fit *self); // 0 for none before the end
bool fit_evaluation_is_due(const fit *self);
bool fit_evaluate(fit *self, osp_error *error);

// ---- fit_best.c, for all ranks together

// Refuses flags that ask for scores which the run would not have.
bool fit_check_evaluation_flags(const fit *self, osp_error *error);
// Once the held-out rows have been read.
void fit_settle_rule(fit *self);
// Before the first step: a checkpoint's scores count only if they were judged by the same rule.
void fit_adopt_scores(fit *self);
// Names the best step, and under --load-best-model-at-end gives the model its weights.
bool fit_load_best(fit *self, osp_error *error);

// ---- fit_ending.c, for all ranks together

// After fit_load_best.
bool fit_export(fit *self, osp_error *error);
// After any failure of the steps or the export. If the training itself is complete, saves its
// result wherever it can, and adds to the error how to finish. Returns false.
bool fit_rescue(fit *self, bool logged, osp_error *error);
// For a run that had finished before: leaves the model with the weights of its export.
bool fit_adopt_export(fit *self, osp_error *error);
