// Finds a config's family, and lays out the parameters and blocks that its blueprint calls for.
#include "model/families/family.h"
#include "model/quantization_config.h"

#include <math.h>
#include <stdlib.h>

static void add_embedding(builder *parts, const blueprint *design) {
    architecture *shape = parts->shape;
    const module_names *names = &design->names;
    shape->embedding.tokens =
        add_matrix(parts, names->tokens, design->vocabulary, design->token_width);
    shape->embedding.project_in =
        add_projection(parts, names->project_in, design->token_width, design->width, false);
    shape->embedding.positions = add_matrix(
        parts, names->positions, design->context + design->position_offset, design->width);
    shape->embedding.norm = add_norm(parts, names->embedding_norm, design->width);
    shape->embedding.layer_inputs = NO_PARAMETER;
    shape->embedding.position_offset = design->position_offset;
    shape->embedding.padding_id = design->padded ? design->padding_id : -1;
    shape->embedding.scale = design->embedding_scale;
    shape->embedding.dropout = design->embedding_dropout;
}

static void add_head(builder *parts, const blueprint *design) {
    architecture *shape = parts->shape;
    shape->head.scale = design->logit_scale > 0 ? design->logit_scale : 1;
    shape->head.cap = design->logit_cap;
    shape->head.norm = add_norm(parts, design->names.head_norm, design->width);
    shape->head.project_out =
        add_projection(parts, design->names.project_out, design->width, design->token_width, false);
    shape->head.weight =
        design->tied ? shape->embedding.tokens
                     : add_matrix(parts, "lm_head", design->vocabulary, design->token_width);
}

// A scaled rotary embedding may lengthen the context.
static void add_rotaries(builder *parts, blueprint *design, const fields *config) {
    architecture *shape = parts->shape;
    for (int i = 0; i < design->rotary_count; i++) {
        rotary_table table = {0};
        rotary_read(&table, &design->rotaries[i], config, design->head_size, &shape->context);
        if (table.frequencies)
            design->turns[i] = (rotary_embedding){
                table.pairs, table.scale,
                add_constants(parts, table.frequencies, (int64_t)2 * table.pairs),
                design->layout.adjacent_pairs};
        if (!i)
            shape->long_after = table.long_after;
        free(table.frequencies);
    }
}

static void add_parts(builder *parts, const family *kind, const blueprint *design) {
    parts->shape->overflows_f16 = design->overflows_f16;
    add_embedding(parts, design);
    if (design->add_before_layers)
        design->add_before_layers(parts, design);
    for (int layer = 0; layer < design->layers; layer++) {
        snprintf(parts->prefix, sizeof parts->prefix, "%s.%d.", design->names.layers, layer);
        kind->add_layer(parts, design, layer);
    }
    parts->prefix[0] = 0;
    add_head(parts, design);
}

// Fills in what the family left to be derived, and checks that the sizes fit together.
static void complete(blueprint *design, const fields *config) {
    if (!design->key_heads)
        design->key_heads = design->heads;
    if (!design->inner_width)
        design->inner_width = 4 * design->width;
    if (!design->token_width)
        design->token_width = design->width;
    if (design->embedding_scale == 0)
        design->embedding_scale = 1;
    if (design->attention_scale == 0)
        design->attention_scale = (float)(1 / sqrt(design->head_size));

    if (design->head_size < 1 || design->head_size > HEAD_SIZE_LIMIT)
        fields_reject(config, "num_attention_heads|n_head", OSP_ERROR_UNSUPPORTED,
                      "that makes heads of %d columns, and Overspill takes 1 to %d",
                      design->head_size, HEAD_SIZE_LIMIT);
    if (design->heads % design->key_heads)
        fields_reject(config, "num_key_value_heads", OSP_ERROR_INPUT,
                      "%d key heads do not divide %d heads", design->key_heads, design->heads);
}

static void refuse_foreign_features(const fields *config) {
    if (!fields_flag(config, "is_causal", true))
        fields_reject(config, "is_causal", OSP_ERROR_UNSUPPORTED,
                      "Overspill runs only causal models; run this one with transformers");
}

static const family *find_family(const fields *config, const char *model_type) {
    static const family *const families[] = {
        &bloom_family,       &deepseek_v3_family,    &gemma2_family,   &gemma3_family,
        &gemma4_family,      &gemma4_unified_family, &glm4_moe_family, &glm4_moe_lite_family,
        &gpt2_family,        &gpt_oss_family,        &granite_family,  &granitemoe_family,
        &llama_family,       &ministral_family,      &mistral_family,  &mixtral_family,
        &olmo2_family,       &olmo3_family,          &olmoe_family,    &opt_family,
        &phi3_family,        &qwen2_family,          &qwen3_family,    &qwen3_5_family,
        &qwen3_5_moe_family, &qwen3_moe_family,      &qwen4_family,    &qwen4_exp_family,
        &qwen4_moe_family,   &smollm3_family,
    };
    buffer known = {0};
    const family *found = NULL;
    for (size_t i = 0; i < sizeof families / sizeof(family *); i++) {
        buffer_format(&known, "%s%s", i ? ", " : "", families[i]->model_type);
        if (strcmp(model_type, families[i]->model_type) == 0)
            found = families[i];
    }
    if (!found)
        fields_reject(config, "model_type", *model_type ? OSP_ERROR_UNSUPPORTED : OSP_ERROR_INPUT,
                      "run this one through overspill.torch, which takes any PyTorch model; the "
                      "engine has the families %s",
                      buffer_text(&known));
    buffer_free(&known);
    return found;
}

static void check_text_type(const wrapper *outer, const fields *whole, const fields *text) {
    if (!text->object)
        fields_reject(whole, "text_config", OSP_ERROR_INPUT, "it must describe the text model");
    if (strcmp(fields_text(text, "model_type", outer->text_type), outer->text_type) != 0)
        fields_reject(text, "model_type", OSP_ERROR_UNSUPPORTED,
                      "the engine runs a %s only with a %s inside; run this one through "
                      "overspill.torch, which takes any PyTorch model",
                      outer->model_type, outer->text_type);
}

static dtype read_type(const fields *config, dtype fallback) {
    dtype type = dtype_named(NAMED_IN_CONFIG, fields_text(config, "dtype|torch_dtype", ""));
    return dtype_is_compute_type(type) ? type : fallback;
}

bool architecture_read(architecture *self, json_object *config, osp_error *error) {
    return architecture_read_for(self, config, (weight_layout){0}, error);
}

bool architecture_read_for(architecture *self, json_object *config, weight_layout layout,
                           osp_error *error) {
    *self = (architecture){0};
    const fields whole = fields_begin(config, error);
    const char *model_type = fields_text(&whole, "model_type", "");
    const wrapper *outer = wrapper_find(model_type);
    const fields text = outer ? fields_child(&whole, "text_config") : whole;
    if (outer && outer->names_text_type)
        check_text_type(outer, &whole, &text);
    const family *kind = find_family(&whole, outer ? outer->text_type : model_type);
    if (!kind)
        return false;

    blueprint design = *kind->defaults;
    refuse_foreign_features(&whole);
    self->quantization =
        quantization_config_read(fields_is_set(&whole, "quantization_config") ? &whole : &text);
    kind->read(&design, &text);
    if (!design.full_head_size)
        refuse_if_set(&text, "per_layer_config", "settings for single layers in this family");
    if (outer && !outer->loads_as_text)
        design.tied = outer->tied;
    design.tied = fields_flag(&whole, "tie_word_embeddings", design.tied);
    complete(&design, &text);
    const blueprint original = design;
    if (layout.ggml)
        ggml_adapt_design(&design, layout);

    self->family = kind->model_type;
    self->wrapper = outer;
    self->layers = design.layers;
    self->draft_layers = design.draft_layers;
    self->config_type = read_type(
        &whole,
        read_type(&text, dtype_is_quantized(self->quantization.type) ? DTYPE_BF16 : DTYPE_F32));
    self->context = design.context;
    self->width = design.width;
    self->vocabulary = design.vocabulary;
    self->norm = design.norm;
    self->balance_coefficient = design.balance_coefficient;
    builder parts = {self, .transposed = design.transposed, .branch_scale = design.branch_scale};
    add_rotaries(&parts, &design, &text);
    if (design.check)
        design.check(&design, &text);
    if (fields_ok(&whole))
        add_parts(&parts, kind, &design);
    if (!builder_finish(&parts, error) || !fields_ok(&whole)) {
        architecture_free(self);
        return false;
    }
    if (layout.ggml)
        ggml_note_forms(self, &original, layout);
    return true;
}
