// The memory that a model runs in: which tensors and buffers a job needs, what each way of cutting
// it up would cost, and carrying out the plan that is chosen.
#pragma once

#include "model/model.h"

enum {
    LARGEST_CHUNK = 8192, // tokens, unless a row is longer: more gains nothing
    LARGEST_PROMPT_CHUNK = 2048,
};

// Both need a model that is not placed. `chosen` comes with its budget, and may not fit.
bool model_plan(model *self, const workload *job, plan *chosen, osp_error *error);
bool model_place(model *self, const workload *job, const plan *chosen, osp_error *error);
// Applies the pending update, saves what has to last, and gives the memory back.
bool model_unplace(model *self, osp_error *error);
// Gives it back and saves nothing, as before closing the model.
void model_drop_placement(model *self);
// Whether every rank has to take part in every pass, if need be with no rows.
bool model_is_in_lockstep(const model *self);

// What a forward pass multiplies a token by, and the nominal time that takes.
double model_token_weights(const model *self);
double model_token_seconds(const model *self);
// The same for a token that joins the few of a decoding pass.
double model_draft_token_seconds(const model *self);
// By what share a pass of so many tokens grows with another, for the experts that only that uses.
double model_token_growth(const model *self, int64_t tokens);

// ---- The state of trained parameters, which outlives a placement ----

// Lets later placements hold a value of the parameter's own, and perhaps its moments.
void model_make_room(model *self, parameter *target, bool moments);
// Whether a value of the parameter's own is kept in two halves.
bool model_splits_master(const model *self, const parameter *which);
// Whether the ranks divide that value, its moments and its gradient.
bool model_shards(const model *self, const parameter *which);
// 1 where both moments are packed into the first tensor, and otherwise 2.
int model_moment_tensors(const model *self, const parameter *which);
// Drops the moments. The model must not be placed.
void model_forget_moments(model *self);
