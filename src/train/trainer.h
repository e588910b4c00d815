// The optimizer's and the scheduler's state, and one step.
#pragma once

#include "exchange/access.h"
#include "train/batch.h"
#include "train/scoreboard.h"

// The tokens that ended the trained turns, at which generation should stop.
typedef struct {
    int32_t count, ids[EOS_ID_LIMIT];
} end_tokens;

typedef struct {
    recipe recipe;
    int64_t steps;   // taken, skipped ones included
    int64_t updates; // applied
    int64_t skipped_in_a_row;
    loss_scale scale;
    end_tokens ends;
    scoreboard scores;
    int64_t began_at;         // in seconds since 1970
    int64_t step_state_bytes; // of weights and optimizer state that the latest step moved
    int64_t step_sent_bytes;  // to other ranks
    int64_t step_tokens;      // on all ranks
    double step_accuracy;
} trainer;

// Copies the recipe. Call recipe_settle on the copy before the first step.
trainer trainer_begin(const recipe *how);
// Gives the LoRA factors that have no source their first values. The model is placed.
bool trainer_initialize_factors(const trainer *self, model *trained, osp_error *error);
// Fills in all of `step` but the seconds, also when it fails with OSP_ERROR_DIVERGED.
bool trainer_step(trainer *self, model *trained, batch *rows, osp_step *step, osp_error *error);
// The latest step, once it has its seconds, with all else that a log tells of it.
osp_logged_step trainer_describe_step(const trainer *self, const osp_step *step, double epoch);
