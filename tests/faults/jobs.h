// Small jobs that write only under "work", and what must hold of that folder however they end.
#pragma once

#include "snapshot.h"
#include "tap.h"

#define OUT "work/runs/out"

// What a job has told its caller so far.
typedef struct {
    _Atomic int saved_step;
    _Atomic bool done;
} promises;

typedef struct job job;

typedef struct {
    const job *of;
    promises told;
    uint64_t output_hash;
    osp_error error;
} outcome;

// Adds to output_hash.
void outcome_hash(outcome *self, const void *data, size_t bytes);

struct job {
    const char *name, *options; // without options, it gets no engine
    bool (*run)(osp_engine *engine, outcome *result);
    const job *after;                       // whose folder it starts from; else that is empty
    const char *config_name, *weights_name; // of its export
    bool logs;
    int best_step; // whose checkpoint has to stay, and is exported; or 0
    bool mixture;  // is its model, and not the Llama
};

extern const job *const all_jobs[]; // up to a NULL

// request_job.c: what a server asks of the library.
bool answer_requests(osp_engine *engine, outcome *result);
// heap_job.c: what overspill.torch asks of it, for two steps of a tensor whose state does not fit.
void heap_job_prepare(void);
bool train_in_heap(osp_engine *none, outcome *result);

// A job, and how it goes when nothing is in its way.
typedef struct {
    const job *of;
    snapshot start, end;
    promises told_at_start;
    uint64_t output_hash;
    buffer finished_from; // hashes of folders, as uint64_t
} baseline;

// A cmocka fixture that enters a new folder, and writes the model and the rows there.
int jobs_prepare(void **state);
#define job_test(test) cmocka_unit_test_setup_teardown(test, jobs_prepare, toy_leave)

// Returns NULL, or what it leaked.
const char *job_run(const job *self, const tap *hand, outcome *result);
void baseline_measure(baseline *self, const job *of);
void baseline_clear(baseline *self);

// Each returns NULL, or what is wrong.
const char *check_whole(const baseline *clean, const snapshot *left, const promises *told);
const char *check_tidy(const snapshot *left);
// Runs the job again from what is left, unless it has been run from the same before.
const char *check_finishes(baseline *clean, const snapshot *left);
