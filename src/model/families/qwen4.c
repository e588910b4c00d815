// Qwen4 is Qwen3.5 with several residual streams, and an indexer that chooses what attention sees.
#include "model/blocks/gated_residual.h"
#include "model/blocks/indexer.h"
#include "model/families/family.h"

#include <string.h>

static void read_indexer(blueprint *self, const fields *config) {
    const int budget = fields_integer(config, "indexer_budget", 2048, 1, WIDTH_LIMIT);
    const int size = fields_integer(config, "indexer_compress_ratio", 4, 1, WIDTH_LIMIT);
    self->index_heads = fields_integer(config, "indexer_n_heads", self->index_heads, 1, HEAD_LIMIT);
    self->index_head_size = fields_integer(config, "indexer_head_dim", 256, 1, HEAD_SIZE_LIMIT);
    self->selection = (key_selection){.groups = budget / size, .group_size = size};
    fields_integer(config, "indexer_kv_heads", 1, 1, 1);
    if (budget % size)
        fields_reject(config, "indexer_budget", OSP_ERROR_INPUT,
                      "it must be a multiple of indexer_compress_ratio, which is %d", size);
    if (PAGE_TOKENS % size)
        fields_reject(config, "indexer_compress_ratio", OSP_ERROR_UNSUPPORTED,
                      "Overspill takes the powers of two up to %d", PAGE_TOKENS);
}

static void read_output_gate(blueprint *self, const fields *config) {
    const char *key = fields_is_set(config, "output_gate_type") ? "output_gate_type" : "hidden_act";
    const char *name = fields_text(config, key, "silu");
    self->delta_gate = strcmp(name, "sigmoid") ? ACTIVATION_SILU : ACTIVATION_SIGMOID;
    if (self->delta_gate == ACTIVATION_SILU && strcmp(name, "silu") != 0)
        fields_reject(config, key, OSP_ERROR_INPUT, "the output gate must be silu or sigmoid");
}

static void read_qwen4(blueprint *self, const fields *config) {
    read_hybrid_stack(self, config, "indexed_attention");
    self->streams = fields_integer(config, "hc_count", 4, 2, STREAM_LIMIT);
    self->stream_rank = fields_integer(config, "hc_lowrank", 320, 1, WIDTH_LIMIT);
    read_indexer(self, config);
    read_output_gate(self, config);
    self->selection.column = stream_set_columns(self->streams, self->width);
}

static void check_qwen4(const blueprint *self, const fields *config) {
    if (2 * self->turns[0].pairs > self->index_head_size)
        fields_reject(config, "indexer_head_dim", OSP_ERROR_INPUT,
                      "it must have room for the %d columns that the rotary embedding turns",
                      2 * self->turns[0].pairs);
}

// ---- Layers

#define GATED_RESIDUAL(module)                                                                     \
    .norm = module ".hc_norm", .down = module ".input_mix_weight_down",                            \
    .up = module ".input_mix_weight_up"
#define INJECTING(module) GATED_RESIDUAL(module), .inject = module ".block_inject_weight"

static stream_set streams_now(const builder *parts, const blueprint *design) {
    return (stream_set){design->streams, .begins = !parts->blocks.size};
}

static void add_gated_residual(builder *parts, const blueprint *design,
                               gated_residual_names names) {
    const gated_residual_design between = {names, streams_now(parts, design), design->stream_rank};
    add_block(parts, &gated_residual_kind, &between, (residual_names){.skipless = true}, 0);
}

static void add_qwen4_layer(builder *parts, const blueprint *design, int layer) {
    const indexer_design chooser = {.names = {"self_attn.indexer.index_qk_proj",
                                              "self_attn.indexer.q_layernorm",
                                              "self_attn.indexer.k_layernorm"},
                                    .heads = design->index_heads,
                                    .head_size = design->index_head_size,
                                    .rotary = design->turns[0],
                                    .selection = design->selection};
    add_gated_residual(parts, design, (gated_residual_names){INJECTING("attn_hyper_connection")});
    if (!design->linear[layer])
        add_block(parts, &indexer_kind, &chooser, (residual_names){0}, 0);
    add_hybrid_attention(parts, design, layer);
    add_gated_residual(parts, design, (gated_residual_names){INJECTING("mlp_hyper_connection")});
    add_feed_forward(parts, design, layer);
    if (layer + 1 < design->layers)
        return;
    strcpy(parts->prefix, "model.");
    add_gated_residual(parts, design,
                       (gated_residual_names){GATED_RESIDUAL("hyper_connection_mixer")});
}

#define QWEN4_NAMES                                                                                \
    .tokens = "model.embed_tokens", .layers = "model.layers",                                      \
    .around_attention = {.skipless = true}, .around_mlp = {.skipless = true},                      \
    .attention = {LLAMA_ATTENTION, LLAMA_HEAD_NORMS}
#define QWEN4_DEFAULTS                                                                             \
    HYBRID_DEFAULTS, .rotaries = {{.turned_share = 1}}, .width = 2048, .layers = 40,               \
                     .key_heads = 2, .check = check_qwen4

static const blueprint qwen4 = {
    .names = {QWEN4_NAMES, .mlp = {LLAMA_MLP}},
    QWEN4_DEFAULTS,
    .inner_width = 12288,
    .index_heads = 16,
};

const family qwen4_family = {"qwen4_text", &qwen4, read_qwen4, add_qwen4_layer};
