// DeepSeek-V3 and GLM-4.7-Flash: latent attention, and a mixture with groups of experts.
#include "model/families/family.h"

#include <math.h>

// Keys of DeepSeek's own code, which transformers drops.
static void require_text(const fields *config, const char *key, const char *value) {
    if (strcmp(fields_text(config, key, value), value) != 0)
        fields_reject(config, key, OSP_ERROR_UNSUPPORTED, "in this family it can only be %s",
                      value);
}

// Python takes null for false.
static bool read_switch(const fields *config, const char *key) {
    return fields_flag(config, key, !fields_is_null(config, key));
}

static void read_latent_sizes(latent_design *latent, const fields *config) {
    latent->query_rank = read_optional_size(config, "q_lora_rank", latent->query_rank, WIDTH_LIMIT);
    latent->turned_size = fields_integer(config, "qk_rope_head_dim|head_dim", latent->turned_size,
                                         2, HEAD_SIZE_LIMIT - 2);
    latent->plain_size = fields_integer(config, "qk_nope_head_dim", latent->plain_size, 1,
                                        HEAD_SIZE_LIMIT - latent->turned_size);
    latent->value_size =
        fields_integer(config, "v_head_dim", latent->value_size, 1, HEAD_SIZE_LIMIT);
    latent->latent_rank = fields_integer(config, "kv_lora_rank", latent->latent_rank, 1,
                                         LATENT_PAGE_LIMIT - latent->turned_size);
    if (latent->turned_size % 2)
        fields_reject(config, "qk_rope_head_dim|head_dim", OSP_ERROR_INPUT,
                      "an odd number of columns cannot turn in pairs");
    if (latent->plain_size + latent->turned_size > HEAD_SIZE_LIMIT)
        fields_reject(config, "qk_rope_head_dim|head_dim", OSP_ERROR_UNSUPPORTED,
                      "Overspill takes heads of at most %d columns", HEAD_SIZE_LIMIT);
    if (fields_integer(config, "head_dim", latent->turned_size, 1, INT32_MAX) !=
        latent->turned_size)
        fields_reject(config, "head_dim", OSP_ERROR_INPUT,
                      "in this family it means qk_rope_head_dim, which is %d", latent->turned_size);
}

static void read_latent_stack(blueprint *self, const fields *config, int dense_layers) {
    latent_design *latent = &self->latent;
    read_llama_stack(self, config);
    read_latent_sizes(latent, config);
    if (self->key_heads && self->key_heads != self->heads)
        fields_reject(config, "num_key_value_heads", OSP_ERROR_INPUT,
                      "latent attention expands a key for each of the %d heads", self->heads);
    self->head_size = latent->turned_size; // to the rotary embedding
    self->attention_scale = (float)(rotary_score_factor(&self->rotaries[0]) /
                                    sqrt(latent->plain_size + latent->turned_size));
    latent->interleaved = read_switch(config, "rope_interleave");
    latent->biased = fields_flag(config, "attention_bias", false);

    read_grouped_experts(self, config, dense_layers);
    self->router.renormalized = read_switch(config, "norm_topk_prob");
    require_text(config, "scoring_func", "sigmoid");
    require_text(config, "topk_method", "noaux_tc");
    fields_integer(config, "moe_layer_freq", 1, 1, 1);
}

static void read_deepseek_v3(blueprint *self, const fields *config) {
    read_latent_stack(self, config, 3);
}

// To transformers, first_k_dense_replace means nothing here.
static void read_glm4_moe_lite(blueprint *self, const fields *config) {
    read_latent_stack(self, config, 1);
    for (int layer = 0; layer < self->layers; layer++)
        self->dense[layer] = !layer;
    read_layer_list(self->dense, self->layers, config,
                    (layer_list){"mlp_layer_types", "dense", {"sparse"}});
}

static void add_latent_layer(builder *parts, const blueprint *design, int layer) {
    latent_design first = design->latent;
    const bool compressed = first.query_rank;
    first.names = (latent_names){.query_down = compressed ? "self_attn.q_a_proj" : NULL,
                                 .query_norm = compressed ? "self_attn.q_a_layernorm" : NULL,
                                 .queries = compressed ? "self_attn.q_b_proj" : "self_attn.q_proj",
                                 .compress = "self_attn.kv_a_proj_with_mqa",
                                 .latent_norm = "self_attn.kv_a_layernorm",
                                 .expand = "self_attn.kv_b_proj",
                                 .output = "self_attn.o_proj"};
    first.heads = design->heads;
    first.scale = design->attention_scale;
    first.dropout = design->attention_dropout;
    first.rotary = design->turns[0];
    add_block(parts, &latent_attention_kind, &first, design->names.around_attention, 0);
    add_feed_forward(parts, design, layer);
}

#define LATENT_DEFAULTS                                                                            \
    .names = {LLAMA_STACK, LLAMA_NORMS, .mlp = {LLAMA_MLP}, .mixture = {GROUPED_MIXTURE}},         \
    .function = ACTIVATION_SILU

static const blueprint deepseek_v3 = {
    LATENT_DEFAULTS,
    .vocabulary = 129280,
    .width = 7168,
    .inner_width = 18432,
    .layers = 61,
    .heads = 128,
    .context = 4096,
    .norm = {.epsilon = 1e-6f},
    .latent = {.query_rank = 1536,
               .latent_rank = 512,
               .plain_size = 128,
               .turned_size = 64,
               .value_size = 128},
    .router = {.experts = 256, .per_token = 8, .groups = 8, .groups_per_token = 4, .scale = 2.5f},
    .expert_width = 2048,
};

static const blueprint glm4_moe_lite = {
    LATENT_DEFAULTS,
    .vocabulary = 154880,
    .width = 2048,
    .inner_width = 10240,
    .layers = 47,
    .heads = 20,
    .context = 202752,
    .norm = {.epsilon = 1e-5f},
    .latent = {.query_rank = 768,
               .latent_rank = 512,
               .plain_size = 192,
               .turned_size = 64,
               .value_size = 256},
    .router = {.experts = 64, .per_token = 4, .groups = 1, .groups_per_token = 1, .scale = 1.8f},
    .expert_width = 1536,
};

const family deepseek_v3_family = {"deepseek_v3", &deepseek_v3, read_deepseek_v3, add_latent_layer};
const family glm4_moe_lite_family = {"glm4_moe_lite", &glm4_moe_lite, read_glm4_moe_lite,
                                     add_latent_layer};
