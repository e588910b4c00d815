// Gemma 4's full layers have heads of their own size, and keys that may also be values. The small
// models have an input for each layer, and their last layers borrow keys and values. The mixed ones
// have experts beside each MLP. The unified ones have neither such inputs nor experts.
#include "model/blocks/layer_input.h"
#include "model/blocks/side_by_side.h"
#include "model/families/family.h"

#include <math.h>
#include <stdlib.h>

// ---- The config

typedef struct {
    int size, keys;
} head_sizes;

// The keys of per_layer_config are layers' numbers, which transformers pads with zeros.
static void read_overrides(const blueprint *self, const fields *config, head_sizes *by_layer) {
    const fields all = fields_child(config, "per_layer_config");
    if (!all.object)
        return;
    json_object_object_foreach(all.object, key, unused) {
        (void)unused;
        char *end;
        const long layer = strtol(key, &end, 10);
        if (end == key || *end || layer < 0 || layer >= self->layers) {
            fields_reject(&all, key, OSP_ERROR_INPUT, "the layers are 0 to %d", self->layers - 1);
            return;
        }
        const fields own = fields_child(&all, key);
        head_sizes *sizes = &by_layer[layer];
        sizes->size = fields_integer(&own, "head_dim", sizes->size, 1, HEAD_SIZE_LIMIT);
        sizes->keys = fields_integer(&own, "num_key_value_heads", sizes->keys, 1, HEAD_LIMIT);
        const int known =
            !!fields_value(&own, "head_dim") + !!fields_value(&own, "num_key_value_heads");
        if (own.object && json_object_object_length(own.object) > known)
            fields_reject(&all, key, OSP_ERROR_UNSUPPORTED,
                          "Overspill lets only head_dim and num_key_value_heads differ by layer; "
                          "run this model with transformers");
    }
}

static void read_heads(blueprint *self, const fields *config) {
    const head_sizes usual = {self->head_size, self->key_heads ? self->key_heads : self->heads};
    head_sizes by_layer[LAYER_LIMIT], by_type[] = {usual, usual};
    if (!fields_value(config, "per_layer_config") && !fields_is_null(config, "per_layer_config")) {
        by_type[0].size = fields_integer(config, "global_head_dim", 512, 1, HEAD_SIZE_LIMIT);
        if (self->keys_are_values)
            by_type[0].keys =
                fields_integer(config, "num_global_key_value_heads", usual.keys, 1, HEAD_LIMIT);
    }
    for (int layer = 0; layer < self->layers; layer++)
        by_layer[layer] = by_type[self->sliding[layer]];
    read_overrides(self, config, by_layer);
    for (int layer = 0; layer < self->layers; layer++)
        by_type[self->sliding[layer]] = by_layer[layer];
    for (int layer = 0; layer < self->layers; layer++) {
        const head_sizes own = by_layer[layer], last = by_type[self->sliding[layer]];
        if (own.size != last.size || own.keys != last.keys)
            fields_reject(config, "per_layer_config", OSP_ERROR_INPUT,
                          "layer %d differs from a later one of its type", layer);
    }
    if (self->heads % by_type[0].keys)
        fields_reject(config, "per_layer_config|num_global_key_value_heads|num_key_value_heads",
                      OSP_ERROR_INPUT, "%d key heads do not divide %d heads", by_type[0].keys,
                      self->heads);
    self->rotaries[0].head_size = self->full_head_size = by_type[0].size;
    self->full_key_heads = by_type[0].keys;
    self->head_size = by_type[1].size;
    self->key_heads = by_type[1].keys;
}

static int first_borrower(const blueprint *self) {
    return self->layers - self->borrowing_layers;
}

// The last layer of this type that has keys and values of its own; -1 if there is none.
static int lender_of(const blueprint *self, bool sliding) {
    int layer = first_borrower(self) - 1;
    while (layer >= 0 && self->sliding[layer] != sliding)
        layer--;
    return layer;
}

static bool is_borrowed(const blueprint *self, bool sliding) {
    for (int layer = first_borrower(self); layer < self->layers; layer++)
        if (self->sliding[layer] == sliding)
            return true;
    return false;
}

static void read_borrowing(blueprint *self, const fields *config) {
    self->borrowing_layers = fields_integer(config, "num_kv_shared_layers", 0, 0, self->layers);
    self->borrowers_are_wide = fields_flag(config, "use_double_wide_mlp", false);
    for (int sliding = 0; sliding < 2; sliding++)
        if (is_borrowed(self, sliding) && lender_of(self, sliding) < 0)
            fields_reject(config, "num_kv_shared_layers", OSP_ERROR_INPUT,
                          "no %s layer is left to give them its keys and values",
                          sliding ? "sliding" : "full");
}

static void read_layer_inputs(blueprint *self, const fields *config) {
    self->layer_input_width =
        fields_integer(config, "hidden_size_per_layer_input", 256, 0, WIDTH_LIMIT / self->layers);
    self->layer_input_rows =
        fields_integer(config, "vocab_size_per_layer_input", 262144, 0, VOCABULARY_LIMIT);
    if (self->layer_input_width && self->layer_input_rows < self->vocabulary)
        fields_reject(config, "vocab_size_per_layer_input", OSP_ERROR_INPUT,
                      "each of the %d tokens needs a row", self->vocabulary);
}

static void read_mixture(blueprint *self, const fields *config) {
    static const char *const needed[] = {"num_experts", "top_k_experts", "moe_intermediate_size"};
    for (int i = 0; i < COUNT_OF(needed); i++)
        if (!fields_value(config, needed[i]))
            fields_reject(config, needed[i], OSP_ERROR_INPUT, "enable_moe_block needs it");
    self->router = (router_form){.experts = 1, .per_token = 1, .renormalized = true};
    read_experts(self, config, "moe_intermediate_size");
}

static void read_gemma4_unified(blueprint *self, const fields *config) {
    read_gemma_layers(self, config, 6);
    self->sliding[self->layers - 1] = false;
    read_two_rotaries(self, config, 1e6, NULL, 1e4);
    self->logit_cap = read_cap(config, "final_logit_softcapping", 0);
    self->keys_are_values = fields_flag(config, "attention_k_eq_v", false);
    read_heads(self, config);
    read_borrowing(self, config);
    // With "vision", only the tokens of images see ahead.
    if (strcmp(fields_text(config, "use_bidirectional_attention", "vision"), "vision") != 0)
        refuse_if_set(config, "use_bidirectional_attention", "bidirectional attention");
}

static void read_gemma4(blueprint *self, const fields *config) {
    read_gemma4_unified(self, config);
    read_layer_inputs(self, config);
    if (fields_flag(config, "enable_moe_block", false))
        read_mixture(self, config);
}

// ---- The blocks

// The passed columns hold the layers' inputs, and then what a full and a sliding layer lend.
static key_sharing sharing_of(const blueprint *design, int layer) {
    const bool sliding = design->sliding[layer], has_inputs = design->layer_input_width;
    const int lender = lender_of(design, sliding);
    const int64_t full_columns = (int64_t)2 * design->full_key_heads * design->full_head_size;
    return (key_sharing){.lends = layer == lender && is_borrowed(design, sliding),
                         .borrows = layer >= first_borrower(design),
                         .lender = has_inputs ? 1 + 3 * lender : 2 * lender,
                         .column = (int64_t)design->layers * design->layer_input_width +
                                   (sliding ? full_columns : 0)};
}

static void add_attention(builder *parts, const blueprint *design, int layer) {
    attention_design own = usual_attention(design, layer);
    own.normalizes_values = true;
    own.sharing = sharing_of(design, layer);
    if (!design->sliding[layer]) {
        own.head_size = design->full_head_size;
        own.key_heads = design->full_key_heads;
        own.keys_are_values = design->keys_are_values;
    }
    add_block(parts, &attention_kind, &own, design->names.around_attention, 0);
}

static void add_mlp_and_experts(builder *parts, const blueprint *design, int layer,
                                const char *sum_scale) {
    const bool wide = design->borrowers_are_wide && layer >= first_borrower(design);
    residual_names around = design->names.around_mlp;
    const side_by_side_design both = {.names = {.router = "router.proj.weight",
                                                .router_scale = "router.scale",
                                                .before_mlp = around.input_norm,
                                                .after_mlp = "post_feedforward_layernorm_1",
                                                .before_experts = "pre_feedforward_layernorm_2",
                                                .after_experts = "post_feedforward_layernorm_2"},
                                      .mlp = {design->names.mlp,
                                              (int64_t)design->inner_width * (wide ? 2 : 1),
                                              design->function, .gated = true},
                                      .experts = {{"experts.gate_up_proj", "experts.down_proj",
                                                   .scales = "router.per_expert_scale"},
                                                  design->router,
                                                  design->expert_width,
                                                  .function = design->function}};
    around.sum_scale = sum_scale;
    if (design->router.experts) {
        around.input_norm = NULL;
        add_block(parts, &side_by_side_kind, &both, around, 0);
    } else {
        add_block(parts, &mlp_kind, &both.mlp, around, 0);
    }
}

static void add_input_mixer(builder *parts, const blueprint *design) {
    architecture *shape = parts->shape;
    const input_mixer_design mixer = {"model.per_layer_model_projection",
                                      "model.per_layer_projection_norm", design->layers,
                                      design->layer_input_width};
    const int64_t columns = (int64_t)mixer.layers * mixer.columns;
    if (!columns)
        return;
    shape->embedding.layer_inputs =
        add_matrix(parts, "model.embed_tokens_per_layer", design->layer_input_rows, columns);
    shape->embedding.layer_input_scale = (float)sqrt(mixer.columns);
    shape->passed_columns = columns;
    add_block(parts, &input_mixer_kind, &mixer, (residual_names){0}, 0);
}

static void add_layer(builder *parts, const blueprint *design, int layer) {
    const layer_input_design input = {"per_layer_input_gate", "per_layer_projection", layer,
                                      design->layer_input_width, design->function};
    const residual_names around = {.branch_norm = "post_per_layer_input_norm",
                                   .sum_scale = "layer_scalar"};
    add_attention(parts, design, layer);
    add_mlp_and_experts(parts, design, layer, input.columns ? NULL : around.sum_scale);
    if (input.columns)
        add_block(parts, &layer_input_kind, &input, around, 0);
}

#define FULL_ROTARY "{\"rope_type\": \"proportional\", \"partial_rotary_factor\": 0.25}"
#define GEMMA4_DEFAULTS                                                                            \
    .names = GEMMA_NAMES(LLAMA_ATTENTION, LLAMA_HEAD_NORMS), GEMMA_DEFAULTS, .vocabulary = 262144, \
    .layers = 30, .attention_scale = 1, .norm = {.epsilon = 1e-6f},                                \
    .rotaries = {{.if_absent = FULL_ROTARY}}

static const blueprint gemma4 = {
    GEMMA4_DEFAULTS,
    .context = 131072,
    .window = 512,
    .add_before_layers = add_input_mixer,
};

static const blueprint gemma4_unified = {GEMMA4_DEFAULTS, .context = 262144, .window = 1024};

const family gemma4_family = {"gemma4_text", &gemma4, read_gemma4, add_layer};
const family gemma4_unified_family = {"gemma4_unified_text", &gemma4_unified, read_gemma4_unified,
                                      add_layer};
