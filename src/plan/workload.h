// What a plan is made for.
#pragma once

#include "base/dtype.h"

// An access job only reads and replaces parameters, as an export does.
typedef enum { JOB_GENERATE, JOB_EVALUATE, JOB_TRAIN, JOB_ACCESS } job_kind;

// Bounds on one rank's part of a job. A placement serves any work within them.
typedef struct {
    job_kind kind;
    dtype compute;
    int64_t rows, tokens; // training: of one step; otherwise in all, and before any are generated
    int64_t longest;      // tokens in a row, generated ones included
    int64_t most_batch;   // generation: prompts in flight; 0 leaves it to the plan
    int64_t draft_tokens; // generation: most that follow a row in a pass
    bool continued;       // generation: later jobs may go on from its rows
    // Generation for requests that come and go: the tokens of the KV cache, which all rows share,
    // and how many recurrent states are kept beside them. Otherwise 0.
    int64_t pool_tokens, pool_snapshots;
    bool evaluates; // training: rows are also scored between steps
    int zero_stage; // with other ranks; where the plan picks, the highest that it may
    bool picks_zero_stage;
    bool recompute, optimizer_on_disk, parameters_on_disk;
    bool optimizer_off_gpu, parameters_off_gpu, unpinned;

    // These only guide the choice of a geometry.
    int64_t steps;        // of training; or tokens generated for each row
    int64_t usual_tokens; // of a training step; or of the prompts, where `tokens` leaves room

    // RAM that the caller holds meanwhile.
    int64_t other_bytes, other_bytes_per_prompt;
    int64_t reading_bytes; // of the former, for reading the rows of later jobs
} workload;
