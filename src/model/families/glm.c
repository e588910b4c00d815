// GLM-4.5 has DeepSeek's experts, and turns only a part of each head.
#include "model/families/family.h"

static void read_glm4_moe(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    read_grouped_experts(self, config, 1);
    self->query_key_value_bias = fields_flag(config, "attention_bias", false);
    if (!fields_flag(config, "use_qk_norm", false))
        self->names.attention.query_norm = self->names.attention.key_norm = NULL;
}

static const blueprint glm4_moe = {
    .names = MIXTURE_NAMES(GROUPED_MIXTURE, LLAMA_ATTENTION, LLAMA_HEAD_NORMS),
    .vocabulary = 151552,
    .width = 4096,
    .inner_width = 10944,
    .layers = 46,
    .heads = 96,
    .key_heads = 8,
    .context = 131072,
    .norm = {.epsilon = 1e-5f},
    .function = ACTIVATION_SILU,
    .rotaries = {{.turned_share = 0.5}},
    .router = {.experts = 128, .per_token = 8, .groups = 1, .groups_per_token = 1},
    .expert_width = 1408,
};

const family glm4_moe_family = {"glm4_moe", &glm4_moe, read_glm4_moe, add_usual_layer};
