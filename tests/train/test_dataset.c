#include "unit.h"

#include "base/random.h"
#include "base/sizes.h"
#include "train/dataset.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int64_t fill_record(int64_t index, char *data) {
    int64_t bytes =
        index % 1000 == 7 ? 300 * KIB : (int64_t)(random_derive(1, (uint64_t)index) % 200);
    for (int64_t i = 0; i < bytes; i++)
        data[i] = (char)random_derive((uint64_t)index, (uint64_t)i);
    return bytes;
}

static void spool_gives_back_any_record_at_any_time(void **folder) {
    osp_error error;
    io_queue *queue = io_open(&io_system_calls, NULL, &error);
    spool *records = spool_open(queue, *folder, &error);
    char *expected = malloc(300 * KIB);
    buffer record = {0};
    for (int64_t count = 1; count <= 5000; count++) {
        assert_true(spool_append(records, expected, fill_record(count - 1, expected), &error));
        int64_t index =
            count % 5 ? count / 2 : (int64_t)(random_derive(2, (uint64_t)count) % count);
        assert_true(spool_read(records, index, &record, &error));
        assert_int_equal(record.size, fill_record(index, expected));
        assert_memory_equal(record.data, expected, record.size);
    }
    assert_int_equal(spool_count(records), 5000);
    assert_true(io_bytes_read(queue) > 0);
    buffer_free(&record);
    free(expected);
    spool_close(records);
    io_close(queue);
}

static bool next_row(void *context, const char **json) {
    int *left = context;
    *json = (*left)-- > 0 ? "{\"input_ids\": [1, 2, 3]}" : NULL;
    return true;
}

static ssize_t disk_is_full(void *context, int descriptor, const void *data, size_t bytes,
                            off_t offset) {
    (void)context, (void)descriptor, (void)data, (void)bytes, (void)offset;
    errno = ENOSPC;
    return -1;
}

static void only_a_large_dataset_needs_the_disk(void **folder) {
    osp_error error;
    io_calls calls = io_system_calls;
    calls.pwrite = disk_is_full;
    io_queue *queue = io_open(&calls, NULL, &error);
    int left = 10;
    dataset_source source = {.rows = &(osp_rows){.next = next_row, .context = &left},
                             .encoder = encoder_open(*folder, NULL, 10, &error),
                             .max_length = 8,
                             .memory_bytes = 8 * MIB};
    dataset_facts facts;
    dataset *rows = dataset_build(&source, queue, *folder, &facts, &error);
    assert_non_null(rows);
    assert_int_equal(facts.targets, 20);
    dataset_close(rows);
    left = 10000;
    assert_null(dataset_build(&source, queue, *folder, &facts, &error));
    assert_contains(error.message, strerror(ENOSPC));
    encoder_close(source.encoder);
    io_close(queue);
}

static void an_epoch_visits_each_row_once(void **state) {
    (void)state;
    for (int64_t rows = 1; rows < 5000; rows += 1 + rows / 7) {
        bool seen[5000] = {false};
        for (int64_t position = 0; position < rows; position++) {
            int64_t index = dataset_shuffled(rows, 42, 3, position);
            assert_in_range(index, 0, rows - 1);
            assert_false(seen[index]);
            seen[index] = true;
        }
    }
}

static void every_row_is_as_likely_at_every_position(void **state) {
    (void)state;
    enum { ROWS = 5, TRIALS = 5000 };
    for (int64_t position = 0; position < ROWS; position++) {
        int by_epoch[ROWS] = {0}, by_seed[ROWS] = {0};
        for (int trial = 0; trial < TRIALS; trial++) {
            by_epoch[dataset_shuffled(ROWS, 42, trial, position)]++;
            by_seed[dataset_shuffled(ROWS, (uint64_t)trial, 0, position)]++;
        }
        for (int row = 0; row < ROWS; row++) { // four standard deviations around 1000
            assert_in_range(by_epoch[row], 887, 1113);
            assert_in_range(by_seed[row], 887, 1113);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(spool_gives_back_any_record_at_any_time),
        scratch_test(only_a_large_dataset_needs_the_disk),
        cmocka_unit_test(an_epoch_visits_each_row_once),
        cmocka_unit_test(every_row_is_as_likely_at_every_position),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
