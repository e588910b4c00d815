// BLOOM knows positions through ALiBi alone, and normalizes its embeddings.
#include "model/families/family.h"

static void read_bloom(blueprint *self, const fields *config) {
    read_sizes(self, config);
    require_whole_heads(self, config);
    read_epsilon(self, config, "layer_norm_epsilon");
    self->attention_dropout = read_dropout(config, "attention_dropout", 0);
    self->branch_dropout = read_dropout(config, "hidden_dropout", 0);
    refuse_if_set(config, "apply_residual_connection_post_layernorm", "normalized residuals");
    if (fields_flag(config, "slow_but_exact", false) &&
        fields_integer(config, "pretraining_tp", 1, 1, HEAD_LIMIT) > 1)
        fields_reject(config, "slow_but_exact", OSP_ERROR_UNSUPPORTED,
                      "transformers then leaves out two biases in each layer; set it to false");
}

static const blueprint bloom = {
    .names = {.tokens = "transformer.word_embeddings",
              .embedding_norm = "transformer.word_embeddings_layernorm",
              .layers = "transformer.h",
              .around_attention = {.input_norm = "input_layernorm"},
              .attention = {.inputs = {"self_attention.query_key_value"},
                            .output = "self_attention.dense"},
              .around_mlp = {.input_norm = "post_attention_layernorm"},
              .mlp = {.inputs = {"mlp.dense_h_to_4h"}, .down = "mlp.dense_4h_to_h"},
              .head_norm = "transformer.ln_f"},
    .vocabulary = 250880,
    .width = 64,
    .layers = 2,
    .heads = 8,
    .context = 131072, // its config names none, and ALiBi needs none
    .norm = {.centered = true, .epsilon = 1e-5f},
    .function = ACTIVATION_GELU_TANH,
    .tied = true,
    .interleaved = true,
    .alibi = true,
    .query_key_value_bias = true,
    .attention_output_bias = true,
    .mlp_bias = true,
};

const family bloom_family = {"bloom", &bloom, read_bloom, add_usual_layer};
