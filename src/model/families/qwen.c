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

static void read_dense_layers(blueprint *self, const fields *config) {
    const int period = fields_integer(config, "decoder_sparse_step", 1, 1, LAYER_LIMIT);
    json_object *listed = fields_value(config, "mlp_only_layers");
    for (int layer = 0; layer < self->layers; layer++)
        self->dense[layer] = (layer + 1) % period;
    if (listed && !json_object_is_type(listed, json_type_array))
        fields_reject(config, "mlp_only_layers", OSP_ERROR_INPUT, "it should be a list of layers");
    for (size_t i = 0; listed && fields_ok(config) && i < json_object_array_length(listed); i++) {
        const double layer = fields_number_of(json_object_array_get_idx(listed, i));
        if (layer >= 0 && layer < self->layers)
            self->dense[(int)layer] = true;
    }
}

static void read_qwen3_moe(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    read_attention_bias(self, config);
    if (fields_flag(config, "use_sliding_window", false)) {
        self->window = 4096;
        read_window(self, config, 0);
    }
    read_experts(self, config, "moe_intermediate_size");
    self->router.renormalized = fields_flag(config, "norm_topk_prob", false);
    read_dense_layers(self, config);
}

static const blueprint qwen3_moe = {
    .names = MIXTURE_NAMES(USUAL_MIXTURE, LLAMA_ATTENTION, LLAMA_HEAD_NORMS),
    .vocabulary = 151936,
    .width = 2048,
    .inner_width = 6144,
    .layers = 24,
    .heads = 32,
    .key_heads = 4,
    .context = 32768,
    .norm = {.epsilon = 1e-6f},
    .function = ACTIVATION_SILU,
    .router = {.experts = 128, .per_token = 8},
    .expert_width = 768,
    .balance_coefficient = 0.001f,
};

const family qwen3_moe_family = {"qwen3_moe", &qwen3_moe, read_qwen3_moe, add_usual_layer};
