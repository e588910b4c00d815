// Gemma 3 normalizes each branch on its way in and out. Its sliding layers and its full ones have
// a rotary embedding each.
#include "model/families/family.h"

#include <math.h>

static void read_gemma3(blueprint *self, const fields *config) {
    read_llama_layers(self, config);
    read_activation(self, config, "hidden_activation");
    read_attention_bias(self, config);
    read_two_rotaries(self, config, 1e6, "rope_local_base_freq", 1e4);
    self->embedding_scale = (float)sqrt(self->width);
    self->attention_scale =
        (float)(1 / sqrt(fields_number(config, "query_pre_attn_scalar", 256, 1e-6, 1e6)));

    read_window(self, config, 0);
    const int period =
        fields_integer(config, "sliding_window_pattern|_sliding_window_pattern", 6, 1, LAYER_LIMIT);
    for (int layer = period - 1; layer < self->layers; layer += period)
        self->sliding[layer] = false;
    read_layer_types(self, config);

    refuse_if_set(config, "attn_logit_softcapping", "soft-capping");
    refuse_if_set(config, "final_logit_softcapping", "soft-capping");
    refuse_if_set(config, "use_bidirectional_attention", "bidirectional attention");
}

static const blueprint gemma3 = {
    .names = {LLAMA_STACK,
              .around_attention = {.input_norm = "input_layernorm",
                                   .branch_norm = "post_attention_layernorm"},
              .attention = {LLAMA_ATTENTION, LLAMA_HEAD_NORMS},
              .around_mlp = {.input_norm = "pre_feedforward_layernorm",
                             .branch_norm = "post_feedforward_layernorm"},
              .mlp = {LLAMA_MLP}},
    .vocabulary = 262208,
    .width = 2304,
    .inner_width = 9216,
    .layers = 26,
    .heads = 8,
    .key_heads = 4,
    .head_size = 256,
    .context = 131072,
    .window = 4096,
    .rotaries = {{.context_is_scaled = true}, {.context_is_scaled = true}},
    .norm = {.epsilon = 1e-6f, .weight_offset = 1},
    .function = ACTIVATION_GELU_TANH,
    .tied = true,
    .padded = true,
};

const family gemma3_family = {"gemma3_text", &gemma3, read_gemma3, add_usual_layer};
