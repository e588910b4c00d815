// A family is a blueprint that holds its module names and the defaults of its config class, a
// function that overwrites them with what config.json says, and one that chooses each layer's
// blocks.
#pragma once

#include "model/blocks/attention.h"
#include "model/blocks/delta_net.h"
#include "model/blocks/latent_attention.h"
#include "model/blocks/mixture.h"
#include "model/rotary.h"

enum {
    LAYER_LIMIT = 1024,
    WIDTH_LIMIT = 1 << 16,
    INNER_WIDTH_LIMIT = 1 << 19,
    VOCABULARY_LIMIT = 1 << 22,
};

// NULL where the model has no such part. Those of blocks are below a layer's own name.
typedef struct {
    const char *tokens, *project_in, *positions, *embedding_norm, *layers, *head_norm, *project_out;
    residual_names around_attention, around_mlp;
    attention_names attention;
    mlp_names mlp;
    mixture_names mixture;
} module_names;

typedef struct blueprint {
    module_names names;
    weight_layout layout;
    int vocabulary, width, layers, heads, context;
    int draft_layers; // after the last, for multi-token prediction; never run
    int key_heads;    // 0: as many as heads
    int head_size;    // 0 until read_sizes: width / heads
    int inner_width;  // of the MLP; 0: four times the width
    int token_width;  // of a token's embedding; 0: the width

    norm_form norm; // a centered norm has a bias
    activation function;
    bool gated, tied, transposed, interleaved;
    bool overflows_f16;
    bool query_key_value_bias, attention_output_bias, mlp_bias;

    bool padded; // the embedding knows padding_id
    int padding_id, position_offset;
    float embedding_scale;           // 0: none
    float attention_scale;           // 0: 1 / sqrt(head_size)
    float branch_scale, logit_scale; // 0: none
    bool norms_span_heads;           // the norms of queries and keys are over all heads at once
    bool scaled_by_depth;            // layer i divides its attention scale by i + 1
    float attention_cap, logit_cap;  // 0: none
    float embedding_dropout, attention_dropout, branch_dropout;

    int window; // of the sliding layers; 0: none
    bool sliding[LAYER_LIMIT];
    bool alibi;
    bool unturned[LAYER_LIMIT]; // layers without the rotary embedding
    rotary_form rotaries[2];
    int rotary_count;
    rotary_embedding turns[2]; // what those forms come to, once the layers are added

    latent_design latent; // its sizes, in a family with latent attention

    router_form router; // without experts in a dense model
    int expert_width, shared_width;
    bool dense[LAYER_LIMIT]; // the layers of a mixture that have a plain MLP
    float balance_coefficient;
    bool experts_transposed;
    swiglu_form swiglu;

    bool linear[LAYER_LIMIT]; // the layers that have a gated delta net in place of attention
    delta_form delta_rule;
    int taps;
    activation delta_gate;

    // Qwen4's.
    int streams, stream_rank;
    int index_heads, index_head_size;
    key_selection selection;
    int ngram_tables, ngram_layers[NGRAM_TABLE_LIMIT];
    ngram_hash ngrams[NGRAM_TABLE_LIMIT];
    int64_t ngram_rows[NGRAM_TABLE_LIMIT];
    int ngram_columns, ngram_taps; // the first, of all of a token's rows
    // For what only shows once the rotary embeddings are known; or NULL.
    void (*check)(const struct blueprint *design, const fields *config);

    // Gemma 4's.
    int full_head_size, full_key_heads; // of the layers that do not slide
    bool keys_are_values;               // in those
    int borrowing_layers;               // the last ones, without keys and values of their own
    bool borrowers_are_wide;            // their MLPs have twice the inner width
    int layer_input_width, layer_input_rows;
    void (*add_before_layers)(builder *parts, const struct blueprint *design); // or NULL
} blueprint;

typedef struct {
    const char *model_type;
    const blueprint *defaults;
    void (*read)(blueprint *self, const fields *config);
    void (*add_layer)(builder *parts, const blueprint *design, int layer);
} family;

extern const family bloom_family, deepseek_v3_family, gemma2_family, gemma3_family, gemma4_family,
    gemma4_unified_family, glm4_moe_family, glm4_moe_lite_family, gpt2_family, gpt_oss_family,
    granite_family, granitemoe_family, llama_family, ministral_family, mistral_family,
    mixtral_family, olmo2_family, olmo3_family, olmoe_family, opt_family, phi3_family, qwen2_family,
    qwen3_family, qwen3_5_family, qwen3_5_moe_family, qwen3_moe_family, qwen4_family,
    qwen4_exp_family, qwen4_moe_family, smollm3_family;

// The usual layer is attention, and then an MLP or a mixture of them. A family may change that
// attention first. With two rotary embeddings, the second is that of the sliding layers.
void add_usual_layer(builder *parts, const blueprint *design, int layer);
attention_design usual_attention(const blueprint *design, int layer);
void add_attention_and_mlp(builder *parts, const blueprint *design, const attention_design *first,
                           int layer);
void add_feed_forward(builder *parts, const blueprint *design, int layer);

// A key of the config that lists each layer's type, of which there are two.
typedef struct {
    const char *key, *marked;
    const char *plain[3]; // the other type's name, and any older ones
} layer_list;

// Sets each layer's mark from the list. If the config has none, they stay, and it returns false.
bool read_layer_list(bool *marks, int layers, const fields *config, layer_list list);

// What most families say in the same way. Each keeps the default where the config is silent.
void read_sizes(blueprint *self, const fields *config);
void read_activation(blueprint *self, const fields *config, const char *keys);
float read_dropout(const fields *config, const char *keys, float fallback);
void read_epsilon(blueprint *self, const fields *config, const char *keys);
void read_padding(blueprint *self, const fields *config);
// A size for which null means "none" or "derive it", and gives 0.
int read_optional_size(const fields *config, const char *key, int fallback, int most);
void read_window(blueprint *self, const fields *config, int first_sliding_layer);
// The last of every `period` layers does not slide.
void make_full_every(blueprint *self, int period);
// Lets `layer_types`, if there, say which layers slide.
void read_layer_types(blueprint *self, const fields *config);
void require_whole_heads(const blueprint *self, const fields *config);
// The rotary embeddings of full and of sliding layers. `sliding_theta_key` may be NULL.
void read_two_rotaries(blueprint *self, const fields *config, double theta,
                       const char *sliding_theta_key, double sliding_theta);
// How many experts there are and a token has, their width under `width_key`, and the balancing
// loss.
void read_experts(blueprint *self, const fields *config, const char *width_key);
// DeepSeek's router and shared experts, and its leading dense layers.
void read_grouped_experts(blueprint *self, const fields *config, int dense_layers);
// For a key that must be absent, null, false or zero.
void refuse_if_set(const fields *config, const char *key, const char *feature);

// What Llama's descendants share: sizes, grouped keys, RMSNorm and a gated MLP.
void read_llama_layers(blueprint *self, const fields *config);
// One rotary embedding for all layers, whose theta may have a default of its own.
void read_one_rotary(blueprint *self, const fields *config);
// Both of those, and the activation.
void read_llama_stack(blueprint *self, const fields *config);
void read_attention_bias(blueprint *self, const fields *config);
// What Qwen3.5 and its successors share. `types` marks the linear layers.
void read_hybrid_stack(blueprint *self, const fields *config, layer_list types);
void read_hybrid_experts(blueprint *self, const fields *config);
// A gated delta net, or attention with an output gate.
void add_hybrid_attention(builder *parts, const blueprint *design, int layer);
// What all Gemmas share. Unless the config lists them, every `period`th layer is a full one.
void read_gemma_layers(blueprint *self, const fields *config, int period);
// A soft cap, for which null means none and gives 0.
float read_cap(const fields *config, const char *key, float fallback);

// For a GGUF file: before the parts are added, and after, with the design as it was at first.
void ggml_adapt_design(blueprint *design, weight_layout layout);
void ggml_note_forms(architecture *self, const blueprint *original, weight_layout layout);

#define LLAMA_STACK                                                                                \
    .tokens = "model.embed_tokens", .layers = "model.layers", .head_norm = "model.norm"
#define LLAMA_NORMS                                                                                \
    .around_attention = {.input_norm = "input_layernorm"},                                         \
    .around_mlp = {.input_norm = "post_attention_layernorm"}
#define LLAMA_ATTENTION                                                                            \
    .inputs = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},                        \
    .output = "self_attn.o_proj"
#define LLAMA_HEAD_NORMS .query_norm = "self_attn.q_norm", .key_norm = "self_attn.k_norm"
#define LLAMA_MLP .inputs = {"mlp.gate_proj", "mlp.up_proj"}, .down = "mlp.down_proj"
#define LLAMA_NAMES(...)                                                                           \
    {                                                                                              \
        LLAMA_STACK, LLAMA_NORMS, .attention = {__VA_ARGS__}, .mlp = { LLAMA_MLP }                 \
    }
#define GEMMA_NAMES(...)                                                                           \
    {                                                                                              \
        LLAMA_STACK,                                                                               \
            .around_attention = {.input_norm = "input_layernorm",                                  \
                                 .branch_norm = "post_attention_layernorm"},                       \
            .around_mlp = {.input_norm = "pre_feedforward_layernorm",                              \
                           .branch_norm = "post_feedforward_layernorm"},                           \
            .attention = {__VA_ARGS__}, .mlp = {                                                   \
                LLAMA_MLP                                                                          \
            }                                                                                      \
    }
#define GEMMA_DEFAULTS                                                                             \
    .width = 2304, .inner_width = 9216, .heads = 8, .key_heads = 4, .head_size = 256,              \
    .function = ACTIVATION_GELU_TANH, .tied = true, .padded = true
#define EXPERTS_IN(module)                                                                         \
    .experts = {.gate_up = module ".experts.gate_up_proj", .down = module ".experts.down_proj"}
#define USUAL_MIXTURE .router = "mlp.gate.weight", EXPERTS_IN("mlp")
#define GROUPED_MIXTURE                                                                            \
    .router = "mlp.gate.weight",                                                                   \
    .experts = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj",                               \
                .choice_bias = "mlp.gate.e_score_correction_bias"},                                \
    .shared = {{"mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"},                     \
               "mlp.shared_experts.down_proj"}
#define MIXTURE_NAMES(routed, ...)                                                                 \
    {                                                                                              \
        LLAMA_STACK, LLAMA_NORMS, .attention = {__VA_ARGS__}, .mlp = {LLAMA_MLP}, .mixture = {     \
            routed                                                                                 \
        }                                                                                          \
    }
#define HYBRID_DEFAULTS                                                                            \
    .vocabulary = 248320, .heads = 16, .head_size = 256, .context = 32768,                         \
    .norm = {.epsilon = 1e-6f, .weight_offset = 1}, .function = ACTIVATION_SILU
#define HYBRID_MIXTURE                                                                             \
    USUAL_MIXTURE,                                                                                 \
        .shared = {{"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"},                   \
                   "mlp.shared_expert.down_proj"},                                                 \
        .shared_gate = "mlp.shared_expert_gate"
