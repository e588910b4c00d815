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

enum { EXPERTS = 4, TENSOR_LIMIT = 32 };

// Returns how many there are.
static int list_tensors(osp_engine *engine, dtype type, tensor_form *forms) {
    static char names[TENSOR_LIMIT][96];
    int count = 0;
    osp_parameter each;
    for (size_t i = 0; osp_parameter_at(engine, i, &each); i++) {
        const char *bank = strstr(each.name, ".experts.");
        const int sections = strstr(each.name, "gate_up") ? 2 : 1;
        const int parts = bank ? EXPERTS * sections : 1;
        for (int part = 0; part < parts; part++, count++) {
            assert_true(count < TENSOR_LIMIT);
            if (bank)
                snprintf(names[count], sizeof names[count], "%.*s.experts.%d.%s_proj.weight",
                         (int)(bank - each.name), each.name, part / sections,
                         sections == 1 ? "down"
                         : part % 2    ? "up"
                                       : "gate");
            forms[count] = (tensor_form){bank ? names[count] : each.name, type, each.dimensions,
                                         each.rows / parts, .columns = each.columns};
        }
    }
    return count;
}

static void write_weights(dtype type) {
    OK(path_remove("model/model.safetensors", &error));
    osp_engine *engine = toy_open("");
    tensor_form forms[TENSOR_LIMIT];
    const int count = list_tensors(engine, type, forms);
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
    osp_close(engine);
}

void toy_write_llama(int width, int vocabulary, dtype type) {
    write_text("model/config.json",
               "{\"model_type\": \"llama\", \"vocab_size\": %d, \"hidden_size\": %d, "
               "\"intermediate_size\": %d, \"num_hidden_layers\": 1, \"num_attention_heads\": 2, "
               "\"attention_dropout\": 0.1}",
               vocabulary, width, 2 * width + 3);
    write_weights(type);
}

void toy_write_mixture(int width, int vocabulary, dtype type) {
    write_text("model/config.json",
               "{\"model_type\": \"deepseek_v3\", \"vocab_size\": %d, \"hidden_size\": %d, "
               "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"attention_dropout\": 0.1, "
               "\"q_lora_rank\": 7, \"kv_lora_rank\": 9, \"qk_nope_head_dim\": 16, "
               "\"qk_rope_head_dim\": 4, \"v_head_dim\": 16, \"first_k_dense_replace\": 0, "
               "\"n_routed_experts\": %d, \"num_experts_per_tok\": 2, \"n_group\": 1, "
               "\"topk_group\": 1, \"moe_intermediate_size\": 11}",
               vocabulary, width, EXPERTS);
    write_weights(type);
}

void toy_make(const char *folder, int width, int vocabulary, dtype type) {
    assert_int_equal(chdir(folder), 0);
    OK(folder_make("model", &error));
    write_text("resident.json", "{\"bf16\": {\"enabled\": true}}");
    write_text("offload.json", "{\"bf16\": {\"enabled\": true}, \"zero_optimization\": {\"stage\": "
                               "3, \"offload_param\": {\"device\": \"nvme\"}, "
                               "\"offload_optimizer\": {\"device\": \"nvme\"}}}");
    toy_write_llama(width, vocabulary, type);
}

int toy_leave(void **state) {
    return chdir(path_parent(*state).text) || remove_scratch_folder(state);
}

osp_engine *toy_try_open(const char *options, const osp_observer *observer, const io_calls *calls,
                         osp_error *error) {
    osp_options *parsed = osp_options_new(error);
    path_text words = path_format("offload-dir=spill learning-rate=0.01 %s", options);
    const char *model_name = "model";
    bool ok = parsed;
    for (char *rest = words.text, *name; ok && (name = strtok_r(rest, "= ", &rest));) {
        const char *value = strtok_r(rest, " ", &rest);
        if (!strcmp(name, "model"))
            model_name = value;
        else
            ok = osp_options_set(parsed, name, value, error);
    }
    osp_engine *engine = ok ? engine_open(model_name, parsed, observer, calls, error) : NULL;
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
