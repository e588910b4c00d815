#include "unit.h"

#include "base/buffer.h"
#include "base/path.h"
#include "train/log.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

static const char first_row[] =
    "{\"step\": 1, \"loss\": 2.5, \"grad_norm\": null, "
    "\"learning_rate\": 5e-05, \"tokens\": 7, "
    "\"mean_token_accuracy\": 0.5, \"epoch\": 0.125, \"seconds\": 0.25, "
    "\"tokens_per_second\": 40}\n";

static void expect_file(const char *folder, const char *name, const char *wanted) {
    buffer text = contents_of(path_join(folder, name).text);
    assert_string_equal(text.data, wanted);
    buffer_free(&text);
}

static osp_logged_step step_numbered(int64_t step) {
    double loss = step == 9 ? NAN : step == 777 ? 9 : 2.5 / sqrt((double)step);
    return (osp_logged_step){
        {step, loss, INFINITY, 5e-5 / (double)step, 0.25, 7, false}, 0.5, (double)step / 8, 40};
}

static void run(const char *folder, int64_t resumed_step, int64_t last_step) {
    osp_error error;
    train_log *log = train_log_open(&(log_setup){folder, .resumed_step = resumed_step}, &error);
    assert_non_null(log);
    for (int64_t number = resumed_step + 1; number <= last_step; number++) {
        osp_logged_step row = step_numbered(number);
        osp_evaluation scored = {number, {row.step.loss, 20, 3}, 0.25, row.epoch, false};
        assert_true(train_log_step(log, &row, &(osp_logged_step){0}, &error));
        if (number % 500 == 1)
            assert_true(train_log_eval(log, &scored, &error));
    }
    assert_true(train_log_sync(log, &error));
    train_log_close(log);
}

static void resuming_drops_later_and_torn_rows(void **state) {
    run(*state, 0, 600);
    run(*state, 1, 1);
    expect_file(*state, "log.jsonl", first_row);
    expect_file(*state, "eval.jsonl",
                "{\"step\": 1, \"loss\": 2.5, \"perplexity\": 20, \"tokens\": 3, "
                "\"mean_token_accuracy\": 0.25, \"epoch\": 0.125}\n");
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

static void a_log_of_an_earlier_version_goes_on(void **state) {
    static const char old[] = "{\"step\": 1, \"loss\": 2.5, \"grad_norm\": 1, "
                              "\"learning_rate\": 5e-05, \"tokens\": 7, \"seconds\": 0.25}\n";
    osp_error error;
    put_file(path_join(*state, "log.jsonl").text, old, strlen(old));
    train_log *log =
        train_log_open(&(log_setup){*state, .resumed_step = 1, .line_steps = 2}, &error);
    osp_logged_step row = step_numbered(2), line;
    assert_true(train_log_step(log, &row, &line, &error));
    train_log_close(log);
    assert_true(line.step.loss == (2.5 + row.step.loss) / 2 && line.mean_token_accuracy == 0.5);
    buffer text = contents_of(path_join(*state, "log.jsonl").text);
    assert_contains(text.data, "0.25}\n{\"step\": 2,");
    buffer_free(&text);
}

static void half_a_row_is_taken_back(void **state) {
    osp_error error;
    run(*state, 0, 1);
    train_log *log = train_log_open(&(log_setup){*state, .resumed_step = 1}, &error);
    osp_logged_step step = step_numbered(2);
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){sizeof first_row + 20, before.rlim_max});
    bool written = train_log_step(log, &step, &(osp_logged_step){0}, &error);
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
        scratch_test(a_log_of_an_earlier_version_goes_on),
        scratch_test(half_a_row_is_taken_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
