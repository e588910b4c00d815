// A checkpoint's state.json: how far the run had got, and what tells it from another run.
// `frozen` is a hash of the weights that the checkpoint leaves out.
#pragma once

#include "train/run_identity.h"

#define RUN_STATE_FILE "state.json"

bool run_state_format(const run_state *run, uint64_t frozen, buffer *text, osp_error *error);
bool run_state_read(const char *folder, json_object **state, osp_error *error);
bool run_state_check_format(json_object *state, osp_error *error);
end_tokens run_state_end_tokens(json_object *state);
bool run_state_check_same_run(const run_state *run, json_object *state, uint64_t frozen,
                              osp_error *error);
// Sets the step and the loss scale on all ranks. Only rank 0 has `state`.
bool run_state_restore(const run_state *run, json_object *state, osp_error *error);
