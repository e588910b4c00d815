// Granite is Llama with four multipliers, and GraniteMoe has experts in place of every MLP.
#include "model/families/family.h"

static float read_multiplier(const fields *config, const char *key) {
    return (float)fields_number(config, key, 1, 1e-9, 1e9);
}

static void read_multiplied_stack(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    read_attention_bias(self, config);
    self->embedding_scale = read_multiplier(config, "embedding_multiplier");
    self->attention_scale = read_multiplier(config, "attention_multiplier");
    self->branch_scale = read_multiplier(config, "residual_multiplier");
    self->logit_scale = 1 / read_multiplier(config, "logits_scaling");
}

static void read_granite(blueprint *self, const fields *config) {
    read_multiplied_stack(self, config);
    self->mlp_bias = fields_flag(config, "mlp_bias", false);
}

static void read_granitemoe(blueprint *self, const fields *config) {
    read_multiplied_stack(self, config);
    read_experts(self, config, "intermediate_size");
}

#define GRANITE_DEFAULTS                                                                           \
    .vocabulary = 32000, .width = 4096, .inner_width = 11008, .layers = 32, .heads = 32,           \
    .context = 2048, .norm = {.epsilon = 1e-6f}, .function = ACTIVATION_SILU
#define GRANITE_MIXTURE .router = "block_sparse_moe.router.weight", EXPERTS_IN("block_sparse_moe")

static const blueprint granite = {.names = LLAMA_NAMES(LLAMA_ATTENTION), GRANITE_DEFAULTS};

static const blueprint granitemoe = {
    .names = MIXTURE_NAMES(GRANITE_MIXTURE, LLAMA_ATTENTION),
    GRANITE_DEFAULTS,
    .router = {.experts = 8, .per_token = 2, .renormalized = true},
    .expert_width = 11008,
    .balance_coefficient = 0.001f,
};

const family granite_family = {"granite", &granite, read_granite, add_usual_layer};
const family granitemoe_family = {"granitemoe", &granitemoe, read_granitemoe, add_usual_layer};
