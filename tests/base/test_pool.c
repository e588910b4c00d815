#include "unit.h"

#include "base/pool.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { THREADS = 6, TASK_LIMIT = 40 };

static pool *open_pool(int threads) {
    osp_error error = {0};
    pool *threads_pool = pool_open(threads, &error);
    assert_non_null(threads_pool);
    assert_int_equal(pool_threads(threads_pool), threads);
    return threads_pool;
}

static void count_task(void *context, int64_t task, int thread) {
    (void)thread;
    ((int *)context)[task]++;
}

static void test_each_task_runs_once(void **state) {
    (void)state;
    for (int threads = 1; threads <= THREADS; threads += THREADS - 1) {
        pool *workers = open_pool(threads);
        for (int job = 0; job < 20000; job++) {
            int runs[TASK_LIMIT] = {0}, count = job % TASK_LIMIT;
            pool_run(workers, count, count_task, runs);
            for (int task = 0; task < TASK_LIMIT; task++)
                assert_int_equal(runs[task], task < count);
        }
        pool_close(workers);
    }
}

static bool is_asleep(pid_t thread) {
    char path[64], status = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    FILE *file = fopen(path, "re");
    if (!file || fscanf(file, "%*d (%*[^)]) %c", &status) != 1)
        abort();
    (void)fclose(file);
    return status == 'S';
}

static void await_sleep(pid_t thread) {
    while (!is_asleep(thread))
        sched_yield();
}

typedef struct {
    atomic_int arrived, ended;
    pid_t threads[THREADS];
} meeting;

// No task ends until every thread holds one. The workers then outlast the caller's spinning.
static void meet_task(void *context, int64_t task, int thread) {
    (void)task;
    meeting *all = context;
    all->threads[thread] = gettid();
    all->arrived++;
    while (all->arrived < THREADS)
        sched_yield();
    if (thread > 0)
        await_sleep(all->threads[0]);
    all->ended++;
}

// A lost wake-up hangs. Each job finds another number of workers certainly asleep.
static void test_sleepers_are_woken(void **state) {
    (void)state;
    pool *workers = open_pool(THREADS);
    for (int job = 0; job < 20; job++) {
        meeting all = {0};
        pool_run(workers, THREADS, meet_task, &all);
        assert_int_equal(all.ended, THREADS);
        for (int thread = 1; thread <= job % THREADS; thread++)
            await_sleep(all.threads[thread]);
    }
    pool_close(workers);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_task_runs_once),
        cmocka_unit_test(test_sleepers_are_woken),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
