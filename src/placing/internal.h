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

int64_t placed_gpu_budget_bytes(const placed_model *self);
// Of the slack that is kept for the buffers of files and rows.
int64_t placed_most_spare_bytes(const placed_model *self);
plan placed_empty_plan(const placed_model *self, int64_t budget_bytes, int64_t free_disk_bytes);

// ---- Advice

enum { ENLARGEMENT = 8 };

static inline workload workload_enlarged(workload job) {
    job.rows *= ENLARGEMENT;
    job.tokens *= ENLARGEMENT;
    job.usual_tokens *= ENLARGEMENT;
    job.most_batch *= ENLARGEMENT;
    return job;
}

typedef struct {
    char text[48];
} flag_text;

// The plan that another job or budget would get, beside the same draft. It may not fit. The model
// must not be placed.
bool placed_plan_other(placed_model *self, const workload *job, int64_t budget_bytes, plan *other,
                       osp_error *error);
// The --memory that gives such a budget.
flag_text placed_memory_flag(const placed_model *self, int64_t budget_bytes);

bool placed_writes_heavily(const placed_model *self);
bool placed_advise_on_wear(placed_model *self, osp_error *error);
