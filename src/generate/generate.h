// A job's prompts through the scheduler, with their rows handed out in the prompts' order.
#pragma once

#include "comm/comm.h"
#include "generate/prompts.h"
#include "generate/scheduler.h"
#include "sizing/sizing.h"

typedef struct {
    prompts *prompts;
    const char *source; // of the rows, for messages
    request_defaults *defaults;
    bool is_chat;
    bool has_no_disk; // for finished rows to wait on, so a long reply holds the others up
    scheduler_setup setup;
    const osp_sink *sink;
} generation;

// All of the workload but the compute type, the placement wishes and the caller's own memory.
workload generation_workload(const generation *job);

// The model is placed for that workload or a larger one. A prompt longer than the context, or that
// leaves no room under max_length, gets a row with an error; the others are finished before the
// call fails.
bool generate(const generation *job, generation_counts *counts, osp_error *error);
