// What tells one run from another: its data, its model and its recipe. A checkpoint's state.json
// and an output folder's record have the same keys for it. The data and the model are kept as
// hashes.
#pragma once

#include "train/checkpoint.h"

#define OTHER_WEIGHTS "it was trained on top of another model's weights"

bool run_identity_put(const run_state *run, json_object *object, osp_error *error);
// Fails with OSP_ERROR_INPUT, saying what differs. What `saved` does not hold is not compared.
bool run_identity_check(const run_state *run, json_object *saved, osp_error *error);
// The same for the model alone: the run's `config` and `weights_hash`.
bool run_identity_check_model(const run_state *run, json_object *saved, osp_error *error);
// The same for the run's model, and the config.json of another.
bool run_identity_check_config(const run_state *run, json_object *config, osp_error *error);

typedef struct {
    int64_t began_at;
    int64_t step_rows, rank_rows; // of a step; and what the flags asked for on each rank
    int64_t total_steps;
} run_origin;

// Fields that `saved` lacks are zero.
run_origin run_identity_origin(json_object *saved);

// Configs with the same settings get the same hash, however they are written.
uint64_t config_hash(json_object *config);
// True also if the key is absent.
bool hash_agrees(json_object *saved, const char *key, uint64_t hash);
// False if out of memory.
bool hash_put(json_object *object, const char *key, uint64_t hash);
