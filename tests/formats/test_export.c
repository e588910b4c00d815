#include "unit.h"

#include "base/sizes.h"
#include "faults.h"
#include "formats/export.h"
#include "formats/safetensors_writer.h"
#include "formats/weights.h"
#include "io/files.h"

#include <stdio.h>
#include <xxhash.h>

enum { DATA_BYTES = 20000 + 14 + 30000 };
static const tensor_form tensors[] = {
    {"first", DTYPE_F32, 2, 50, .columns = 100},
    {"a \"quoted\" name", DTYPE_I16, 1, 1, .columns = 7},
    {"last", DTYPE_BF16, 2, 150, .columns = 100},
};
static char data[DATA_BYTES];

static void assert_holds(const char *folder, const char *expected) {
    buffer names = {0}, joined = {0};
    assert_true(folder_list(folder, &names, &(osp_error){0}));
    FOR_EACH_NAME(name, &names) {
        buffer_format(&joined, "%s ", name);
    }
    assert_string_equal(buffer_text(&joined), expected);
    buffer_free(&names);
    buffer_free(&joined);
}

// Exports SCRATCH/source to SCRATCH/out.
static bool run_export(const char *scratch, faults *plan, int64_t shard_bytes, osp_error *error) {
    path_text source = path_join(scratch, "source"), out = path_join(scratch, "out");
    put_under(source.text, "vocab.json", "{}");
    io_calls calls = faulty_calls(plan);
    io_queue *queue = io_open(&calls, NULL, error);
    json_object *config = json_object_new_object();
    export_sources *sources =
        export_sources_open(source.text, source.text, source.text, config, error);
    export_request request = {out.text, sources, tensors, COUNT_OF(tensors),
                              .shard_bytes = shard_bytes};
    exporter *output = export_begin(queue, &request, error);
    bool ok =
        output && export_append(output, data, DATA_BYTES, error) && export_commit(output, error);
    export_close(output);
    export_sources_close(sources);
    json_object_put(config);
    io_close(queue);
    return ok;
}

#define SINGLE "config.json log.jsonl model.safetensors vocab.json "
#define SHARDED                                                                                    \
    "config.json log.jsonl model-00001-of-00002.safetensors model-00002-of-00002.safetensors "     \
    "model.safetensors.index.json vocab.json "

static void a_failure_leaves_no_folder(void **state) {
    osp_error error;
    int64_t call = 1;
    for (; !run_export(*state, &(faults){.failing_call = call}, 0, &error); call++) {
        assert_contains(error.message, "No space left");
        assert_holds(*state, "source ");
    }
    assert_true(call > 20);
}

static void a_failure_spares_the_earlier_export(void **state) {
    path_text out = path_join(*state, "out");
    osp_error error;
    put_under(out.text, "log.jsonl", "{}");
    assert_true(run_export(*state, &(faults){0}, 25000, &error));
    for (int64_t call = 1; !run_export(*state, &(faults){.failing_call = call}, 0, &error); call++)
        assert_holds(out.text, SHARDED);
    assert_holds(out.text, SINGLE);
}

static void a_crash_leaves_no_config_without_its_weights(void **state) {
    path_text out = path_join(*state, "out");
    osp_error error;
    put_under(out.text, "log.jsonl", "{}");
    for (int64_t call = 1;; call++) {
        assert_true(run_export(*state, &(faults){0}, 0, &error));
        assert_holds(out.text, SINGLE);
        if (run_export(*state, &(faults){.failing_call = call, .keep_failing = true}, 25000,
                       &error))
            break;
        if (!path_exists(path_join(out.text, "config.json").text))
            continue;
        weights *index = weights_open_folder(out.text, &error);
        assert_non_null(index);
        assert_int_equal(weights_count(index), COUNT_OF(tensors));
        weights_close(index);
    }
    assert_holds(out.text, SHARDED);
}

static checksum write_file(io_queue *queue, const char *path) {
    osp_error error;
    checksum sum;
    safetensors_writer *writer =
        safetensors_writer_open(queue, path, tensors, COUNT_OF(tensors), 0, &error);
    assert_true(safetensors_writer_append(writer, data, 3, &error));
    assert_true(safetensors_writer_append(writer, data, DATA_BYTES - 3, &error));
    assert_true(safetensors_writer_finish(writer, &sum, &error));
    safetensors_writer_close(writer);
    return sum;
}

static void reads_back_any_type_past_the_metadata(void **state) {
    path_text path = path_join(*state, "state.safetensors");
    osp_error error;
    io_queue *queue = io_open(&io_system_calls, NULL, &error);
    write_file(queue, path.text);
    io_close(queue);
    weights *index = weights_open_file(path.text, &error);
    assert_int_equal(weights_count(index), COUNT_OF(tensors));
    assert_int_equal(weights_find_form(index, &tensors[1], &error)->offset, IO_ALIGNMENT + 20000);
    assert_null(weights_find_form(
        index, &(tensor_form){tensors[1].name, DTYPE_UNKNOWN, 1, 1, .columns = 7}, &error));
    assert_true(weights_has(index, "model.last") && !weights_has(index, "las"));
    assert_in_range(weights_memory_bytes(index), 3 * sizeof(stored_tensor), 8 * KIB);
    weights_close(index);
}

static void a_checksum_finds_a_flipped_bit(void **state) {
    path_text path = path_join(*state, "state.safetensors");
    osp_error error;
    io_queue *queue = io_open(&io_system_calls, NULL, &error);
    checksum sum = write_file(queue, path.text), expected;
    assert_true(checksum_verify(queue, path.text, sum.text, 0, &error));

    buffer whole = contents_of(path.text);
    assert_int_equal(whole.size, IO_ALIGNMENT + DATA_BYTES);
    XXH128_canonical_t digest;
    XXH128_canonicalFromHash(&digest, XXH3_128bits(whole.data, whole.size));
    for (size_t i = 0; i < sizeof digest; i++)
        snprintf(expected.text + 2 * i, 3, "%02x", digest.digest[i]);
    assert_string_equal(sum.text, expected.text);

    whole.data[whole.size - 1] ^= 1;
    put_file(path.text, whole.data, whole.size);
    buffer_free(&whole);
    assert_false(checksum_verify(queue, path.text, sum.text, 0, &error));
    assert_contains(error.message, "state.safetensors is damaged");
    io_close(queue);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_failure_leaves_no_folder),
        scratch_test(a_failure_spares_the_earlier_export),
        scratch_test(a_crash_leaves_no_config_without_its_weights),
        scratch_test(reads_back_any_type_past_the_metadata),
        scratch_test(a_checksum_finds_a_flipped_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
