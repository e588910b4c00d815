// ggml's names for transformers' parameters.
#include "base/path.h"
#include "loading/gguf/translation.h"

#include <stdlib.h>

// A module's ".weight" or ".bias" follows both, unless the first is a parameter's whole name.
typedef struct {
    const char *ours, *theirs;
} renaming;

static const renaming outside_layers[] = {
    {"model.embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"lm_head", "output"},
    {"transformer.wte", "token_embd"},
    {"transformer.wpe", "position_embd"},
    {"transformer.word_embeddings", "token_embd"},
    {"transformer.word_embeddings_layernorm", "token_embd_norm"},
    {"transformer.ln_f", "output_norm"},
    {"model.embed_tokens_per_layer", "per_layer_token_embd"},
    {"model.per_layer_model_projection", "per_layer_model_proj"},
    {"model.per_layer_projection_norm", "per_layer_proj_norm"},
    {"model.hyper_connection_mixer.hc_norm", "output_hc_norm"},
    {"model.hyper_connection_mixer.input_mix_weight_down", "output_hc_down"},
    {"model.hyper_connection_mixer.input_mix_weight_up", "output_hc_up"},
    {0},
};

static const renaming in_layers[] = {
    {"input_layernorm", "attn_norm"},
    {"pre_feedforward_layernorm", "ffn_norm"},
    {"post_feedforward_layernorm", "post_ffw_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"self_attn.sinks", "attn_sinks.weight"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.gate_up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    // Mixtures
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.router", "ffn_gate_inp"},
    {"block_sparse_moe.router", "ffn_gate_inp"},
    {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"mlp.experts.down_proj", "ffn_down_exps.weight"},
    {"mlp.experts.down_proj_bias", "ffn_down_exps.bias"},
    {"block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"block_sparse_moe.experts.down_proj", "ffn_down_exps.weight"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    // GPT-2 and BLOOM
    {"ln_1", "attn_norm"},
    {"ln_2", "ffn_norm"},
    {"attn.c_attn", "attn_qkv"},
    {"attn.c_proj", "attn_output"},
    {"mlp.c_fc", "ffn_up"},
    {"mlp.c_proj", "ffn_down"},
    {"self_attention.query_key_value", "attn_qkv"},
    {"self_attention.dense", "attn_output"},
    {"mlp.dense_h_to_4h", "ffn_up"},
    {"mlp.dense_4h_to_h", "ffn_down"},
    // Latent attention
    {"self_attn.q_a_proj", "attn_q_a"},
    {"self_attn.q_a_layernorm", "attn_q_a_norm"},
    {"self_attn.q_b_proj", "attn_q_b"},
    {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
    {"self_attn.kv_b_proj", "attn_kv_b"},
    // Gemma 4
    {"router.proj", "ffn_gate_inp"},
    {"router.scale", "ffn_gate_inp.scale"},
    {"router.per_expert_scale", "ffn_down_exps.scale"},
    {"experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"experts.down_proj", "ffn_down_exps.weight"},
    {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
    {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    {"per_layer_input_gate", "inp_gate"},
    {"per_layer_projection", "proj"},
    {"post_per_layer_input_norm", "post_norm"},
    {"layer_scalar", "layer_output_scale.weight"},
    // The gated delta net
    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.conv1d", "ssm_conv1d"},
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.dt_bias", "ssm_dt.bias"},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out"},
    // Qwen4
    {"attn_hyper_connection.hc_norm", "hc_attn_norm"},
    {"attn_hyper_connection.input_mix_weight_down", "hc_attn_down"},
    {"attn_hyper_connection.input_mix_weight_up", "hc_attn_up"},
    {"attn_hyper_connection.block_inject_weight", "hc_attn_inject"},
    {"mlp_hyper_connection.hc_norm", "hc_ffn_norm"},
    {"mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"},
    {"mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"},
    {"mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"},
    {"self_attn.indexer.q_layernorm", "indexer.q_norm"},
    {"self_attn.indexer.k_layernorm", "indexer.k_norm"},
    {"ple.key_proj", "ple_key"},
    {"ple.value_proj", "ple_value"},
    {"ple.norm_key", "ple_norm_key"},
    {"ple.norm_query", "ple_norm_query"},
    {"ple.norm_conv", "ple_norm_conv"},
    {"ple.conv1d", "ple_conv1d"},
    {0},
};

// Of the parameters that are in two parts.
static const renaming first_parts[] = {{"self_attn.kv_b_proj", "attn_k_b"},
                                       {"self_attn.indexer.index_qk_proj", "indexer.q_proj"},
                                       {"mlp.experts.gate_up_proj_bias", "ffn_gate_exps.bias"},
                                       {0}};
static const renaming second_parts[] = {{"self_attn.kv_b_proj", "attn_v_b"},
                                        {"self_attn.indexer.index_qk_proj", "indexer.k_proj"},
                                        {"mlp.experts.gate_up_proj_bias", "ffn_up_exps.bias"},
                                        {0}};

static bool look_up(const renaming *table, const char *name, const char *prefix, ggml_name *found) {
    for (; table->ours; table++) {
        const size_t bytes = strlen(table->ours);
        const char *rest = strncmp(name, table->ours, bytes) ? NULL : name + bytes;
        if (rest && (!*rest || !strcmp(rest, ".weight") || !strcmp(rest, ".bias"))) {
            snprintf(found->text, sizeof found->text, "%.31s%s%.7s", prefix, table->theirs, rest);
            return true;
        }
    }
    return false;
}

ggml_name ggml_name_of(const ggml_architecture *kind, const parameter_shape *shape) {
    ggml_name found = {""}, prefix;
    if (path_has_suffix(shape->name, ".ngram_embedding.weight"))
        return (ggml_name){"per_layer_token_embd.weight"};
    if (look_up(outside_layers, shape->name, "", &found))
        return found;
    char *name;
    const long layer = strtol(shape->name + strcspn(shape->name, "0123456789"), &name, 10);
    const renaming own[] = {{"post_attention_layernorm", kind->after_attention}, {0}};
    const renaming *table = shape->stored.leads  ? first_parts
                            : shape->stored.runs ? second_parts
                                                 : in_layers;
    snprintf(prefix.text, sizeof prefix.text, "blk.%ld.", layer);
    if (*name && !look_up(table, name + 1, prefix.text, &found))
        look_up(own, name + 1, prefix.text, &found);
    return found;
}
