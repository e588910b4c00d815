#include "unit.h"

#include "base/pool.h"

#include <sched.h>
#include <stdatomic.h>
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

// No task ends until every thread holds one. The workers then outlast the caller's spinning.
static void meet_task(void *context, int64_t task, int thread) {
    (void)task;
    atomic_uint *arrived = context;
    *arrived |= 1u << thread;
    while ((*arrived & ((1u << THREADS) - 1)) != (1u << THREADS) - 1)
        sched_yield();
    if (thread > 0)
        usleep(2000);
    *arrived += 1u << THREADS;
}

static void test_sleepers_are_woken(void **state) {
    (void)state;
    alarm(60); // a lost wake-up hangs
    pool *workers = open_pool(THREADS);
    for (int job = 0; job < 20; job++) {
        atomic_uint arrived = 0;
        usleep(job * 100);
        pool_run(workers, THREADS, meet_task, &arrived);
        assert_int_equal(arrived >> THREADS, THREADS);
    }
    pool_close(workers);
    alarm(0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_task_runs_once),
        cmocka_unit_test(test_sleepers_are_woken),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
