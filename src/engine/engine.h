// An engine is these parts. Each opens after those above it, and knows none of those below.
#pragma once

#include "jobs/generation.h"
#include "jobs/serving.h"
#include "jobs/training.h"

struct osp_engine {
    runtime runtime;
    loaded_model loaded;
    placed_model placed;
    training_session training;
    generation_session generation;
    serving_session serving;
    buffer report;
};

// osp_open, over system calls that a test may make fail.
osp_engine *engine_open(const char *name, const osp_options *options, const osp_observer *observer,
                        const io_calls *calls, osp_error *error);
