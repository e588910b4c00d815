// The learning rate as a pure function of the update's number.
#pragma once

#include "base/error.h"

typedef enum {
    // transformers' schedules
    SCHEDULE_LINEAR,
    SCHEDULE_COSINE,
    SCHEDULE_COSINE_WITH_RESTARTS,
    SCHEDULE_POLYNOMIAL,
    SCHEDULE_CONSTANT,
    SCHEDULE_CONSTANT_WITH_WARMUP,
    SCHEDULE_INVERSE_SQRT,
    // DeepSpeed's
    SCHEDULE_WARMUP_LR,
    SCHEDULE_WARMUP_DECAY_LR,
    SCHEDULE_WARMUP_COSINE_LR,
    // schedule_settle makes this linear if the run's length is known, else constant after the
    // warm-up.
    SCHEDULE_DEFAULT,
} schedule_kind;

typedef struct {
    schedule_kind kind;
    double peak_rate;
    int64_t warmup_steps;
    double warmup_ratio; // until settled: if above 0, the warm-up as a share of the run
    int64_t total_steps; // until settled: 0 for the run's length

    // DeepSpeed's only.
    double first_rate;   // where the warm-up starts, and where WarmupDecayLR ends
    double last_rate;    // where WarmupCosineLR ends
    bool logarithmic;    // the shape of the warm-up
    int64_t steps_ahead; // last_batch_iteration + 1
} schedule;

const char *schedule_name(schedule_kind kind);

// Fills in what depends on the run's length, which is 0 if unknown. Fails if that is needed.
bool schedule_settle(schedule *self, int64_t run_steps, osp_error *error);

// `update` counts applied updates from 1: a skipped step does not advance it.
double schedule_rate(const schedule *self, int64_t update);

// Trainer's count: each epoch ends with a short step if rows are left over.
int64_t schedule_run_steps(int64_t rows, int64_t step_rows, double epochs);
