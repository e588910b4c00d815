// A whole run, with each of its I/O calls in turn failing or ending the process, and then resumed.
#include "faults.h"
#include "toy.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#define RECIPE "max-steps=4 per-device-train-batch-size=2 save-steps=1 save-total-limit=1 "
#define RESIDENT RECIPE "resume=true deepspeed=resident.json memory=1GiB threads=2"
#define OFFLOADED RECIPE "resume=true deepspeed=offload.json memory=64MiB threads=1"

static bool fit(const char *options, faults *plan, const osp_observer *observer, osp_error *error) {
    io_calls calls = faulty_calls(plan);
    osp_engine *engine = toy_try_open(options, observer, &calls, error);
    bool done = engine && osp_fit(engine, TOY_ROWS(1, 5), NULL, "out", error);
    osp_close(engine);
    return done;
}

static uint64_t hash_of_export(void) {
    buffer weights = contents_of("out/model.safetensors");
    uint64_t hash = XXH3_64bits(weights.data, weights.size);
    buffer_free(&weights);
    return hash;
}

static uint64_t take_result(void) {
    uint64_t hash = hash_of_export();
    OK(path_remove("out", &error));
    return hash;
}

static void fail_in_child(const char *options, faults *plan) {
    pid_t child = fork();
    if (!child)
        _exit(fit(options, plan, NULL, &(osp_error){0}));
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

static void fail_here(const char *options, faults *plan) {
    int descriptors = entries_in("/proc/self/fd");
    osp_error error;
    if (!fit(options, plan, NULL, &error) && !strstr(error.message, "No space left"))
        fail_msg("call %d: %s", (int)plan->failing_call, error.message);
    assert_int_equal(entries_in("/proc/self/fd"), descriptors);
}

static void check_calls(const char *first, const char *second, bool kills, int stride) {
    faults whole = {0};
    OK(fit(first, &whole, NULL, &error));
    uint64_t expected = take_result();
    int resumed = 0;
    for (int64_t call = 1; call <= whole.count; call += stride) {
        faults plan = {.failing_call = call, .kills = kills};
        (kills ? fail_in_child : fail_here)(first, &plan);
        assert_int_equal(path_exists("spill") ? entries_in("spill") : 0, 0);
        if (path_exists("out/config.json"))
            assert_int_equal(hash_of_export(), expected);
        bool saved = path_exists("out/checkpoint-1") || path_exists("out/checkpoint-2") ||
                     path_exists("out/checkpoint-3") || path_exists("out/checkpoint-4");
        assert_true(saved || !resumed); // once there has been a checkpoint, there always is one
        resumed += saved;
        OK(fit(second, &(faults){0}, NULL, &error));
        assert_int_equal(take_result(), expected);
    }
    assert_true(resumed > whole.count / stride / 3);
}

static void killed_at_any_call(void **state) {
    toy_make(*state, 20, 50, DTYPE_F32);
    check_calls(RESIDENT, OFFLOADED, true, 1);
}

static void any_call_fails(void **state) {
    toy_make(*state, 20, 50, DTYPE_F32);
    check_calls(RESIDENT " optim=adamw_8bit", RESIDENT " optim=adamw_8bit", false, 1);
}

static void a_spill_fails(void **state) {
    toy_make(*state, 20, 50, DTYPE_F32);
    check_calls(OFFLOADED, RESIDENT, false, 13);
}

static void count_direct_notices(void *context, const char *text) {
    *(int *)context += strstr(text, "direct I/O") != NULL;
}

static void awkward_file_systems_change_nothing(void **state) {
    toy_make(*state, 20, 50, DTYPE_F32);
    OK(fit(RESIDENT, &(faults){0}, NULL, &error));
    uint64_t expected = take_result();
    faults plans[] = {{.refuse_direct_open = true, .refuse_tmpfile = true},
                      {.refuse_direct_transfer = true, .refuse_fallocate = true, .stutter = true}};
    for (int i = 0; i < 2; i++) {
        int notices = 0;
        osp_observer observer = {&notices, .notice = count_direct_notices};
        OK(fit(OFFLOADED, &plans[i], &observer, &error));
        assert_int_equal(take_result(), expected);
        assert_int_equal(notices, 1);
        assert_int_equal(entries_in("spill"), 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        toy_test(killed_at_any_call),
        toy_test(any_call_fails),
        toy_test(a_spill_fails),
        toy_test(awkward_file_systems_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
