// Linked into the command, this times each pass and each training step, and appends a line of JSON
// for it to the file that PASS_TIMES names.
//
// With REPLAY set, the threads are simulated. One real thread runs each of the pool's jobs and
// times its tasks, which go to the simulated core that is free first, as the pool's would. A task
// depends on all earlier jobs and on the code between them, and on nothing else. Memory's bandwidth
// is no limit here: every core reads as fast as one does alone.
#include "base/observer.h"
#include "base/pool.h"
#include "base/sizes.h"
#include "generate/scheduler.h"
#include "io/io.h"
#include "train/trainer.h"

#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MOST_CORES = 1024, TRIALS = 9, ROUNDS = 2000 };

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap gives these names
#define WRAPPED(name) __typeof__(name) __wrap_##name, __real_##name
WRAPPED(io_wait);
WRAPPED(pool_open);
WRAPPED(pool_run);
WRAPPED(scheduler_step);
WRAPPED(trainer_step);

static int cores; // 0: the threads are real
// Measured on two real cores: a job beyond its tasks, and one cache line's trip from core to core.
static double barrier_seconds, handover_seconds;

// Of the pass in hand. Times are in seconds.
static _Thread_local struct {
    double began;    // 0 between passes
    double left_out; // real: in jobs, and waiting for the disk
    double jobs;     // simulated, barriers included
    int64_t job_count, task_count;
} spent;

// ---- What the cores' meetings cost

typedef struct {
    _Atomic int64_t count;
    int64_t rounds;
} rally;

// The two tasks take turns at a counter, so each needs a core of its own.
static void take_turns(void *context, int64_t task, int thread) {
    (void)thread;
    rally *both = context;
    for (int64_t own = task; own < 2 * both->rounds; own += 2) {
        while (both->count != own)
            continue;
        both->count++;
    }
}

// The least of a few trials, since the system may hold either core up.
static double time_rallies(pool *two, int jobs, int64_t rounds) {
    double least = INFINITY;
    for (int trial = 0; trial < TRIALS; trial++) {
        const double began = monotonic_seconds();
        for (int i = 0; i < jobs; i++)
            __real_pool_run(two, 2, take_turns, &(rally){0, rounds});
        least = fmin(least, (monotonic_seconds() - began) / jobs);
    }
    return least;
}

pool *__wrap_pool_open(int threads, osp_error *error) {
    if (!getenv("REPLAY") || threads > MOST_CORES)
        return __real_pool_open(threads, error);
    if (threads > 1 && barrier_seconds == 0) {
        pool *two = __real_pool_open(2, error);
        if (!two)
            return NULL;
        handover_seconds = time_rallies(two, 1, ROUNDS) / (2 * ROUNDS);
        barrier_seconds = time_rallies(two, ROUNDS, 1);
        pool_close(two);
    }
    cores = (int)max64(cores, threads);
    return __real_pool_open(1, error);
}

// ---- The replay

static int first_free(const double *free_at, int count) {
    int first = 0;
    for (int core = 1; core < count; core++)
        first = free_at[core] < free_at[first] ? core : first;
    return first;
}

// A core claims each task from the pool's counter, and goes there once more to find none left. They
// can do so only one at a time, so a barrier costs more with every core.
static void replay(int64_t count, pool_task *task, void *context) {
    double free_at[MOST_CORES] = {0}, counter_at = 0;
    const double began = monotonic_seconds();
    for (int64_t index = 0; index < count; index++) {
        const int core = first_free(free_at, cores);
        counter_at = fmax(counter_at, free_at[core]) + handover_seconds;
        const double started = monotonic_seconds();
        task(context, index, core);
        free_at[core] = counter_at + (monotonic_seconds() - started);
    }
    for (int64_t i = 0; i < min64(count, cores); i++) {
        const int core = first_free(free_at, (int)min64(count, cores));
        counter_at = fmax(counter_at, free_at[core]) + handover_seconds;
        free_at[core] = INFINITY;
    }
    spent.jobs += counter_at + barrier_seconds;
    spent.job_count++;
    spent.task_count += count;
    spent.left_out += monotonic_seconds() - began;
}

void __wrap_pool_run(pool *self, int64_t count, pool_task *task, void *context) {
    if (cores > 1 && count > 1 && spent.began > 0)
        replay(count, task, context);
    else
        __real_pool_run(self, count, task, context);
}

// ---- Passes

// Even a model that fits reads an expert when it is first chosen. That is no time of the cores.
bool __wrap_io_wait(io_queue *queue, io_request *request, osp_error *error) {
    const double began = monotonic_seconds();
    const bool done = __real_io_wait(queue, request, error);
    spent.left_out += monotonic_seconds() - began;
    return done;
}

static void begin_pass(void) {
    memset(&spent, 0, sizeof spent);
    spent.began = monotonic_seconds();
}

static bool end_pass(bool done, osp_error *error) {
    const double serial = monotonic_seconds() - spent.began - spent.left_out;
    spent.began = 0;
    const char *path = getenv("PASS_TIMES");
    FILE *file = path ? fopen(path, "a") : NULL;
    if (!file)
        return FAIL(error, OSP_ERROR_USAGE, "PASS_TIMES must name a file to append to");
    fprintf(file,
            "{\"seconds\": %g, \"serial\": %g, \"job_count\": %" PRId64 ", \"task_count\": %" PRId64
            "}\n",
            serial + spent.jobs, serial, spent.job_count, spent.task_count);
    return !fclose(file) && done;
}

bool __wrap_scheduler_step(scheduler *self, osp_error *error) {
    begin_pass();
    return end_pass(__real_scheduler_step(self, error), error);
}

bool __wrap_trainer_step(trainer *self, model *trained, batch *rows, osp_step *step,
                         osp_error *error) {
    begin_pass();
    return end_pass(__real_trainer_step(self, trained, rows, step, error), error);
}
// NOLINTEND(bugprone-reserved-identifier)
