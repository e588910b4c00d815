#include "toy.h"

#include "base/random.h"
#include "base/sizes.h"
#include "engine/engine.h"
#include "faults.h"
#include "formats/safetensors_writer.h"

#include <stdlib.h>
#include <unistd.h>

PRINTF_LIKE(2) static void write_text(const char *path, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    put_file(path, text, (size_t)vsnprintf(text, sizeof text, format, arguments));
    va_end(arguments);
}

static void write_weights(osp_engine *engine, dtype type) {
    tensor_form forms[32];
    int count = 0;
    for (osp_parameter each; osp_parameter_at(engine, (size_t)count, &each); count++)
        forms[count] =
            (tensor_form){each.name, type, each.dimensions, each.rows, .columns = each.columns};
    safetensors_writer *writer;
    OK(writer = safetensors_writer_open(engine->runtime.io, "model/model.safetensors", forms, count,
                                        MIB, &error));
    for (int i = 0; i < count; i++)
        for (int64_t j = 0; j < forms[i].rows * forms[i].columns; j++) {
            float value = (float)(0.4 * random_uniform(random_derive((uint64_t)i, (uint64_t)j)) -
                                  0.2 + (forms[i].dimensions == 1));
            uint16_t half = bf16_from_float(value);
            osp_error error;
            assert_true(safetensors_writer_append(
                writer, type == DTYPE_F32 ? (void *)&value : &half, dtype_bytes(type), &error));
        }
    OK(safetensors_writer_finish(writer, NULL, &error));
    safetensors_writer_close(writer);
}

void toy_make(const char *folder, int width, int vocabulary, dtype type) {
    assert_int_equal(chdir(folder), 0);
    OK(folder_make("model", &error));
    write_text("model/config.json",
               "{\"model_type\": \"llama\", \"vocab_size\": %d, \"hidden_size\": %d, "
               "\"intermediate_size\": %d, \"num_hidden_layers\": 1, \"num_attention_heads\": 2, "
               "\"attention_dropout\": 0.1}",
               vocabulary, width, 2 * width + 3);
    write_text("resident.json", "{\"bf16\": {\"enabled\": true}}");
    write_text("offload.json", "{\"bf16\": {\"enabled\": true}, \"zero_optimization\": {\"stage\": "
                               "3, \"offload_param\": {\"device\": \"nvme\"}, "
                               "\"offload_optimizer\": {\"device\": \"nvme\"}}}");
    osp_engine *engine = toy_open("");
    write_weights(engine, type);
    osp_close(engine);
}

int toy_leave(void **state) {
    return chdir(path_parent(*state).text) || remove_scratch_folder(state);
}

osp_engine *toy_try_open(const char *options, const osp_observer *observer, const io_calls *calls,
                         osp_error *error) {
    osp_options *parsed = osp_options_new(error);
    path_text words = path_format("offload-dir=spill learning-rate=0.01 %s", options);
    bool ok = parsed;
    for (char *rest = words.text, *name; ok && (name = strtok_r(rest, "= ", &rest));)
        ok = osp_options_set(parsed, name, strtok_r(rest, " ", &rest), error);
    osp_engine *engine = ok ? engine_open("model", parsed, observer, calls, error) : NULL;
    osp_options_free(parsed);
    return engine;
}

osp_engine *toy_open(const char *options) {
    static faults none;
    static io_calls without_syncs;
    without_syncs = faulty_calls(&none);
    osp_engine *engine;
    OK(engine = toy_try_open(options, NULL, &without_syncs, &error));
    return engine;
}

static bool next_row(void *context, const char **json) {
    toy_rows *self = context;
    uint64_t key = random_derive((uint64_t)self->seed, (uint64_t)self->left);
    int used = snprintf(self->text, sizeof self->text, "{\"input_ids\": [1");
    for (uint64_t i = 0; i < 3 + key % 13; i++)
        used += snprintf(self->text + used, sizeof self->text - (size_t)used, ", %d",
                         (int)(random_derive(key, i) % 50));
    snprintf(self->text + used, sizeof self->text - (size_t)used, "]}");
    *json = self->left-- ? self->text : NULL;
    return true;
}

const osp_rows *toy_rows_begin(toy_rows *self, int seed, int count) {
    *self = (toy_rows){{.next = next_row, .context = self}, seed, count, ""};
    return &self->rows;
}
