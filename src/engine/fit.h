// The state of one call of osp_fit.
#pragma once

#include "engine/engine.h"
#include "train/log.h"

#include <math.h>

typedef struct {
    osp_engine *engine;
    const char *folder;
    samples training, evaluation;
    int lock;       // a descriptor of log.jsonl, or -1
    train_log *log; // rank 0's
    double saved_at;
    buffer damaged; // the steps of such checkpoints, as int64_t
} fit;

// Below 1, as in Trainer, a number of steps is a share of the run.
static inline int64_t fit_whole_steps(const fit *self, double steps) {
    double total = (double)self->engine->trainer.recipe.total_steps;
    return (int64_t)(steps < 1 ? ceil(steps * total) : steps);
}

// ---- fit_folder.c, for rank 0 alone

bool fit_check_folder(const fit *self, osp_error *error);
// A run keeps the date that it began with, which some chat templates write into each row; and its
// batch size, when nothing but the number of ranks has changed.
bool fit_recall_beginning(const fit *self, osp_error *error);
// Removes what a killed run left half written, which would count against the free space.
bool fit_clear_leftovers(fit *self, osp_error *error);
bool fit_check_disk(const fit *self, osp_error *error);
// Makes it, if need be.
bool fit_lock_folder(fit *self, osp_error *error);

// ---- fit_folder.c, for all ranks together

// Without this, a job whose hosts come in another order would quietly start again.
bool fit_check_leader_has_checkpoints(const fit *self, osp_error *error);
bool fit_resume(fit *self, osp_error *error);
// After a step. Fails with OSP_ERROR_STOPPED if any rank was asked to stop.
bool fit_save_if_due(fit *self, osp_error *error);
