// Training a step at a time, checkpoints on request, and the switch to inference. jobs/fit.h has
// the whole run.
#pragma once

#include "placing/placed_model.h"
#include "train/checkpoint.h"

typedef enum {
    TRAINING_NOT_BEGUN,
    TRAINING_BEGUN,     // the recipe, and which parameters it trains, are fixed
    TRAINING_SETTLED,   // and so is the number of steps
    TRAINING_ENDED,     // the optimizer's state is gone
    TRAINING_RULED_OUT, // the optimizer was freed before training began
} training_phase;

// It holds no memory of its own, so there is nothing to close.
typedef struct {
    runtime *runtime;
    loaded_model *loaded;
    placed_model *placed;
    training_phase phase;
    trainer trainer;
    run_inputs inputs;
    osp_callbacks callbacks;
    const char *run_folder;    // while a whole run is under way, and so in its callbacks
    double checkpoint_seconds; // that the latest one of a whole run took to save
} training_session;

void training_open(training_session *self, placed_model *placed);

static inline bool training_has_begun(const training_session *self) {
    return self->phase != TRAINING_NOT_BEGUN && self->phase != TRAINING_RULED_OUT;
}

// Takes it to TRAINING_BEGUN, unless it is there or further.
bool training_begin(training_session *self, osp_error *error);
// Takes it to TRAINING_SETTLED, for so many samples an epoch; 0 if that is not known.
bool training_settle(training_session *self, int64_t sample_count, osp_error *error);
// After reading rows to train on: the model is to stop where their turns end, on all ranks.
bool training_learn_end_tokens(training_session *self, osp_error *error);
workload training_workload(const training_session *self, const samples *all, int64_t step_samples);
// What a checkpoint is saved from, or loaded into.
run_state training_run_state(training_session *self, uint64_t data_hash);

// For what a callback of a whole run may not do: any call that would change that run, and saving
// under a name that the run needs.
bool training_check_no_run(const training_session *self, osp_error *error);
bool training_check_destination(const training_session *self, const char *folder, osp_error *error);

// One optimizer step on this rank's rows. Fills in all of `step` but the seconds.
bool training_step(training_session *self, const osp_rows *rows, osp_step *step, osp_error *error);
bool training_save_checkpoint(training_session *self, const char *folder, osp_error *error);
bool training_load_checkpoint(training_session *self, const char *folder, osp_error *error);
// Gives back the memory of training, which can go on later.
bool training_leave(training_session *self, osp_error *error);
// Ends training for good.
bool training_free_optimizer(training_session *self, osp_error *error);
