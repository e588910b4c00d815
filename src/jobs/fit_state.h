// The state of one training run, which fit.c shares with the files beside it.
#pragma once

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
    int lock;       // a descriptor of log.jsonl, or -1
    train_log *log; // rank 0's
    double saved_at;
    uint64_t weights_hash; // of the model that the run begins with
    export_job export;

    // What rank 0 found in the folder.
    bool has_record, finished; // of this job
    buffer checkpoints;        // of this job, as own_checkpoint
    buffer leftovers;          // names of the checkpoints that a killed run left half written
    buffer to_remove;          // names of logs and checkpoints that --overwrite-output-dir gives up
} fit;

// Below 1, as in Trainer, a number of steps is a share of the run.
static inline int64_t fit_whole_steps(const fit *self, double steps) {
    double total = (double)self->session->trainer.recipe.total_steps;
    return (int64_t)(steps < 1 ? ceil(steps * total) : steps);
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
// Once nothing stands in the way of the first step: removes `to_remove`, and writes the record.
bool fit_take_folder(fit *self, osp_error *error);

// ---- fit_checkpoints.c, for rank 0 alone

run_state fit_run_state(const fit *self);
// A run keeps the date that it began with, which some chat templates write into each row; and its
// batch size, when nothing but the number of ranks has changed.
bool fit_recall_beginning(const fit *self, osp_error *error);
bool fit_check_disk(const fit *self, osp_error *error);
bool fit_check_file_sizes(const fit *self, osp_error *error); // against `ulimit -f`

// ---- fit_checkpoints.c, for all ranks together

// Without this, a job whose hosts come in another order would quietly start again.
bool fit_check_leader_has_checkpoints(const fit *self, osp_error *error);
bool fit_resume(fit *self, osp_error *error);
// After a step. Fails with OSP_ERROR_STOPPED if any rank was asked to stop.
bool fit_save_if_due(fit *self, osp_error *error);

// ---- fit_ending.c, for all ranks together

// After any failure of the steps or the export. If the training itself is complete, saves its
// result wherever it can, and adds to the error how to finish. Returns false.
bool fit_rescue(fit *self, bool logged, osp_error *error);
// For a run that had finished before: leaves the model with the weights of its export.
bool fit_adopt_export(fit *self, osp_error *error);
