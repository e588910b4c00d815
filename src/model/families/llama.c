// Llama, and Mistral, which adds a sliding window.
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

void read_llama_stack(blueprint *self, const fields *config) {
    read_llama_layers(self, config);
    read_activation(self, config, "hidden_act");
    self->rotary_count = 1;
    self->rotaries[0].parameters = fields_child(config, "rope_parameters");
    self->rotaries[0].scaling = fields_child(config, "rope_scaling");
    self->rotaries[0].theta = read_theta(config, "rope_theta", 1e4);
}

void read_attention_bias(blueprint *self, const fields *config) {
    self->query_key_value_bias = fields_flag(config, "attention_bias", false);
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

static const blueprint mistral = {
    .names = LLAMA_NAMES(LLAMA_ATTENTION),
    .vocabulary = 32000,
    .width = 4096,
    .inner_width = 14336,
    .layers = 32,
    .heads = 32,
    .key_heads = 8,
    .context = 131072,
    .window = 4096,
    .norm = {.epsilon = 1e-6f},
    .function = ACTIVATION_SILU,
};

const family mistral_family = {"mistral", &mistral, read_mistral, add_usual_layer};
