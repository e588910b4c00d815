// What a checkpoint says of the model that it belongs to, for opening it as one.
#pragma once

#include "train/checkpoint.h"

typedef struct {
    json_object *state; // all of state.json
    run_inputs inputs;  // no model if it records none
    lora_settings lora; // of the flags, which an adapter that the run began with overrules
    end_tokens ends;
    bool is_adapter; // it holds LoRA's factors
} checkpoint_origin;

// Whether the folder is meant as a checkpoint, whole or not.
bool checkpoint_recognize(const char *folder);
// Checks state.json against its checksum. Close it even after a failure.
bool checkpoint_origin_read(checkpoint_origin *self, io_queue *queue, const char *folder,
                            osp_error *error);
void checkpoint_origin_close(checkpoint_origin *self);

// How far the run can have moved a weight that began at `value`. Infinity or NaN if unknown.
typedef struct {
    double fixed, share; // fixed + share * |value|
} weight_reach;

weight_reach checkpoint_origin_reach(const checkpoint_origin *self);
