// Llama and its near kin. Mistral adds a sliding window, which Ministral has only in some layers.
// Mixtral is Mistral with experts. SmolLM3 leaves the rotary embedding out of some layers.
#include "model/families/family.h"

void read_llama_layers(blueprint *self, const fields *config) {
    self->head_size = read_optional_size(config, "head_dim", self->head_size, HEAD_SIZE_LIMIT);
    read_sizes(self, config);
    self->key_heads =
        read_optional_size(config, "num_key_value_heads", self->key_heads, HEAD_LIMIT);
    self->inner_width =
        fields_integer(config, "intermediate_size", self->inner_width, 1, INNER_WIDTH_LIMIT);
    self->gated = true;
    self->attention_dropout = read_dropout(config, "attention_dropout", 0);
    read_epsilon(self, config, "rms_norm_eps");
    read_padding(self, config);
}

void read_one_rotary(blueprint *self, const fields *config) {
    self->rotary_count = 1;
    self->rotaries[0].parameters = fields_child(config, "rope_parameters");
    self->rotaries[0].scaling = fields_child(config, "rope_scaling");
    self->rotaries[0].theta = read_theta(
        config, "rope_theta", self->rotaries[0].theta > 0 ? self->rotaries[0].theta : 1e4);
}

void read_llama_stack(blueprint *self, const fields *config) {
    read_llama_layers(self, config);
    read_activation(self, config, "hidden_act");
    read_one_rotary(self, config);
}

void read_attention_bias(blueprint *self, const fields *config) {
    self->query_key_value_bias = fields_flag(config, "attention_bias", self->query_key_value_bias);
    self->attention_output_bias = self->query_key_value_bias;
}

static void read_llama(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    read_attention_bias(self, config);
    self->mlp_bias = fields_flag(config, "mlp_bias", false);
}

static const blueprint llama = {
    .names = LLAMA_NAMES(LLAMA_ATTENTION),
    .vocabulary = 32000,
    .width = 4096,
    .inner_width = 11008,
    .layers = 32,
    .heads = 32,
    .context = 2048,
    .norm = {.epsilon = 1e-6f},
    .function = ACTIVATION_SILU,
};

const family llama_family = {"llama", &llama, read_llama, add_usual_layer};

static void read_mistral(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    read_window(self, config, 0);
    read_layer_types(self, config);
}

#define MISTRAL_DEFAULTS                                                                           \
    .vocabulary = 32000, .width = 4096, .inner_width = 14336, .layers = 32, .heads = 32,           \
    .key_heads = 8, .context = 131072, .function = ACTIVATION_SILU

static const blueprint mistral = {
    .names = LLAMA_NAMES(LLAMA_ATTENTION),
    MISTRAL_DEFAULTS,
    .window = 4096,
    .norm = {.epsilon = 1e-6f},
};

const family mistral_family = {"mistral", &mistral, read_mistral, add_usual_layer};
const family ministral_family = {"ministral", &mistral, read_mistral, add_usual_layer};

static void read_mixtral(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    read_window(self, config, 0);
    read_experts(self, config, "intermediate_size");
    refuse_if_set(config, "router_jitter_noise", "noise for routers");
}

static const blueprint mixtral = {
    .names = MIXTURE_NAMES(USUAL_MIXTURE, LLAMA_ATTENTION),
    MISTRAL_DEFAULTS,
    .norm = {.epsilon = 1e-5f},
    .rotaries = {{.theta = 1e6}},
    .router = {.experts = 8, .per_token = 2, .renormalized = true},
    .expert_width = 14336,
    .balance_coefficient = 0.001f,
};

const family mixtral_family = {"mixtral", &mixtral, read_mixtral, add_usual_layer};

static void read_smollm3(blueprint *self, const fields *config) {
    read_llama(self, config);
    const int period = fields_integer(config, "no_rope_layer_interval", 4, 1, LAYER_LIMIT);
    json_object *turned = fields_list(config, "no_rope_layers", self->layers); // 1 where they turn
    self->window = read_optional_size(config, "sliding_window", 0, CONTEXT_LIMIT);
    for (int layer = 0; layer < self->layers; layer++) {
        self->unturned[layer] =
            turned ? !json_object_get_boolean(json_object_array_get_idx(turned, (size_t)layer))
                   : (layer + 1) % period == 0;
        self->sliding[layer] =
            self->unturned[layer] && fields_flag(config, "use_sliding_window", false);
    }
    read_layer_types(self, config);
}

static const blueprint smollm3 = {
    .names = LLAMA_NAMES(LLAMA_ATTENTION),
    .vocabulary = 128256,
    .width = 2048,
    .inner_width = 11008,
    .layers = 36,
    .heads = 16,
    .key_heads = 4,
    .context = 32768,
    .norm = {.epsilon = 1e-6f},
    .function = ACTIVATION_SILU,
    .rotaries = {{.theta = 2e6}},
    .tied = true,
    .padded = true,
    .padding_id = 128004,
};

const family smollm3_family = {"smollm3", &smollm3, read_smollm3, add_usual_layer};
