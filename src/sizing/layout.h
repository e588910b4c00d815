// What the files of this folder share.
#pragma once

#include "model/workspace.h"
#include "sizing/sizing.h"

// ---- trained_state.c

// Whether ranks may each keep a part of it.
bool is_divisible(const parameter *which);
// A tensor with a row for each of a parameter's, or this rank's shard of one.
tensor new_state(model *self, const parameter *owner, state_kind kind, dtype type, int64_t columns);

// ---- layout.c

// Declares the job's tensors for a geometry, and counts the workspace's bytes.
bool layout_declare(model *self, geometry cut, tensor_set *set, osp_error *error);

// ---- workspace.c

// Gives the model a workspace that is not mapped yet. It ends with model_drop_placement.
bool workspace_begin(model *self, const workload *job, osp_error *error);
// Carves the buffers for the model's job and geometry, or counts them if the arenas are unmapped.
void workspace_carve(const model *owner);

// ---- cost.c

// What the job would hold, move and compute in a geometry.
bool demand_measure(model *self, geometry cut, demand *offer, osp_error *error);
