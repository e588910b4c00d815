// Qwen2 is Llama with biased queries, keys and values. Qwen3 normalizes each head instead.
#include "model/families/family.h"

static void read_qwen2(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    if (fields_flag(config, "use_sliding_window", false)) {
        self->window = 4096;
        read_window(self, config, fields_integer(config, "max_window_layers", 28, 0, LAYER_LIMIT));
    }
    read_layer_types(self, config);
}

static void read_qwen3(blueprint *self, const fields *config) {
    read_qwen2(self, config);
    read_attention_bias(self, config);
}

#define QWEN_DEFAULTS                                                                              \
    .vocabulary = 151936, .width = 4096, .inner_width = 22016, .layers = 32, .heads = 32,          \
    .key_heads = 32, .context = 32768, .norm = {.epsilon = 1e-6f}, .function = ACTIVATION_SILU

static const blueprint qwen2 = {
    .names = LLAMA_NAMES(LLAMA_ATTENTION),
    QWEN_DEFAULTS,
    .query_key_value_bias = true,
};

static const blueprint qwen3 = {
    .names = LLAMA_NAMES(LLAMA_ATTENTION, LLAMA_HEAD_NORMS),
    QWEN_DEFAULTS,
    .head_size = 128,
};

const family qwen2_family = {"qwen2", &qwen2, read_qwen2, add_usual_layer};
const family qwen3_family = {"qwen3", &qwen3, read_qwen3, add_usual_layer};
