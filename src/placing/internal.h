// What the files of placing/ share.
#pragma once

#include "placing/placed_model.h"

static inline bool has_batch(const workload *job) {
    return job->kind == JOB_TRAIN || job->kind == JOB_EVALUATE;
}

static inline bool placed_uses_draft(const placed_model *self) {
    return self->draft && self->planned.kind == JOB_GENERATE;
}

batch_limits placed_batch_limits(const placed_model *self, const workload *job);
// The peak of what comes before the plan: loading the tokenizer, and reading the rows.
int64_t placed_least_to_start(const placed_model *self);
// Returns false. Unless `exact`, the job may need more than `least_bytes`.
bool placed_refuse_budget(const placed_model *self, int64_t least_bytes, bool exact,
                          osp_error *error);
