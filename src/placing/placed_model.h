// A loaded model within a budget: the plan for its latest job, and the memory that carries it out.
// A placement is kept for as long as it serves the jobs that come.
#pragma once

#include "generate/kv_cache.h"
#include "loading/loaded_model.h"
#include "sizing/sizing.h"

// What a dry run expects of the real one, from a moment's measurement of this disk and CPU.
typedef struct {
    double disk_bytes_per_second; // 0 if there was no file to read
    double seconds;               // of the whole job
    double tokens_per_second;     // in generation: new ones, while decoding, without draft tokens
    buffer advice;                // what other flags would buy
} forecast;

typedef struct draft_model draft_model;

typedef struct {
    runtime *runtime;
    loaded_model *loaded;
    const settings *settings; // the compute type, and what the user wants offloaded
    const trainer *trainer;   // once training begins; its seed gives new LoRA factors their values
    int64_t budget_bytes;     // the runtime's, or a draft's share of it
    int64_t gpu_limit_bytes;  // --gpu-memory, or a draft's share of the GPU; 0 for no limit

    workload planned; // what the plan is for
    plan plan;
    int64_t spare_bytes; // of the budget, kept out of the plan for files and later rows
    int disk_sharers;    // the ranks that spill to the same disk, this one included
    kv_cache cache;      // while placed for generation
    batch batch;         // while placed for training or evaluation
    bool has_generated;

    draft_model *draft;                             // or NULL
    int64_t draft_gpu_bytes, least_draft_gpu_bytes; // of the GPU budget, kept out of the plan

    int64_t reading_bytes; // the least that reading the job's rows took
    buffer assumptions;    // the rows that a dry run made up, in words
    forecast forecast;     // only in a dry run
    buffer wear_advice;    // what would write less, if the job writes much
    buffer summary;
    bool mentioned_gpu;
} placed_model;

// A second model that drafts tokens for the first, on a share of its budget.
struct draft_model {
    loaded_model loaded;
    placed_model placed;
};

// ---- placed_model.c

// Nothing is placed yet.
void placed_open(placed_model *self, loaded_model *loaded);
// What was not saved is lost. Also takes one that is all zeros.
void placed_close(placed_model *self);
// Saves what has changed, and gives the placement's memory back.
bool placed_release(placed_model *self, osp_error *error);

// Completes a workload with the compute type, the user's settings and the standing memory.
workload placed_workload(const placed_model *self, workload job);
// The smallest --memory in which the latest job would fit; 0 before any plan.
int64_t placed_least_budget(const placed_model *self);
// What a file is written or read through.
int64_t placed_buffer_bytes(const placed_model *self);
// Fails unless all ranks would compute in the same types, at the same ZeRO stage.
bool placed_check_same_inference(const placed_model *self, osp_error *error);

// ---- draft.c

// Loads the model that --draft names, if it names one and that has not been done.
bool placed_open_draft(placed_model *self, osp_error *error);

// ---- planning.c

// Releases the placement and plans a job. Fails if it does not fit in memory or on disk.
bool placed_plan(placed_model *self, const workload *job, osp_error *error);

// ---- placing.c

bool placed_carry_out_plan(placed_model *self, osp_error *error);
// Keeps a placement that serves the job. Otherwise plans and makes one: for `larger` if that is not
// NULL and fits, so that later jobs can keep it. A dry run only plans.
bool placed_ensure(placed_model *self, const workload *job, const workload *larger,
                   osp_error *error);
// Any placement in which parameters can be read and replaced, with `other_bytes` for the caller.
bool placed_ensure_access(placed_model *self, int64_t other_bytes, osp_error *error);

// ---- summary.c and forecast.c

const char *job_name(job_kind kind);
// The latest plan, for people. It lasts until the next call.
const char *placed_summary(placed_model *self);
// Tells the observer of a new plan, unless this is a dry run.
void placed_announce(placed_model *self);
// For a plan that has not been carried out.
bool placed_forecast(placed_model *placed, osp_error *error);
