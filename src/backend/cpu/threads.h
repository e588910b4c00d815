// A CPU back end's threads, for work that is no op.
#pragma once

#include "backend/backend.h"

// What each thread adds to the back end's host_bytes. It is needed before one is opened.
int64_t cpu_thread_bytes(void);

typedef void cpu_range_task(const void *job, int64_t first, int64_t end);

// Shares [0, count) among the threads, in multiples of `unit`. Each index stands for `elements`
// numbers' worth of work; a job too small to be worth waking the pool stays on this thread.
void cpu_split(backend *self, int64_t count, int64_t unit, int64_t elements, cpu_range_task *task,
               const void *job);

typedef void cpu_scratch_task(const void *job, int64_t index, void *scratch);

// Runs tasks [0, count), each with `bytes` of the memory that ops use, so as many at once as that
// has room for. Runs none if no two could run at once.
void cpu_run_in_scratch(backend *self, int64_t count, int64_t bytes, cpu_scratch_task *task,
                        const void *job);
