// Qwen3.5 has three gated delta nets to each layer of attention, whose output has a gate.
#include "model/families/family.h"

static void read_delta_net(blueprint *self, const fields *config) {
    delta_form *rule = &self->delta_rule;
    rule->key_heads = fields_integer(config, "linear_num_key_heads", 16, 1, HEAD_LIMIT);
    rule->value_heads = fields_integer(config, "linear_num_value_heads", 32, 1, HEAD_LIMIT);
    rule->key_size = fields_integer(config, "linear_key_head_dim", 128, 1, DELTA_SIZE_LIMIT);
    rule->value_size = fields_integer(config, "linear_value_head_dim", 128, 1, DELTA_SIZE_LIMIT);
    self->taps = fields_integer(config, "linear_conv_kernel_dim", 4, 1, DELTA_TAP_LIMIT);
    if (rule->value_heads % rule->key_heads)
        fields_reject(config, "linear_num_key_heads", OSP_ERROR_INPUT,
                      "%d key heads do not divide %d value heads", rule->key_heads,
                      rule->value_heads);
}

void read_hybrid_stack(blueprint *self, const fields *config, layer_list types) {
    read_llama_stack(self, config);
    read_attention_bias(self, config);
    read_delta_net(self, config);
    const int period = fields_integer(config, "full_attention_interval", 4, 1, LAYER_LIMIT);
    for (int layer = 0; layer < self->layers; layer++)
        self->linear[layer] = (layer + 1) % period;
    read_layer_list(self->linear, self->layers, config, types);
}

void read_hybrid_experts(blueprint *self, const fields *config) {
    read_experts(self, config, "moe_intermediate_size");
    self->shared_width =
        fields_integer(config, "shared_expert_intermediate_size", 512, 1, INNER_WIDTH_LIMIT);
}

static void read_qwen3_5(blueprint *self, const fields *config) {
    read_hybrid_stack(self, config,
                      (layer_list){"layer_types", "linear_attention", {"full_attention"}});
}

static void read_qwen3_5_moe(blueprint *self, const fields *config) {
    read_qwen3_5(self, config);
    read_hybrid_experts(self, config);
}

void add_hybrid_attention(builder *parts, const blueprint *design, int layer) {
    const delta_net_design linear = {
        .names = {.inputs = {"linear_attn.in_proj_z", "linear_attn.in_proj_qkv",
                             "linear_attn.in_proj_b", "linear_attn.in_proj_a"},
                  .convolution = "linear_attn.conv1d.weight",
                  .log_rates = "linear_attn.A_log",
                  .biases = "linear_attn.dt_bias",
                  .norm = "linear_attn.norm",
                  .output = "linear_attn.out_proj"},
        .rule = design->delta_rule,
        .taps = design->taps,
        .function = design->function,
        .gate = design->delta_gate};
    attention_design full = usual_attention(design, layer);
    full.gated = true;
    full.selection = design->selection;
    if (design->linear[layer])
        add_block(parts, &delta_net_kind, &linear, design->names.around_attention, 0);
    else
        add_block(parts, &attention_kind, &full, design->names.around_attention, 0);
}

static void add_qwen3_5_layer(builder *parts, const blueprint *design, int layer) {
    add_hybrid_attention(parts, design, layer);
    add_feed_forward(parts, design, layer);
}

static const blueprint qwen3_5 = {
    .names = LLAMA_NAMES(LLAMA_ATTENTION, LLAMA_HEAD_NORMS),
    HYBRID_DEFAULTS,
    .rotaries = {{.turned_share = 0.25}},
    .width = 4096,
    .inner_width = 12288,
    .layers = 32,
    .key_heads = 4,
};

static const blueprint qwen3_5_moe = {
    .names = {LLAMA_STACK, LLAMA_NORMS, .attention = {LLAMA_ATTENTION, LLAMA_HEAD_NORMS},
              .mixture = {HYBRID_MIXTURE}},
    HYBRID_DEFAULTS,
    .rotaries = {{.turned_share = 0.25}},
    .width = 2048,
    .inner_width = 512,
    .layers = 40,
    .key_heads = 2,
    .router = {.experts = 256, .per_token = 8, .renormalized = true},
    .expert_width = 512,
    .balance_coefficient = 0.001f,
};

const family qwen3_5_family = {"qwen3_5_text", &qwen3_5, read_qwen3_5, add_qwen3_5_layer};
const family qwen3_5_moe_family = {"qwen3_5_moe_text", &qwen3_5_moe, read_qwen3_5_moe,
                                   add_qwen3_5_layer};
