// OLMo normalizes its queries and keys over all heads at once. OLMo 2 and 3 also normalize what a
// block gives in place of what it takes, and OLMo 3 has sliding layers.
#include "model/families/family.h"

static void read_olmo2(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    read_attention_bias(self, config);
}

static void read_olmo3(blueprint *self, const fields *config) {
    read_llama_layers(self, config);
    read_activation(self, config, "hidden_act");
    read_attention_bias(self, config);
    read_two_rotaries(self, config, 5e5, NULL, 5e5);
    read_window(self, config, 0);
    make_full_every(self, 4);
    read_layer_types(self, config);
}

static void read_olmoe(blueprint *self, const fields *config) {
    read_olmo2(self, config);
    read_experts(self, config, "intermediate_size");
    self->router.renormalized = fields_flag(config, "norm_topk_prob", false);
    refuse_if_set(config, "clip_qkv", "clipping of queries, keys and values");
}

#define OLMO_DEFAULTS                                                                              \
    .vocabulary = 50304, .norm = {.epsilon = 1e-5f}, .norms_span_heads = true,                     \
    .function = ACTIVATION_SILU, .padded = true, .padding_id = 1

static const blueprint olmo = {
    .names = {LLAMA_STACK, .around_attention = {.branch_norm = "post_attention_layernorm"},
              .attention = {LLAMA_ATTENTION, LLAMA_HEAD_NORMS},
              .around_mlp = {.branch_norm = "post_feedforward_layernorm"}, .mlp = {LLAMA_MLP}},
    OLMO_DEFAULTS,
    .width = 4096,
    .inner_width = 11008,
    .layers = 32,
    .heads = 32,
    .context = 2048,
    .window = 4096,
};

static const blueprint olmoe = {
    .names = MIXTURE_NAMES(USUAL_MIXTURE, LLAMA_ATTENTION, LLAMA_HEAD_NORMS),
    OLMO_DEFAULTS,
    .width = 2048,
    .inner_width = 2048,
    .layers = 16,
    .heads = 16,
    .context = 4096,
    .router = {.experts = 64, .per_token = 8},
    .expert_width = 2048,
    .balance_coefficient = 0.01f,
};

const family olmo2_family = {"olmo2", &olmo, read_olmo2, add_usual_layer};
const family olmo3_family = {"olmo3", &olmo, read_olmo3, add_usual_layer};
const family olmoe_family = {"olmoe", &olmoe, read_olmoe, add_usual_layer};
