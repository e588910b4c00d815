// What llama.cpp's converter does to a family's weights. The blocks are told to compute with them
// as they are, and each parameter notes how it differs from transformers'.
#include "base/path.h"
#include "model/families/family.h"

void ggml_adapt_design(blueprint *design, weight_layout layout) {
    design->layout = layout;
    design->transposed = design->experts_transposed = design->interleaved = false;
    design->norm.weight_offset = 0;
    design->swiglu.halves = true;
    design->delta_rule.tiled = design->delta_rule.rates_given = true;
    design->latent.split = layout.split_latents;
}

static bool is_in(const parameter_shape *shape, const char *module) {
    return module && (path_has_suffix(shape->name, path_format(".%s.weight", module).text) ||
                      path_has_suffix(shape->name, path_format(".%s.bias", module).text));
}

static void note_attention(parameter_shape *shape, const blueprint *original,
                           weight_layout layout) {
    const char *const *inputs = original->names.attention.inputs;
    if (layout.adjacent_pairs && (is_in(shape, inputs[0]) || is_in(shape, inputs[1])))
        shape->stored.outputs = (regrouping){0, 2, original->head_size / 2, 1};
    if (original->interleaved && is_in(shape, inputs[0]))
        shape->stored.outputs = (regrouping){0, original->heads, 3, original->head_size};
}

// transformers groups the value heads by their key head, and ggml lets the key heads take turns.
static void note_delta_net(parameter_shape *shape, const char *name, const blueprint *original) {
    const delta_form *rule = &original->delta_rule;
    const int keys = 2 * rule->key_heads * rule->key_size, size = rule->value_size;
    const struct {
        const char *name;
        int first, size;
    } moved[] = {
        {"in_proj_qkv.weight", keys, size},
        {"in_proj_z.weight", 0, size},
        {"in_proj_a.weight", 0, 1},
        {"in_proj_b.weight", 0, 1},
        {"A_log", 0, 1},
        {"dt_bias", 0, 1},
        {"conv1d.weight", keys * original->taps, size * original->taps},
        {"out_proj.weight", 0, size},
    };
    regrouping *order =
        strcmp(name, "out_proj.weight") ? &shape->stored.outputs : &shape->stored.inputs;
    for (int i = 0; i < COUNT_OF(moved); i++)
        if (!strcmp(name, moved[i].name) && rule->value_heads > rule->key_heads)
            *order = (regrouping){moved[i].first, rule->key_heads,
                                  rule->value_heads / rule->key_heads, moved[i].size};
    shape->stored.change = strcmp(name, "A_log") ? VALUE_AS_IS : VALUE_NEGATIVE_EXP;
}

static void note_experts(parameter_shape *shape, const blueprint *original) {
    shape->stored.flipped |= shape->experts && original->experts_transposed;
    if (original->swiglu.limit > 0 && strstr(shape->name, ".gate_up_proj"))
        shape->stored.outputs = (regrouping){0, original->expert_width, 2, 1};
}

void ggml_note_forms(architecture *self, const blueprint *original, weight_layout layout) {
    for (int i = 0; i < self->parameter_count; i++) {
        parameter_shape *shape = &self->parameters[i];
        const char *in_delta_net = strstr(shape->name, ".linear_attn.");
        if (in_delta_net)
            note_delta_net(shape, in_delta_net + strlen(".linear_attn."), original);
        else if (original->norm.weight_offset != 0 && strstr(shape->name, "norm"))
            shape->stored.change = VALUE_PLUS_ONE;
        shape->stored.flipped |=
            original->transposed && !shape->vector && strstr(shape->name, original->names.layers);
        note_attention(shape, original, layout);
        note_experts(shape, original);
    }
}
