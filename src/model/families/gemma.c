// Gemma normalizes each branch on its way in and out. Gemma 2 soft-caps its scores and its logits.
// Gemma 3's sliding layers and its full ones have a rotary embedding each.
#include "model/families/family.h"

#include <math.h>

void read_gemma_layers(blueprint *self, const fields *config, int period) {
    read_llama_layers(self, config);
    read_activation(self, config, "hidden_activation");
    read_attention_bias(self, config);
    self->embedding_scale = (float)sqrt(self->width);
    self->overflows_f16 = true;
    read_window(self, config, 0);
    make_full_every(self, period);
    read_layer_types(self, config);
}

float read_cap(const fields *config, const char *key, float fallback) {
    return fields_is_null(config, key) ? 0 : (float)fields_number(config, key, fallback, 1e-6, 1e9);
}

static void read_attention(blueprint *self, const fields *config) {
    self->attention_scale =
        (float)(1 / sqrt(fields_number(config, "query_pre_attn_scalar", 256, 1e-6, 1e6)));
    refuse_if_set(config, "use_bidirectional_attention", "bidirectional attention");
}

static void read_gemma2(blueprint *self, const fields *config) {
    read_gemma_layers(self, config, 2);
    read_attention(self, config);
    read_one_rotary(self, config);
    self->attention_cap = read_cap(config, "attn_logit_softcapping", 50);
    self->logit_cap = read_cap(config, "final_logit_softcapping", 30);
}

static const blueprint gemma2 = {
    .names = GEMMA_NAMES(LLAMA_ATTENTION),
    GEMMA_DEFAULTS,
    .vocabulary = 256000,
    .layers = 26,
    .context = 8192,
    .window = 4096,
    .norm = {.epsilon = 1e-6f, .weight_offset = 1},
};

const family gemma2_family = {"gemma2", &gemma2, read_gemma2, add_usual_layer};

static void read_gemma3(blueprint *self, const fields *config) {
    read_gemma_layers(self, config,
                      fields_integer(config, "sliding_window_pattern|_sliding_window_pattern", 6, 1,
                                     LAYER_LIMIT));
    read_attention(self, config);
    read_two_rotaries(self, config, 1e6, "rope_local_base_freq", 1e4);
    refuse_if_set(config, "attn_logit_softcapping", "soft-capping in Gemma 3");
    refuse_if_set(config, "final_logit_softcapping", "soft-capping in Gemma 3");
}

static const blueprint gemma3 = {
    .names = GEMMA_NAMES(LLAMA_ATTENTION, LLAMA_HEAD_NORMS),
    GEMMA_DEFAULTS,
    .vocabulary = 262208,
    .layers = 26,
    .context = 131072,
    .window = 4096,
    .rotaries = {{.context_is_scaled = true}, {.context_is_scaled = true}},
    .norm = {.epsilon = 1e-6f, .weight_offset = 1},
};

const family gemma3_family = {"gemma3_text", &gemma3, read_gemma3, add_usual_layer};
