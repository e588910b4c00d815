#include "unit.h"

#include "base/buffer.h"
#include "base/path.h"
#include "train/log.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

static const char first_row[] = "{\"step\": 1, \"loss\": 2.5, \"grad_norm\": null, "
                                "\"learning_rate\": 5e-05, \"tokens\": 7, \"seconds\": 0.25}\n";

static void expect_file(const char *folder, const char *name, const char *wanted) {
    buffer text = contents_of(path_join(folder, name).text);
    assert_string_equal(text.data, wanted);
    buffer_free(&text);
}

static osp_step step_numbered(int64_t step) {
    double loss = step == 9 ? NAN : step == 777 ? 9 : 2.5 / sqrt((double)step);
    return (osp_step){step, loss, INFINITY, 5e-5 / (double)step, 0.25, 7, false};
}

static void run(const char *folder, int64_t resumed_step, int64_t last_step) {
    osp_error error;
    train_log *log = train_log_open(folder, resumed_step, NULL, &error);
    assert_non_null(log);
    for (int64_t number = resumed_step + 1; number <= last_step; number++) {
        osp_step step = step_numbered(number);
        assert_true(train_log_step(log, &step, &error));
        if (number % 500 == 1)
            assert_true(train_log_eval(log, number, &(osp_score){step.loss, 20, 3}, &error));
    }
    assert_true(train_log_sync(log, &error));
    train_log_close(log);
}

static void resuming_drops_later_and_torn_rows(void **state) {
    run(*state, 0, 600);
    run(*state, 1, 1);
    expect_file(*state, "log.jsonl", first_row);
    expect_file(*state, "eval.jsonl",
                "{\"step\": 1, \"loss\": 2.5, \"perplexity\": 20, \"tokens\": 3}\n");
    FILE *file = fopen(path_join(*state, "log.jsonl").text, "a");
    fputs("{\"step\": 2, \"loss\": 1.0}", file);
    fclose(file);
    run(*state, 2, 2);
    expect_file(*state, "log.jsonl", first_row);
}

static void a_resumed_run_leaves_the_same_files(void **state) {
    const char *const names[] = {"log.jsonl", "eval.jsonl", "loss.svg"};
    buffer unbroken[3];
    run(*state, 0, 20000);
    for (int i = 0; i < 3; i++)
        unbroken[i] = contents_of(path_join(*state, names[i]).text);
    assert_true(unbroken[2].size < 64 << 10);
    assert_null(strstr(unbroken[2].data, "nan"));
    assert_contains(unbroken[2].data, ">8</text>"); // the axis reaches the one spike
    run(*state, 12345, 20000);
    for (int i = 0; i < 3; i++) {
        expect_file(*state, names[i], unbroken[i].data);
        buffer_free(&unbroken[i]);
    }
}

static void half_a_row_is_taken_back(void **state) {
    osp_error error;
    run(*state, 0, 1);
    train_log *log = train_log_open(*state, 1, NULL, &error);
    osp_step step = step_numbered(2);
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){sizeof first_row + 20, before.rlim_max});
    bool written = train_log_step(log, &step, &error);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_false(written);
    assert_contains(error.message, "log.jsonl: File too large");
    train_log_close(log);
    expect_file(*state, "log.jsonl", first_row);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(resuming_drops_later_and_torn_rows),
        scratch_test(a_resumed_run_leaves_the_same_files),
        scratch_test(half_a_row_is_taken_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
