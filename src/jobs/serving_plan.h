// How large a placement for requests is, since nothing is known of them: its context, its pool of
// KV pages, and the memory in which requests are read and their answers held.
#pragma once

#include "generate/prompts.h"
#include "generate/rules.h"
#include "placing/placed_model.h"

typedef struct {
    int64_t reading_bytes, holding_bytes; // for one request; for all of them
    int64_t request_bytes;                // the longest that is worth receiving
} serving_sizes;

// `batch_file` is NULL, or the lines of a batch file. The context is then placed->planned.longest.
bool serving_place(placed_model *placed, const request_defaults *defaults,
                   const prompts *batch_file, int64_t callers_bytes, serving_sizes *sizes,
                   osp_error *error);
// For scheduler_setup, once it is placed.
int64_t serving_prompt_share(const placed_model *placed);
