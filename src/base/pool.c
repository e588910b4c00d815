// A job is a count of unclaimed tasks. The caller waits for tasks, never for threads, so a worker
// that the system has descheduled between jobs delays nobody.
#include "base/pool.h"

#include "base/arena.h"
#include "base/observer.h"
#include "base/thread.h"

#include <assert.h>
#include <errno.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

// Longer than the gaps between the ops of a pass, and shorter than a read from disk.
static const double SPIN_SECONDS = 100e-6;
enum { SPINS_PER_YIELD = 128 };

// A number that threads wait to see change.
typedef struct {
    alignas(CACHE_LINE_BYTES) _Atomic int64_t value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} gate;
#define NEW_GATE ((gate){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER})

typedef struct {
    pool *owner;
    pthread_t handle;
} worker;

// Each of the three counts has a cache line of its own. Were idle workers to spin on one that busy
// workers write, they would all take it away again after every write.
struct pool {
    gate jobs;       // so far; workers wait here for the caller
    gate unfinished; // tasks; the caller waits here for the workers
    // The caller writes the job, then publishes it through `unclaimed`. A worker reads it only
    // while it holds a task.
    alignas(CACHE_LINE_BYTES) _Atomic int64_t unclaimed;
    int64_t count;
    pool_task *task;
    void *context;

    alignas(CACHE_LINE_BYTES) atomic_bool closing;
    int threads;
    worker workers[]; // by thread; the first is unused
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool spin_for_change(gate *at, int64_t seen) {
    for (double deadline = 0;;) {
        for (int spin = 0; spin < SPINS_PER_YIELD; spin++) {
            if (at->value != seen)
                return true;
            relax();
        }
        double now = monotonic_seconds();
        if (deadline == 0)
            deadline = now + SPIN_SECONDS;
        if (now > deadline)
            return false;
        sched_yield(); // the thread that we wait for may need this core
    }
}

// The sleeper counts itself and then looks; the waker changes the value and then reads the count.
// Both are sequentially consistent, so one of them sees the other.
static void wait_for_change(gate *at, int64_t seen) {
    if (spin_for_change(at, seen))
        return;
    pthread_mutex_lock(&at->mutex);
    at->sleepers++;
    if (at->value == seen)
        pthread_cond_wait(&at->changed, &at->mutex);
    at->sleepers--;
    pthread_mutex_unlock(&at->mutex);
}

static void wake(gate *at) {
    if (at->sleepers == 0)
        return;
    pthread_mutex_lock(&at->mutex);
    pthread_cond_broadcast(&at->changed);
    pthread_mutex_unlock(&at->mutex);
}

static void call_workers(pool *self) {
    self->jobs.value++;
    wake(&self->jobs);
}

static void run_tasks(pool *self, int thread) {
    int64_t finished = 0;
    for (int64_t left; (left = atomic_fetch_sub(&self->unclaimed, 1)) > 0; finished++)
        self->task(self->context, self->count - left, thread);
    if (finished > 0 && atomic_fetch_sub(&self->unfinished.value, finished) == finished)
        wake(&self->unfinished);
}

static void *work(void *argument) {
    worker *me = argument;
    pool *self = me->owner;
    for (int64_t seen; seen = self->jobs.value, !self->closing;) {
        run_tasks(self, (int)(me - self->workers));
        wait_for_change(&self->jobs, seen);
    }
    return NULL;
}

// Returns 0 or an errno.
static int start_workers(pool *self, int threads) {
    for (; self->threads < threads; self->threads++) {
        worker *next = &self->workers[self->threads];
        next->owner = self;
        int failure = thread_start(&next->handle, POOL_STACK_BYTES, work, next);
        if (failure)
            return failure;
    }
    return 0;
}

pool *pool_open(int threads, osp_error *error) {
    assert(threads >= 1);
    void *memory = NULL;
    if (posix_memalign(&memory, alignof(pool), sizeof(pool) + (size_t)threads * sizeof(worker))) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    pool *self = memset(memory, 0, sizeof(pool));
    self->threads = 1;
    self->jobs = NEW_GATE;
    self->unfinished = NEW_GATE;
    int failure = start_workers(self, threads);
    if (failure) {
        pool_close(self);
        errno = failure;
        error_set_system(error, "cannot start %d compute threads", threads);
        return NULL;
    }
    return self;
}

void pool_close(pool *self) {
    if (!self)
        return;
    self->closing = true;
    call_workers(self);
    for (int thread = 1; thread < self->threads; thread++)
        pthread_join(self->workers[thread].handle, NULL);
    free(self);
}

int pool_threads(const pool *self) {
    return self->threads;
}

void pool_run(pool *self, int64_t count, pool_task *task, void *context) {
    if (count <= 1 || self->threads == 1) {
        for (int64_t index = 0; index < count; index++)
            task(context, index, 0);
        return;
    }
    self->count = count;
    self->task = task;
    self->context = context;
    atomic_store_explicit(&self->unfinished.value, count, memory_order_relaxed);
    atomic_store_explicit(&self->unclaimed, count, memory_order_release);
    call_workers(self);
    run_tasks(self, 0);
    for (int64_t left; (left = self->unfinished.value) > 0;)
        wait_for_change(&self->unfinished, left);
}
