// One engine between training and inference, through the public API.
#include "base/sizes.h"
#include "faults.h"
#include "toy.h"

#include <glob.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <xxhash.h>

#define RECIPE "lr-scheduler-type=cosine max-steps=30 weight-decay=0.1 max-new-tokens=4 threads=2 "
#define HEAD "lm_head.weight"
#define TABLE "model.embed_tokens.weight"
#define UP "model.layers.0.mlp.up_proj.weight"

enum { WIDTH = 24 };

static const char *const variants[] = {
    RECIPE "memory=1GiB",
    RECIPE "dtype=f32 memory=1GiB",
    RECIPE "deepspeed=offload.json optim=adamw_8bit",
    RECIPE "deepspeed=offload.json lora-rank=3 lora-dropout=0.1",
};

#define FOR_EACH_VARIANT(options)                                                                  \
    for (const char *const *(options) = variants; (options) < variants + COUNT_OF(variants);       \
         (options)++)

static double train(osp_engine *engine, int seed) {
    osp_step step;
    OK(osp_train_batch(engine, TOY_ROWS(seed, 3), &step, &error));
    return step.loss;
}

static double score(osp_engine *engine) {
    osp_score result;
    OK(osp_evaluate(engine, TOY_ROWS(100, 2), &result, &error));
    return result.loss;
}

static bool hash_row(void *context, const char *json) {
    *(uint64_t *)context = XXH3_64bits_withSeed(json, strlen(json), *(uint64_t *)context);
    return true;
}

// The rows hold their log-probabilities.
static uint64_t generate(osp_engine *engine) {
    uint64_t hash = 0;
    OK(osp_generate(engine, TOY_ROWS(101, 2), &(osp_sink){&hash, .row = hash_row}, &error));
    return hash;
}

static void save(osp_engine *engine) {
    OK(osp_save_checkpoint(engine, "saved", &error));
    OK(path_remove("out", &error) && osp_save_pretrained(engine, "out", &error));
}

static uint64_t hash_of_parameters(osp_engine *engine) {
    uint64_t hash = 0;
    osp_parameter each;
    for (size_t i = 0; osp_parameter_at(engine, i, &each); i++) {
        size_t bytes = (size_t)(each.rows * each.columns) * sizeof(float);
        float *values = malloc(bytes);
        OK(osp_get_parameter(engine, each.name, 0, each.rows, values, &error));
        hash = XXH3_64bits_withSeed(values, bytes, hash);
        free(values);
    }
    return hash;
}

static int64_t status_bytes(const char *key) {
    FILE *file = fopen("/proc/self/status", "re");
    char line[256];
    while (fgets(line, sizeof line, file) && strncmp(line, key, strlen(key)) != 0)
        continue;
    assert_int_equal(fclose(file), 0);
    return strtoll(line + strlen(key), NULL, 10) * KIB;
}

// Of the open files that have no name.
static int64_t spilled_bytes(void) {
    int64_t bytes = 0;
    struct stat file;
    for (int descriptor = 3; descriptor < 256; descriptor++)
        if (!fstat(descriptor, &file) && S_ISREG(file.st_mode) && !file.st_nlink)
            bytes += file.st_blocks * 512;
    return bytes;
}

static void skip_if_sanitized(void) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    skip(); // a sanitizer's own memory would be measured
#endif
}

typedef struct {
    int64_t threads, descriptors, disk_bytes;
} holdings;

// One that has been joined is listed a while longer, but its flags say that it is exiting.
static int64_t live_threads(void) {
    enum { FLAGS_FIELD = 9, EXITING = 4 };
    glob_t found;
    int64_t count = 0;
    assert_int_equal(glob("/proc/self/task/*/stat", 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        FILE *file = fopen(found.gl_pathv[i], "re");
        char line[512], *field = file && fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
        for (int at = 2; field && at < FLAGS_FIELD; at++)
            field = strchr(field + 1, ' ');
        count += field && !(strtoll(field, NULL, 10) & EXITING);
        assert_true(!file || !fclose(file));
    }
    globfree(&found);
    return count;
}

static holdings holdings_now(void) {
    return (holdings){live_threads(), entries_in("/proc/self/fd"), spilled_bytes()};
}

static void rounds_equal_uninterrupted_training(void **state) {
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    int descriptors = entries_in("/proc/self/fd");
    FOR_EACH_VARIANT(options) {
        osp_engine *plain = toy_open(*options), *switching = toy_open(*options);
        holdings early = {0};
        double last_score = 0;
        for (int round = 0; round < 20; round++) {
            assert_true(train(switching, round) == train(plain, round));
            if (round % 2)
                OK(osp_leave_training(switching, &error));
            double now = score(switching);
            assert_true(now != last_score);
            last_score = now;
            generate(switching);
            if (round % 3 == 0)
                save(switching);
            early = round == 3 ? holdings_now() : early;
        }
        holdings late = holdings_now();
        assert_true(early.threads > 1);
        assert_int_equal(late.threads, early.threads);
        assert_int_equal(late.descriptors, early.descriptors);
        assert_true(late.disk_bytes <= early.disk_bytes + early.disk_bytes / 10);
        assert_int_equal(hash_of_parameters(switching), hash_of_parameters(plain));
        assert_int_equal(generate(switching), generate(plain));
        osp_close(plain);
        osp_close(switching);
    }
    assert_int_equal(entries_in("/proc/self/fd"), descriptors);
}

static void rounds_keep_memory_flat(void **state) {
    skip_if_sanitized();
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    osp_engine *engine = toy_open(RECIPE);
    int64_t resident = 0, heap = 0;
    for (int round = 0; round < 20; round++) {
        train(engine, round);
        score(engine);
        generate(engine);
        save(engine);
        if (round == 3) {
            resident = status_bytes("RssAnon:");
            heap = (int64_t)mallinfo2().uordblks;
        }
    }
    assert_in_range(status_bytes("RssAnon:"), 0, resident + 256 * KIB);
    assert_in_range(mallinfo2().uordblks, 0, heap + 16 * KIB);
    osp_close(engine);
}

static void the_switch_gives_memory_and_disk_back(void **state) {
    skip_if_sanitized();
    toy_make(*state, 512, 12000, DTYPE_BF16);
    int64_t parameters = 2 * 512 * 12000 + 4 * 512 * 512 + 3 * 512 * 1027;
    osp_engine *engine = toy_open(RECIPE "memory=1GiB");
    generate(engine);
    int64_t inference = status_bytes("VmRSS:");
    osp_close(engine);

    engine = toy_open(RECIPE "memory=1GiB");
    train(engine, 0);
    train(engine, 1);
    assert_true(status_bytes("VmRSS:") > 14 * parameters);
    uint64_t text = generate(engine);
    assert_in_range(status_bytes("VmRSS:"), 0, inference + inference / 20);
    assert_true(spilled_bytes() >= 12 * parameters);

    OK(osp_free_optimizer(engine, &error));
    assert_in_range(spilled_bytes(), 4 * parameters, 4 * parameters + MIB);
    assert_int_equal(generate(engine), text);
    osp_error error;
    assert_false(osp_train_batch(engine, TOY_ROWS(0, 1), &(osp_step){0}, &error));
    assert_contains(error.message, "optimizer has been freed");
    osp_close(engine);
    assert_int_equal(spilled_bytes(), 0);
}

static void freeing_the_optimizer_keeps_the_pending_update(void **state) {
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    FOR_EACH_VARIANT(options) {
        osp_engine *plain = toy_open(*options), *freed = toy_open(*options);
        train(plain, 0);
        train(freed, 0);
        OK(osp_free_optimizer(freed, &error));
        assert_int_equal(generate(freed), generate(plain));
        assert_int_equal(hash_of_parameters(freed), hash_of_parameters(plain));
        osp_close(plain);
        osp_close(freed);
    }
}

// Scales rows 1 and 2, or a vector, and checks that no other row changes.
static void scale_rows(osp_engine *engine, const char *name, float factor) {
    osp_parameter found;
    for (size_t i = 0; osp_parameter_at(engine, i, &found) && strcmp(found.name, name) != 0; i++)
        continue;
    int64_t first = found.rows > 2, rows = first + 1, count = found.rows * found.columns;
    float *wanted = calloc(2 * (size_t)count, sizeof *wanted), *got = wanted + count;
    OK(osp_get_parameter(engine, name, 0, found.rows, wanted, &error));
    for (int64_t i = first * found.columns; i < (first + rows) * found.columns; i++)
        wanted[i] = wanted[i] * factor + 1e-3f;
    OK(osp_set_parameter(engine, name, first, rows, wanted + first * found.columns, &error));
    OK(osp_get_parameter(engine, name, 0, found.rows, got, &error));
    assert_memory_equal(got, wanted, (size_t)count * sizeof *got);
    free(wanted);
}

static void any_parameter_can_be_set_in_either_mode(void **state) {
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    FOR_EACH_VARIANT(options) {
        osp_engine *training = toy_open(*options), *inferring = toy_open(*options);
        osp_parameter each;
        for (size_t i = 0; osp_parameter_at(training, i, &each); i++) {
            assert_true(train(training, (int)i) == train(inferring, (int)i));
            uint64_t before = generate(inferring);
            scale_rows(training, each.name, -2);
            scale_rows(inferring, each.name, -2);
            assert_int_not_equal(generate(inferring), before);
        }
        assert_int_equal(generate(training), generate(inferring));
        osp_close(training);
        osp_close(inferring);
    }
}

static void an_export_holds_what_was_set(void **state) {
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    osp_engine *engine = toy_open(RECIPE);
    for (int trained = 0; trained < 2; trained++) {
        if (trained)
            train(engine, 0);
        scale_rows(engine, UP, 3);
        OK(osp_save_pretrained(engine, "out", &error));
        osp_engine *exported;
        OK(exported = osp_open("out", NULL, NULL, &error));
        assert_int_equal(hash_of_parameters(exported), hash_of_parameters(engine));
        osp_close(exported);
    }
    osp_close(engine);
}

static bool always(void *context) {
    (void)context;
    return true;
}

static void an_untrained_export_stops_on_request(void **state) {
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    osp_engine *engine;
    OK(engine = osp_open("model", NULL, &(osp_observer){.should_stop = always}, &error));
    osp_error stop;
    assert_false(osp_save_pretrained(engine, "out", &stop));
    assert_int_equal(stop.status, OSP_ERROR_STOPPED);
    assert_false(path_exists("out"));
    osp_close(engine);
}

// Writing 5 starts the peak afresh.
static void reset_peak(void) {
    FILE *file = fopen("/proc/self/clear_refs", "we");
    assert_non_null(file);
    assert_true(fputs("5", file) >= 0 && !fclose(file));
}

static void a_parameter_larger_than_the_budget_is_replaced(void **state) {
    enum { COLUMNS = 256, ROWS = 40000, PIECE = 1000 };
    skip_if_sanitized();
    toy_make(*state, COLUMNS, ROWS, DTYPE_BF16);
    float *values = calloc((size_t)PIECE * COLUMNS, sizeof *values);
    reset_peak();
    osp_engine *engine = toy_open(RECIPE "memory=36MiB");
    for (int trained = 0; trained < 2; trained++) {
        if (trained)
            train(engine, 0);
        for (int row = 0; row < ROWS; row += PIECE) {
            values[COLUMNS] = (float)(row + trained) * 1e-5f;
            OK(osp_set_parameter(engine, HEAD, row, PIECE, values, &error));
        }
        float got[COLUMNS];
        for (int row = 0; row < ROWS; row += 3 * PIECE) {
            OK(osp_get_parameter(engine, HEAD, row + 1, 1, got, &error));
            assert_true(got[0] == (float)(row + trained) * 1e-5f && got[1] == 0);
        }
    }
    assert_in_range(status_bytes("VmHWM:"), 0, 36 * MIB);
    osp_close(engine);
    free(values);
}

// What follows a checkpoint.
static uint64_t future_of(osp_engine *engine) {
    double losses[] = {score(engine), train(engine, 7), train(engine, 8)};
    return XXH3_64bits_withSeed(losses, sizeof losses, hash_of_parameters(engine));
}

static void checkpoints_work_in_either_mode(void **state) {
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    FOR_EACH_VARIANT(options) {
        for (int steps = 0; steps <= 2; steps++) {
            osp_engine *engine = toy_open(*options), *fresh = toy_open(*options);
            scale_rows(engine, TABLE, 2);
            for (int i = 0; i < steps; i++)
                train(engine, i);
            if (steps == 2)
                generate(engine);
            OK(osp_save_checkpoint(engine, "saved", &error));
            uint64_t expected = future_of(engine);

            OK(osp_load_checkpoint(fresh, "saved/", &error));
            assert_int_equal(future_of(fresh), expected);
            OK(osp_load_checkpoint(fresh, "saved", &error));
            assert_int_equal(future_of(fresh), expected);

            scale_rows(engine, UP, 2);
            generate(engine);
            OK(osp_load_checkpoint(engine, "saved", &error));
            assert_int_equal(future_of(engine), expected);
            osp_close(engine);
            osp_close(fresh);
        }
    }
}

static void a_refused_checkpoint_changes_nothing(void **state) {
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    osp_engine *other = toy_open(RECIPE "adam-beta1=0.5");
    osp_engine *engine = toy_open(RECIPE), *plain = toy_open(RECIPE);
    train(other, 1);
    OK(osp_save_checkpoint(other, "saved", &error));
    assert_true(train(engine, 0) == train(plain, 0));
    osp_error refusal;
    assert_false(osp_load_checkpoint(engine, "saved", &refusal));
    assert_contains(refusal.message, "adam_beta1 was 0.5 and is now 0.9");
    assert_false(osp_load_checkpoint(engine, "absent", &refusal));
    assert_false(osp_save_checkpoint(engine, "model", &refusal));
    assert_contains(refusal.message, "config.json");
    assert_int_equal(future_of(engine), future_of(plain));
    osp_close(other);
    osp_close(engine);
    osp_close(plain);
}

static void a_failed_load_leaves_no_mixture(void **state) {
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    osp_engine *engine = toy_open(RECIPE);
    uint64_t before = hash_of_parameters(engine);
    train(engine, 0);
    OK(osp_save_checkpoint(engine, "saved", &error));
    osp_close(engine);
    for (int64_t call = 1;; call += 3) {
        faults plan = {.failing_call = call};
        io_calls calls = faulty_calls(&plan);
        OK(engine = toy_try_open(RECIPE, NULL, &calls, &error));
        osp_error failure;
        bool loaded = osp_load_checkpoint(engine, "saved", &failure);
        if (!loaded && osp_get_parameter(engine, UP, 0, 1, (float[WIDTH]){0}, &failure))
            assert_int_equal(hash_of_parameters(engine), before);
        osp_close(engine);
        if (loaded && plan.count < call)
            return;
        assert_in_range(call, 0, 1000);
    }
}

static void a_switch_without_disk_space_can_be_tried_again(void **state) {
    toy_make(*state, WIDTH, 50, DTYPE_F32);
    faults plan = {.keep_failing = true, .failing_call = INT64_MAX};
    io_calls calls = faulty_calls(&plan);
    osp_engine *engine, *plain = toy_open(RECIPE "memory=1GiB");
    OK(engine = toy_try_open(RECIPE "memory=1GiB", NULL, &calls, &error));
    for (int step = 0; step < 2; step++) // the second leaves nothing to read from the model's file
        assert_true(train(engine, step) == train(plain, step));
    plan.failing_call = plan.count + 1;
    osp_error failure;
    assert_false(osp_generate(engine, TOY_ROWS(101, 2), &(osp_sink){0}, &failure));
    assert_contains(failure.message, "No space left");
    plan.failing_call = INT64_MAX;
    assert_int_equal(generate(engine), generate(plain));
    assert_int_equal(future_of(engine), future_of(plain));
    osp_close(engine);
    osp_close(plain);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        toy_test(rounds_equal_uninterrupted_training),
        toy_test(rounds_keep_memory_flat),
        toy_test(the_switch_gives_memory_and_disk_back),
        toy_test(freeing_the_optimizer_keeps_the_pending_update),
        toy_test(any_parameter_can_be_set_in_either_mode),
        toy_test(an_export_holds_what_was_set),
        toy_test(an_untrained_export_stops_on_request),
        toy_test(a_parameter_larger_than_the_budget_is_replaced),
        toy_test(checkpoints_work_in_either_mode),
        toy_test(a_refused_checkpoint_changes_nothing),
        toy_test(a_failed_load_leaves_no_mixture),
        toy_test(a_switch_without_disk_space_can_be_tried_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
