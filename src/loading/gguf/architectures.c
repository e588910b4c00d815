// llama.cpp's architectures that are families of ours: their keys, and what llama.cpp takes for
// granted in each.
#include "loading/gguf/translation.h"

#include <math.h>

// ---- What several share

#define CONTEXT                                                                                    \
    { "context_length", "max_position_embeddings", NULL }
#define RMS_EPSILON                                                                                \
    { "attention.layer_norm_rms_epsilon", "rms_norm_eps", NULL }
#define KEY_HEADS                                                                                  \
    { "attention.head_count_kv", "num_key_value_heads", "null" }
#define EXPERTS                                                                                    \
    {"expert_count", "num_local_experts", NULL}, {                                                 \
        "expert_used_count", "num_experts_per_tok", NULL                                           \
    }
#define EXPERT_WIDTH                                                                               \
    { "expert_feed_forward_length", "moe_intermediate_size", NULL }

// A mixture without dense layers may have no feed_forward_length.
static const renamed_key usual_keys[] = {
    CONTEXT, RMS_EPSILON, KEY_HEADS, {"feed_forward_length", "intermediate_size", "1"}, {0}};
static const renamed_key expert_keys[] = {EXPERTS, {0}};
static const renamed_key window_keys[] = {{"attention.sliding_window", "sliding_window", "null"},
                                          {0}};

static bool has_bias(const translation *self, const char *tensor) {
    return find_tensor(self, "blk.0.%s.bias", tensor);
}

static bool has_experts(translation *self) {
    return take_integer(self, "expert_count", ALL_LAYERS, 0);
}

static int64_t config_integer(const translation *self, const char *key) {
    return json_object_get_int64(json_object_object_get(self->config, key));
}

static void translate_heads(translation *self) {
    put_integer(self, "head_dim", self->head_size);
    put_flag(self, "attention_bias", has_bias(self, "attn_q") || has_bias(self, "attn_qkv"));
}

static json_object *translate_one_rotary(translation *self, int head_size) {
    json_object *values = translate_rotary(self, head_size);
    expect_value(self, "rope.freq_base_swa",
                 json_object_get_double(json_object_object_get(values, "rope_theta")));
    put_value(self, "rope_parameters", values);
    return json_object_object_get(self->config, "rope_parameters");
}

static void translate_stack(translation *self) {
    translate_heads(self);
    put_flag(self, "mlp_bias", has_bias(self, "ffn_down"));
    translate_one_rotary(self, self->head_size);
}

// The pattern is a flag for each layer, or a period of which the last layer is a full one.
static bool slides(translation *self, int layer, int period) {
    const char *key = "attention.sliding_window_pattern";
    const int value = take_integer(self, key, layer, period);
    if (json_object_is_type(fields_value(&self->keys, key), json_type_array))
        return value;
    return !value || (layer + 1) % value;
}

// Returns whether there is a window.
static bool translate_windows(translation *self, int period, int fallback) {
    const int window = take_integer(self, "attention.sliding_window", ALL_LAYERS, fallback);
    json_object *types = json_object_new_array();
    for (int layer = 0; layer < self->layers; layer++)
        push_item(self, types,
                  json_object_new_string(slides(self, layer, period) && window ? "sliding_attention"
                                                                               : "full_attention"));
    put_value(self, "layer_types", types);
    if (window)
        put_integer(self, "sliding_window", window);
    return window;
}

// YaRN's mscale_all_dim, in llama.cpp's units.
static void translate_magnitude(translation *self, json_object *rotary, double unit, bool is_kept) {
    const double weight =
        fields_number(&self->keys, take_key(self, "rope.scaling.yarn_log_multiplier"), 0, 0, 1e6) /
        unit;
    if (weight == 0 || !json_object_object_get(rotary, "factor"))
        return;
    put_in(self, rotary, "mscale_all_dim", json_object_new_double(weight));
    put_in(self, rotary, "mscale", json_object_new_double(is_kept ? weight : 1));
}

// ---- Llama and its kin

// Mistral and Mixtral go by this name too.
static void translate_llama(translation *self) {
    translate_stack(self);
    rename_keys(self, window_keys);
    if (has_experts(self)) {
        put_text(self, "model_type", "mixtral");
        rename_keys(self, expert_keys);
    } else if (config_integer(self, "sliding_window")) {
        put_text(self, "model_type", "mistral");
    }
}

static void translate_mistral3(translation *self) {
    translate_heads(self);
    translate_magnitude(self, translate_one_rotary(self, self->head_size), 1, false);
    self->wrapper = "mistral3";
}

static void translate_smollm3(translation *self) {
    json_object *turned = json_object_new_array();
    translate_stack(self);
    for (int layer = 0; layer < self->layers; layer++)
        push_item(self, turned,
                  json_object_new_int(
                      take_integer(self, "attention.rope_pattern", layer, layer % 4 < 3)));
    put_value(self, "no_rope_layers", turned);
}

static const renamed_key granite_keys[] = {{"logit_scale", "logits_scaling", NULL},
                                           {"embedding_scale", "embedding_multiplier", "1"},
                                           {"residual_scale", "residual_multiplier", "1"},
                                           {"attention.scale", "attention_multiplier", "null"},
                                           {0}};

static void translate_granite(translation *self) {
    translate_stack(self);
    if (!json_object_object_get(self->config, "attention_multiplier"))
        put_value(self, "attention_multiplier", json_object_new_double(1 / sqrt(self->head_size)));
    if (!has_experts(self)) {
        expect_value(self, "rope.scaling.finetuned",
                     true); // here, whether there is a rotary at all
        return;
    }
    put_text(self, "model_type", "granitemoe");
    rename_keys(self, expert_keys);
}

static const renamed_key qwen3_moe_keys[] = {
    EXPERTS, EXPERT_WIDTH, {"expert_weights_norm", "norm_topk_prob", "true"}, {0}};

static const renamed_key olmoe_keys[] = {
    EXPERTS, {"expert_weights_norm", "norm_topk_prob", "false"}, {0}};

static void translate_olmo2(translation *self) {
    translate_heads(self);
    if (!translate_windows(self, 4, 0)) {
        translate_one_rotary(self, self->head_size);
        return;
    }
    put_text(self, "model_type", "olmo3");
    put_two_rotaries(self, self->head_size, 0);
}

static const renamed_key gpt_oss_keys[] = {
    EXPERTS, {"expert_feed_forward_length", "intermediate_size", NULL}, {0}};

// Files from before there was a key for it do not say that gpt-oss leaves YaRN's range unrounded.
static void translate_gpt_oss(translation *self) {
    translate_heads(self);
    translate_windows(self, 2, REQUIRED);
    json_object *rotary = translate_one_rotary(self, self->head_size);
    if (!json_object_object_get(rotary, "truncate"))
        put_in(self, rotary, "truncate", json_object_new_boolean(false));
}

// ---- GPT-2 and BLOOM

static const renamed_key layer_norm_keys[] = {
    {"attention.layer_norm_epsilon", "layer_norm_epsilon", NULL}, {0}};
static const renamed_key gpt2_keys[] = {{"feed_forward_length", "n_inner", "null"}, {0}};

// For BLOOM, which has no limit, the converter makes up a context_length.
static void translate_bloom(translation *self) {
    take_key(self, "context_length");
    expect_value(self, "attention.head_count_kv",
                 (double)config_integer(self, "num_attention_heads"));
}

static void translate_gpt2(translation *self) {
    static const char *const dropouts[] = {"embd_pdrop", "attn_pdrop", "resid_pdrop"};
    translate_bloom(self);
    put_integer(self, "n_positions", rows_of_tensor(self, "position_embd.weight"));
    for (int i = 0; i < COUNT_OF(dropouts); i++)
        put_integer(self, dropouts[i], 0);
}

// ---- Gemma

static const renamed_key gemma2_keys[] = {
    {"attn_logit_softcapping", "attn_logit_softcapping", "50"},
    {"final_logit_softcapping", "final_logit_softcapping", "30"},
    {0}};
static const renamed_key gemma4_keys[] = {
    CONTEXT,
    RMS_EPSILON,
    {"final_logit_softcapping", "final_logit_softcapping", "null"},
    {"attention.shared_kv_layers", "num_kv_shared_layers", "0"},
    {"embedding_length_per_layer_input", "hidden_size_per_layer_input", "0"},
    {0}};
static const renamed_key gemma4_expert_keys[] = {{"expert_count", "num_experts", NULL},
                                                 {"expert_used_count", "top_k_experts", NULL},
                                                 EXPERT_WIDTH,
                                                 {0}};

// No key tells a multimodal original from a text model. Of those that Google published, it is all
// but the two small Gemma 3.
static bool is_published_gemma(const translation *self, int least_width) {
    return config_integer(self, "vocab_size") >= 262144 &&
           config_integer(self, "hidden_size") >= least_width;
}

// The 27B models, which llama.cpp knows by their layers, scale by the width of a head's share.
static void translate_gemma_heads(translation *self, int layers_of_27b) {
    const double scale = fields_number(&self->keys, take_key(self, "attention.scale"), 0, 0, 1e3);
    const int64_t size = self->layers == layers_of_27b
                             ? config_integer(self, "hidden_size") /
                                   max64(config_integer(self, "num_attention_heads"), 1)
                             : self->head_size;
    translate_heads(self);
    put_value(self, "query_pre_attn_scalar",
              json_object_new_double(scale > 0 ? 1 / (scale * scale) : (double)size));
}

static void translate_gemma2(translation *self) {
    translate_gemma_heads(self, 46);
    translate_windows(self, 2, 4096);
    translate_one_rotary(self, self->head_size);
}

static void translate_gemma3(translation *self) {
    translate_gemma_heads(self, 62);
    translate_windows(self, 6, 0);
    put_two_rotaries(self, self->head_size, 1e4);
    self->wrapper = is_published_gemma(self, 2560) ? "gemma3" : NULL;
}

static void translate_gemma4_heads(translation *self) {
    const int size = take_integer(self, "attention.key_length_swa", ALL_LAYERS, REQUIRED);
    const int heads = (int)config_integer(self, "num_attention_heads");
    json_object *layers = json_object_new_object();
    int first_full = self->layers - 1;
    for (int layer = self->layers - 1; layer >= 0; layer--) {
        const bool sliding = slides(self, layer, 6);
        json_object *own = json_object_new_object();
        put_in(self, own, "head_dim", json_object_new_int(sliding ? size : self->head_size));
        put_in(self, own, "num_key_value_heads",
               json_object_new_int(take_integer(self, "attention.head_count_kv", layer, heads)));
        put_in(self, layers, path_format("%d", layer).text, own);
        first_full = sliding ? first_full : layer;
    }
    put_value(self, "per_layer_config", layers);
    put_integer(self, "num_key_value_heads", 1); // which no layer is left to have
    put_flag(self, "attention_k_eq_v",
             find_tensor(self, "blk.%d.attn_k.weight", first_full) &&
                 !find_tensor(self, "blk.%d.attn_v.weight", first_full));
    expect_value(self, "attention.value_length_swa", size);
    expect_value(self, "rope.dimension_count_swa", size);
    expect_value(self, "rope.dimension_count", self->head_size);
}

static void translate_gemma4(translation *self) {
    const int first = take_integer(self, "feed_forward_length", 0, REQUIRED);
    put_integer(self, "intermediate_size", first);
    put_flag(self, "use_double_wide_mlp",
             take_integer(self, "feed_forward_length", self->layers - 1, REQUIRED) != first);
    translate_heads(self);
    translate_gemma4_heads(self);
    translate_windows(self, 6, REQUIRED);
    if (slides(self, self->layers - 1, 6))
        fields_reject(&self->keys, "attention.sliding_window_pattern", OSP_ERROR_UNSUPPORTED,
                      "in Gemma 4 the last layer is a full one");
    put_two_rotaries(self, self->head_size, 1e4);
    if (config_integer(self, "hidden_size_per_layer_input"))
        put_integer(self, "vocab_size_per_layer_input",
                    rows_of_tensor(self, "per_layer_token_embd.weight"));
    put_flag(self, "enable_moe_block", has_experts(self));
    if (has_experts(self))
        rename_keys(self, gemma4_expert_keys);
    self->wrapper = is_published_gemma(self, 0) ? "gemma4" : NULL;
}

// ---- DeepSeek and GLM

static const renamed_key grouped_expert_keys[] = {
    EXPERTS,
    EXPERT_WIDTH,
    {"expert_shared_count", "n_shared_experts", NULL},
    {"expert_group_count", "n_group", "1"},
    {"expert_group_used_count", "topk_group", "1"},
    {"expert_weights_scale", "routed_scaling_factor", "1"},
    {"expert_weights_norm", "norm_topk_prob", "false"},
    {"leading_dense_block_count", "first_k_dense_replace", "0"},
    {0}};
static const renamed_key latent_keys[] = {{"attention.q_lora_rank", "q_lora_rank", "null"},
                                          {"attention.kv_lora_rank", "kv_lora_rank", NULL},
                                          {0}};

// Without the key, the routers' bias tells these from DeepSeek-V2's, which have a softmax.
static void require_sigmoid(translation *self) {
    enum { SOFTMAX = 1, SIGMOID };
    const bool biased = find_tensor(self, "blk.%d.exp_probs_b.bias", self->layers - 1);
    const int given = take_integer(self, "expert_gating_func", ALL_LAYERS, 0);
    if ((given ? given : biased ? SIGMOID : SOFTMAX) != SIGMOID)
        fields_reject(&self->keys, "expert_gating_func", OSP_ERROR_UNSUPPORTED,
                      "here Overspill has only the sigmoid router of DeepSeek-V3, which is 2; run "
                      "the file with llama.cpp");
}

static void translate_glm4_moe(translation *self) {
    translate_stack(self);
    require_sigmoid(self);
    put_flag(self, "use_qk_norm", find_tensor(self, "blk.0.attn_q_norm.weight"));
}

// In a file with keys that end in _mla, the others describe the cache and not the heads.
static void translate_deepseek2(translation *self) {
    const int turned = take_integer(self, "rope.dimension_count", ALL_LAYERS, REQUIRED);
    const int keys = take_integer(self, "attention.key_length_mla", ALL_LAYERS, 0);
    const int values = take_integer(self, "attention.value_length_mla", ALL_LAYERS, 0);
    const int plain_values = take_integer(self, "attention.value_length", ALL_LAYERS, REQUIRED);
    rename_keys(self, latent_keys);
    require_sigmoid(self);
    put_integer(self, "num_key_value_heads", config_integer(self, "num_attention_heads"));
    put_integer(self, "qk_rope_head_dim", turned);
    put_integer(self, "qk_nope_head_dim", (keys ? keys : self->head_size) - turned);
    put_integer(self, "v_head_dim", values ? values : plain_values);
    put_flag(self, "attention_bias", has_bias(self, "attn_kv_a_mqa"));
    translate_magnitude(self, translate_one_rotary(self, turned), 0.1f, true);
    self->layout.split_latents = !find_tensor(self, "blk.0.attn_kv_b.weight");
}

// ---- Qwen3.5 and Qwen4

static const renamed_key delta_net_keys[] = {{"ssm.conv_kernel", "linear_conv_kernel_dim", NULL},
                                             {"ssm.state_size", "linear_key_head_dim", NULL},
                                             {"ssm.group_count", "linear_num_key_heads", NULL},
                                             {0}};
static const renamed_key hybrid_expert_keys[] = {
    EXPERTS,
    EXPERT_WIDTH,
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size", NULL},
    {0}};
static const renamed_key qwen4_keys[] = {{"hyper_connection.count", "hc_count", NULL},
                                         {"hyper_connection.low_rank", "hc_lowrank", NULL},
                                         {"attention.indexer.head_count", "indexer_n_heads", NULL},
                                         {"attention.indexer.key_length", "indexer_head_dim", NULL},
                                         {"attention.indexer.top_k", "indexer_budget", NULL},
                                         {0}};
static const renamed_key ngram_keys[] = {{"ple.ngram_size", "ngram_size", NULL},
                                         {"ple.heads_per_ngram", "heads_per_ngram", NULL},
                                         {"ple.conv_kernel", "ple_conv_kernel_size", NULL},
                                         {0}};

static bool is_recurrent(translation *self, int layer) {
    const int period = take_integer(self, "full_attention_interval", ALL_LAYERS, 4);
    return take_integer(self, "attention.recurrent_layers", layer, period && (layer + 1) % period);
}

// Each is named as its wrapper is, with "_text".
static void translate_hybrid(translation *self, const char *dense, const char *mixed) {
    const int heads = take_integer(self, "ssm.time_step_rank", ALL_LAYERS, REQUIRED);
    json_object *types = json_object_new_array();
    for (int layer = 0; layer < self->layers; layer++)
        push_item(self, types,
                  json_object_new_string(is_recurrent(self, layer) ? "linear_attention"
                                                                   : "full_attention"));
    put_value(self, "layer_types", types);
    translate_stack(self);
    put_integer(self, "linear_num_value_heads", heads);
    put_integer(self, "linear_value_head_dim",
                take_integer(self, "ssm.inner_size", ALL_LAYERS, REQUIRED) / heads);
    if (has_experts(self))
        rename_keys(self, hybrid_expert_keys);
    self->wrapper = has_experts(self) ? mixed : dense;
    put_text(self, "model_type", path_format("%s_text", self->wrapper).text);
}

static void translate_qwen3_5(translation *self) {
    translate_hybrid(self, "qwen3_5", "qwen3_5_moe");
}

// The converter writes only zeros if transformers calls these layers indexed_attention. The ratio
// is then the family's default.
static void translate_indexer(translation *self) {
    const char *key = take_key(self, "attention.compress_ratios");
    int ratio = -1;
    for (int layer = 0; layer < self->layers; layer++) {
        const int own = is_recurrent(self, layer) ? ratio : take_integer(self, key, layer, 0);
        if (ratio >= 0 && own != ratio)
            fields_reject(&self->keys, key, OSP_ERROR_UNSUPPORTED,
                          "Overspill takes one ratio for all layers of attention");
        ratio = own;
    }
    if (ratio > 0)
        put_integer(self, "indexer_compress_ratio", ratio);
}

// The table's own hash replaces the one that these sizes would give, once it is bound.
static void translate_ngrams(translation *self) {
    json_object *layers = json_object_new_array();
    push_item(self, layers,
              json_object_new_int64(take_integer(self, "ple.layers", ALL_LAYERS, 0) + 1LL));
    put_value(self, "ple_layer_ids", layers);
    rename_keys(self, ngram_keys);
    const int longest = take_integer(self, "ple.ngram_size", ALL_LAYERS, REQUIRED);
    const int heads = take_integer(self, "ple.heads_per_ngram", ALL_LAYERS, REQUIRED);
    const int columns =
        take_integer(self, "embedding_length_per_layer_input", ALL_LAYERS, REQUIRED);
    put_value(self, "ple_embed_dim",
              json_object_new_double((double)(longest - 1) * heads * columns));
    put_integer(self, "ngram_vocab_size_base", 1);
    put_integer(self, "make_ngram_vocab_size_divisible_by",
                rows_of_tensor(self, "per_layer_token_embd.weight"));
    if (fields_value(&self->keys, "ple.eos_token_id"))
        put_integer(self, "eos_token_id", take_integer(self, "ple.eos_token_id", ALL_LAYERS, 0));
    take_key(self, "ple.layer_multipliers");
    take_key(self, "ple.head_offsets");
    take_key(self, "ple.head_vocab_sizes");
}

static void translate_qwen4(translation *self) {
    translate_hybrid(self, "qwen4", "qwen4_exp");
    rename_keys(self, qwen4_keys);
    put_text(self, "output_gate_type", "sigmoid");
    translate_indexer(self);
    if (fields_is_set(&self->keys, "ple.layers"))
        translate_ngrams(self);
}

// ---- The list

#define BEFORE_MLP .after_attention = "ffn_norm"
#define AFTER_ATTENTION .after_attention = "post_attention_norm"
#define AS_LLAMA BEFORE_MLP, .adjacent_pairs = true

static const ggml_architecture architectures[] = {
    {"bloom", "bloom", {layer_norm_keys}, translate_bloom, BEFORE_MLP},
    {"deepseek2",
     "deepseek_v3",
     {usual_keys, grouped_expert_keys},
     translate_deepseek2,
     BEFORE_MLP},
    {"gemma2", "gemma2", {usual_keys, gemma2_keys}, translate_gemma2, AFTER_ATTENTION},
    {"gemma3", "gemma3_text", {usual_keys}, translate_gemma3, AFTER_ATTENTION},
    {"gemma4", "gemma4_text", {gemma4_keys}, translate_gemma4, AFTER_ATTENTION},
    {"glm4moe", "glm4_moe", {usual_keys, grouped_expert_keys}, translate_glm4_moe, AFTER_ATTENTION},
    {"gpt-oss", "gpt_oss", {usual_keys, gpt_oss_keys}, translate_gpt_oss, AFTER_ATTENTION},
    {"gpt2", "gpt2", {layer_norm_keys, gpt2_keys}, translate_gpt2, BEFORE_MLP},
    {"granite", "granite", {usual_keys, granite_keys}, translate_granite, AS_LLAMA},
    {"granitemoe", "granite", {usual_keys, granite_keys}, translate_granite, AS_LLAMA},
    {"llama", "llama", {usual_keys}, translate_llama, AS_LLAMA},
    {"mistral3", "mistral", {usual_keys, window_keys}, translate_mistral3, AS_LLAMA},
    {"olmo2", "olmo2", {usual_keys}, translate_olmo2, AFTER_ATTENTION},
    {"olmoe", "olmoe", {usual_keys, olmoe_keys}, translate_stack, BEFORE_MLP},
    {"phi3", "phi3", {usual_keys, window_keys}, translate_stack, BEFORE_MLP},
    {"qwen2", "qwen2", {usual_keys}, translate_stack, BEFORE_MLP},
    {"qwen3", "qwen3", {usual_keys}, translate_stack, BEFORE_MLP},
    {"qwen35", "", {usual_keys, delta_net_keys}, translate_qwen3_5, AFTER_ATTENTION},
    {"qwen35moe", "", {usual_keys, delta_net_keys}, translate_qwen3_5, AFTER_ATTENTION},
    {"qwen3moe", "qwen3_moe", {usual_keys, qwen3_moe_keys}, translate_stack, BEFORE_MLP},
    {"qwen4exp", "", {usual_keys, delta_net_keys}, translate_qwen4, AFTER_ATTENTION},
    {"smollm3", "smollm3", {usual_keys}, translate_smollm3, AS_LLAMA},
};

static void refuse_other_files(const fields *all, const char *name) {
    const char *type = fields_text(all, "general.type", "model");
    if (!strcmp(type, "adapter"))
        fields_reject(all, "general.type", OSP_ERROR_UNSUPPORTED,
                      "this is a LoRA adapter for llama.cpp; name the model's own file, and give "
                      "--adapter the PEFT folder that this one was converted from");
    else if (!strcmp(type, "mmproj") || !strcmp(name, "clip"))
        fields_reject(all, "general.architecture", OSP_ERROR_UNSUPPORTED,
                      "this is an mmproj file, which holds only a tower for images or sound; name "
                      "the model's own file");
    else if (strcmp(type, "model") != 0)
        fields_reject(all, "general.type", OSP_ERROR_UNSUPPORTED, "this is not a model");
}

const ggml_architecture *ggml_architecture_of(const gguf_file *file, osp_error *error) {
    const fields all = fields_begin(gguf_metadata(file), error);
    const char *name = fields_text(&all, "general.architecture", "");
    refuse_other_files(&all, name);
    for (int i = 0; fields_ok(&all) && i < COUNT_OF(architectures); i++)
        if (!strcmp(name, architectures[i].name))
            return &architectures[i];
    buffer known = {0};
    for (int i = 0; i < COUNT_OF(architectures); i++)
        buffer_format(&known, "%s%s", i ? ", " : "", architectures[i].name);
    fields_reject(&all, "general.architecture", *name ? OSP_ERROR_UNSUPPORTED : OSP_ERROR_INPUT,
                  "run this file with llama.cpp, or its original through overspill.torch; the "
                  "engine reads the architectures %s",
                  buffer_text(&known));
    buffer_free(&known);
    error_prefix(error, "%s", gguf_path(file));
    return NULL;
}
