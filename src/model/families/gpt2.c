// GPT-2 has learned positions, and stores its projections as [inputs, outputs].
#include "model/families/family.h"

static void read_gpt2(blueprint *self, const fields *config) {
    read_sizes(self, config);
    require_whole_heads(self, config);
    self->inner_width = read_optional_size(config, "n_inner", 0, INNER_WIDTH_LIMIT);
    read_activation(self, config, "activation_function");
    read_epsilon(self, config, "layer_norm_epsilon");
    self->attention_scale = fields_flag(config, "scale_attn_weights", true) ? 0 : 1;
    self->scaled_by_depth = fields_flag(config, "scale_attn_by_inverse_layer_idx", false);
    self->embedding_dropout = read_dropout(config, "embd_pdrop", 0.1f);
    self->attention_dropout = read_dropout(config, "attn_pdrop", 0.1f);
    self->branch_dropout = read_dropout(config, "resid_pdrop", 0.1f);
    refuse_if_set(config, "add_cross_attention", "cross-attention");
}

static void add_gpt2_layer(builder *parts, const blueprint *design, int layer) {
    attention_design first = usual_attention(design, layer);
    if (design->scaled_by_depth)
        first.scale /= (float)(layer + 1);
    add_attention_and_mlp(parts, design, &first, layer);
}

static const blueprint gpt2 = {
    .names = {.tokens = "transformer.wte",
              .positions = "transformer.wpe",
              .layers = "transformer.h",
              .around_attention = {.input_norm = "ln_1"},
              .attention = {.inputs = {"attn.c_attn"}, .output = "attn.c_proj"},
              .around_mlp = {.input_norm = "ln_2"},
              .mlp = {.inputs = {"mlp.c_fc"}, .down = "mlp.c_proj"},
              .head_norm = "transformer.ln_f"},
    .vocabulary = 50257,
    .width = 768,
    .layers = 12,
    .heads = 12,
    .context = 1024,
    .norm = {.centered = true, .epsilon = 1e-5f},
    .function = ACTIVATION_GELU_TANH,
    .tied = true,
    .transposed = true,
    .query_key_value_bias = true,
    .attention_output_bias = true,
    .mlp_bias = true,
};

const family gpt2_family = {"gpt2", &gpt2, read_gpt2, add_gpt2_layer};
