#include "model/families/family.h"

attention_design usual_attention(const blueprint *design, int layer) {
    return (attention_design){
        .names = design->names.attention,
        .heads = design->heads,
        .key_heads = design->key_heads,
        .head_size = design->head_size,
        .scale = design->attention_scale,
        .dropout = design->attention_dropout,
        .window = design->sliding[layer] ? design->window : 0,
        .rotary = design->unturned[layer]
                      ? (rotary_embedding){0}
                      : design->turns[design->rotary_count > 1 && design->sliding[layer]],
        .norms_span_heads = design->norms_span_heads,
        .alibi = design->alibi,
        .interleaved = design->interleaved,
        .input_bias = design->query_key_value_bias,
        .output_bias = design->attention_output_bias,
        .cap = design->attention_cap};
}

void add_feed_forward(builder *parts, const blueprint *design, int layer) {
    const mlp_design plain = {.names = design->names.mlp,
                              .inner_width = design->inner_width,
                              .function = design->function,
                              .gated = design->gated,
                              .biased = design->mlp_bias};
    const mixture_design mixed = {.names = design->names.mixture,
                                  .router = design->router,
                                  .expert_width = design->expert_width,
                                  .shared_width = design->shared_width,
                                  .function = design->function,
                                  .transposed = design->experts_transposed,
                                  .swiglu = design->swiglu};
    if (design->router.experts && !design->dense[layer])
        add_block(parts, &mixture_kind, &mixed, design->names.around_mlp, design->branch_dropout);
    else
        add_block(parts, &mlp_kind, &plain, design->names.around_mlp, design->branch_dropout);
}

void add_attention_and_mlp(builder *parts, const blueprint *design, const attention_design *first,
                           int layer) {
    add_block(parts, &attention_kind, first, design->names.around_attention,
              design->branch_dropout);
    add_feed_forward(parts, design, layer);
}

void add_usual_layer(builder *parts, const blueprint *design, int layer) {
    const attention_design first = usual_attention(design, layer);
    add_attention_and_mlp(parts, design, &first, layer);
}

int read_optional_size(const fields *config, const char *key, int fallback, int most) {
    return fields_is_null(config, key) ? 0 : fields_integer(config, key, fallback, 1, most);
}

void read_sizes(blueprint *self, const fields *config) {
    self->vocabulary = fields_integer(config, "vocab_size", self->vocabulary, 1, VOCABULARY_LIMIT);
    self->width = fields_integer(config, "n_embed|hidden_size|n_embd", self->width, 1, WIDTH_LIMIT);
    self->layers =
        fields_integer(config, "num_hidden_layers|n_layer", self->layers, 1, LAYER_LIMIT);
    self->heads = fields_integer(config, "num_attention_heads|n_head", self->heads, 1, HEAD_LIMIT);
    self->context =
        fields_integer(config, "max_position_embeddings|n_positions|max_sequence_length",
                       self->context, 1, CONTEXT_LIMIT);
    self->tied = fields_flag(config, "tie_word_embeddings", self->tied);
    if (!self->head_size)
        self->head_size = self->width / self->heads;
}

void read_activation(blueprint *self, const fields *config, const char *keys) {
    static const struct {
        const char *name;
        activation function;
    } known[] = {
        {"silu", ACTIVATION_SILU},
        {"swish", ACTIVATION_SILU},
        {"relu", ACTIVATION_RELU},
        {"gelu", ACTIVATION_GELU},
        {"gelu_python", ACTIVATION_GELU},
        {"gelu_new", ACTIVATION_GELU_TANH},
        {"gelu_fast", ACTIVATION_GELU_TANH},
        {"gelu_accurate", ACTIVATION_GELU_TANH},
        {"gelu_python_tanh", ACTIVATION_GELU_TANH},
        {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
    };
    const char *name = fields_text(config, keys, NULL);
    if (!name)
        return;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (strcmp(name, known[i].name) == 0) {
            self->function = known[i].function;
            return;
        }
    fields_reject(config, keys, OSP_ERROR_UNSUPPORTED,
                  "Overspill has the activations silu, relu, gelu and gelu's tanh forms; "
                  "run this model with transformers");
}

float read_dropout(const fields *config, const char *keys, float fallback) {
    return (float)fields_number(config, keys, fallback, 0, 0.99);
}

void read_epsilon(blueprint *self, const fields *config, const char *keys) {
    self->norm.epsilon = (float)fields_number(config, keys, self->norm.epsilon, 0, 1);
}

void read_padding(blueprint *self, const fields *config) {
    if (fields_is_null(config, "pad_token_id"))
        self->padded = false;
    else if (fields_value(config, "pad_token_id"))
        self->padded = true;
    self->padding_id = fields_integer(config, "pad_token_id", self->padding_id, -VOCABULARY_LIMIT,
                                      VOCABULARY_LIMIT);
    if (self->padding_id < 0) // the first Llama folders say -1, and PyTorch counts from the end
        self->padding_id += self->vocabulary;
    self->padded &= self->padding_id >= 0 && self->padding_id < self->vocabulary;
}

void read_window(blueprint *self, const fields *config, int first_sliding_layer) {
    self->window = read_optional_size(config, "sliding_window", self->window, CONTEXT_LIMIT);
    for (int layer = first_sliding_layer; layer < self->layers; layer++)
        self->sliding[layer] = true;
}

void make_full_every(blueprint *self, int period) {
    for (int layer = period - 1; layer < self->layers; layer += period)
        self->sliding[layer] = false;
}

static bool is_plain(const layer_list *list, const char *type) {
    for (int i = 0; i < COUNT_OF(list->plain) && list->plain[i]; i++)
        if (!strcmp(type, list->plain[i]))
            return true;
    return false;
}

bool read_layer_list(bool *marks, int layers, const fields *config, layer_list list) {
    json_object *types = fields_list(config, list.key, layers);
    for (int layer = 0; types && layer < layers; layer++) {
        const char *type = json_object_get_string(json_object_array_get_idx(types, (size_t)layer));
        marks[layer] = type && !strcmp(type, list.marked);
        if (!marks[layer] && !(type && is_plain(&list, type)))
            fields_reject(config, list.key, OSP_ERROR_UNSUPPORTED,
                          "layer %d is %.40s, and neither %s nor %s; run this model with "
                          "transformers",
                          layer, type ? type : "null", list.marked, list.plain[0]);
    }
    return types;
}

void read_layer_types(blueprint *self, const fields *config) {
    const layer_list types = {"layer_types", "sliding_attention", {"full_attention"}};
    if (!read_layer_list(self->sliding, self->layers, config, types) || self->window)
        return;
    for (int layer = 0; layer < self->layers; layer++)
        if (self->sliding[layer])
            fields_reject(config, types.key, OSP_ERROR_INPUT,
                          "a sliding layer needs a sliding_window that is in use");
}

void read_two_rotaries(blueprint *self, const fields *config, double theta,
                       const char *sliding_theta_key, double sliding_theta) {
    const fields both = fields_child(config, "rope_parameters");
    if (fields_value(&both, "rope_theta|rope_type|type"))
        fields_reject(config, "rope_parameters", OSP_ERROR_INPUT,
                      "this family keeps these under full_attention and sliding_attention");
    self->rotary_count = 2;
    self->rotaries[0].parameters = fields_child(&both, "full_attention");
    self->rotaries[0].scaling = fields_child(config, "rope_scaling");
    self->rotaries[0].theta = read_theta(config, "rope_theta", theta);
    self->rotaries[1].parameters = fields_child(&both, "sliding_attention");
    self->rotaries[1].theta =
        sliding_theta_key ? read_theta(config, sliding_theta_key, sliding_theta) : sliding_theta;
}

void refuse_if_set(const fields *config, const char *key, const char *feature) {
    if (fields_is_set(config, key))
        fields_reject(config, key, OSP_ERROR_UNSUPPORTED,
                      "Overspill has no %s; run this model with transformers", feature);
}

void require_whole_heads(const blueprint *self, const fields *config) {
    if (self->width % self->heads)
        fields_reject(config, "num_attention_heads|n_head", OSP_ERROR_INPUT,
                      "%d heads do not divide a width of %d", self->heads, self->width);
}
