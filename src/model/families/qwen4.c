// Qwen4 is Qwen3.5 with several residual streams, and an indexer that chooses what attention sees.
// Its mixtures also look up hashed n-grams.
#include "model/blocks/gated_residual.h"
#include "model/blocks/indexer.h"
#include "model/blocks/ngram_layer.h"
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
    const layer_list types = {"layer_types",
                              "linear_attention",
                              {"indexed_attention", "full_attention", "qwen_sparse_attention"}};
    read_hybrid_stack(self, config, types);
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

// ---- N-grams

// Marks the layers of ple_layer_ids, which count from 1, and may come in any order or twice.
static void read_ngram_layers(blueprint *self, const fields *config) {
    json_object *ids = fields_value(config, "ple_layer_ids");
    bool marked[LAYER_LIMIT] = {0}, valid = !ids || json_object_is_type(ids, json_type_array);
    for (size_t i = 0; ids && valid && i < json_object_array_length(ids); i++) {
        json_object *item = json_object_array_get_idx(ids, i);
        const int id = json_object_is_type(item, json_type_int) ? json_object_get_int(item) : 0;
        valid = id >= 1 && id <= self->layers && self->linear[id - 1];
        marked[valid ? id - 1 : 0] = valid;
    }
    if (!valid)
        fields_reject(config, "ple_layer_ids", OSP_ERROR_INPUT,
                      "it must list layers of linear_attention, counted from 1");
    for (int layer = 0; layer < self->layers; layer++) {
        if (marked[layer] && self->ngram_tables == NGRAM_TABLE_LIMIT)
            fields_reject(config, "ple_layer_ids", OSP_ERROR_UNSUPPORTED,
                          "Overspill takes at most %d such layers", NGRAM_TABLE_LIMIT);
        else if (marked[layer])
            self->ngram_layers[self->ngram_tables++] = layer;
    }
}

static int32_t read_end_id(const fields *config) {
    json_object *id = fields_value(config, "eos_token_id");
    if (json_object_is_type(id, json_type_array))
        id = json_object_array_get_idx(id, 0);
    if (!json_object_is_type(id, json_type_int))
        fields_reject(config, "eos_token_id", OSP_ERROR_INPUT, "ple_layer_ids needs such a token");
    return json_object_get_int(id);
}

static void read_ngrams(blueprint *self, const fields *config) {
    const int longest = fields_integer(config, "ngram_size", 3, 2, NGRAM_LIMIT);
    const int heads = (longest - 1) * fields_integer(config, "heads_per_ngram", 8, 1,
                                                     NGRAM_HEAD_LIMIT / (longest - 1));
    const int unit =
        fields_integer(config, "make_ngram_vocab_size_divisible_by", 128, 1, INT32_MAX);
    int64_t least = fields_integer(config, "ngram_vocab_size_base", 20000000, 1, INT32_MAX);
    self->ngram_columns = fields_integer(config, "ple_embed_dim", self->width, 1, WIDTH_LIMIT);
    self->ngram_taps = fields_integer(config, "ple_conv_kernel_size", 4, 1, DELTA_TAP_LIMIT);
    if (self->ngram_columns % heads)
        fields_reject(config, "ple_embed_dim", OSP_ERROR_INPUT,
                      "the %d heads of n-grams do not divide %d columns", heads,
                      self->ngram_columns);
    int64_t column = self->selection.column + self->selection.groups;
    for (int i = 0; i < self->ngram_tables; i++, column += self->ngram_columns) {
        self->ngrams[i] = (ngram_hash){heads, longest, read_end_id(config), .column = column};
        self->ngram_rows[i] = round_up(ngram_lay_out(&self->ngrams[i], &least), unit);
        if (self->ngram_rows[i] > NGRAM_ROW_LIMIT)
            fields_reject(config, "ngram_vocab_size_base", OSP_ERROR_UNSUPPORTED,
                          "that makes a table of %lld rows, and Overspill takes %d",
                          (long long)self->ngram_rows[i], NGRAM_ROW_LIMIT);
    }
}

static void read_qwen4_moe(blueprint *self, const fields *config) {
    read_qwen4(self, config);
    read_hybrid_experts(self, config);
    self->router.renormalized = fields_flag(config, "norm_topk_prob", true);
    read_ngram_layers(self, config);
    if (self->ngram_tables)
        read_ngrams(self, config);
}

// Tables are looked up before the first block, so they belong to none.
static void add_ngram_tables(builder *parts, const blueprint *design) {
    for (int i = 0; i < design->ngram_tables; i++) {
        ngram_hash *hash = &parts->shape->embedding.ngrams[i];
        *hash = design->ngrams[i];
        snprintf(parts->prefix, sizeof parts->prefix, "%s.%d.", design->names.layers,
                 design->ngram_layers[i]);
        hash->table =
            add_parameter(parts, "ple.ple_embedding.ngram_embedding.weight",
                          (parameter_shape){.rows = design->ngram_rows[i],
                                            .columns = design->ngram_columns / hash->heads,
                                            .decayed = true,
                                            .bare = true});
    }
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

static void add_ngram_layer(builder *parts, const blueprint *design, const ngram_hash *hash) {
    const ngram_layer_design added = {.names = {.inputs = {"ple.key_proj", "ple.value_proj"},
                                                .key_norm = "ple.norm_key.weight",
                                                .query_norm = "ple.norm_query.weight",
                                                .norm = "ple.norm_conv.weight",
                                                .convolution = "ple.conv1d.weight"},
                                      .streams = streams_now(parts, design),
                                      .column = hash->column,
                                      .columns = design->ngram_columns,
                                      .taps = design->ngram_taps,
                                      .dilation = hash->longest};
    add_block(parts, &ngram_layer_kind, &added, (residual_names){.skipless = true}, 0);
}

static void add_qwen4_layer(builder *parts, const blueprint *design, int layer) {
    const indexer_design chooser = {.names = {"self_attn.indexer.index_qk_proj",
                                              "self_attn.indexer.q_layernorm",
                                              "self_attn.indexer.k_layernorm"},
                                    .heads = design->index_heads,
                                    .head_size = design->index_head_size,
                                    .rotary = design->turns[0],
                                    .selection = design->selection,
                                    .split = design->layout.ggml};
    for (int i = 0; i < design->ngram_tables; i++)
        if (design->ngram_layers[i] == layer)
            add_ngram_layer(parts, design, &design->ngrams[i]);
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

static const blueprint qwen4_moe = {
    .names = {QWEN4_NAMES, .mixture = {HYBRID_MIXTURE}},
    QWEN4_DEFAULTS,
    .inner_width = 512,
    .index_heads = 4,
    .router = {.experts = 512, .per_token = 10},
    .expert_width = 512,
    .balance_coefficient = 0.001f,
    .add_before_layers = add_ngram_tables,
};

const family qwen4_family = {"qwen4_text", &qwen4, read_qwen4, add_qwen4_layer};
const family qwen4_moe_family = {"qwen4_moe_text", &qwen4_moe, read_qwen4_moe, add_qwen4_layer};
const family qwen4_exp_family = {"qwen4_exp_text", &qwen4_moe, read_qwen4_moe, add_qwen4_layer};
