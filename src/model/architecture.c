// Finds a config's family, and lays out the parameters and blocks that its blueprint calls for.
#include "model/families/family.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

// At most: 2 for each of a block's 4 projections and 5 norms; 10 outside the blocks.
enum { BLOCK_PARAMETERS = 18, OUTER_PARAMETERS = 10 };

typedef struct {
    architecture *model;
    const blueprint *design;
    char prefix[64]; // of the modules being added
} builder;

// No rows makes a vector.
static int add_parameter(builder *self, const char *module, const char *kind, int64_t rows,
                         int64_t columns) {
    if (!module)
        return NO_PARAMETER;
    parameter_shape *shape = &self->model->parameters[self->model->parameter_count];
    // Trainer exempts biases and norms from decay, and these are all the vectors there are.
    *shape = (parameter_shape){
        .rows = rows ? rows : 1, .columns = columns, .vector = !rows, .decayed = rows > 0};
    snprintf(shape->name, sizeof shape->name, "%s%s.%s", self->prefix, module, kind);
    return self->model->parameter_count++;
}

static normalizer add_norm(builder *self, const char *module, int64_t width) {
    const int weight = add_parameter(self, module, "weight", 0, width);
    const char *biased = self->design->norm.centered ? module : NULL;
    return (normalizer){weight, add_parameter(self, biased, "bias", 0, width)};
}

static projection add_projection(builder *self, const char *module, int64_t inputs, int64_t outputs,
                                 bool biased) {
    const bool transposed = self->design->transposed;
    const int weight = add_parameter(self, module, "weight", transposed ? inputs : outputs,
                                     transposed ? outputs : inputs);
    const int bias = add_parameter(self, biased ? module : NULL, "bias", 0, outputs);
    return (projection){weight, bias, transposed};
}

// A block's way in. Where it has one projection for several parts, that gives them all.
static block *open_block(builder *self, const block_names *names, const int64_t part_widths[3],
                         bool biased) {
    const int64_t width = self->design->width;
    const int64_t whole = part_widths[0] + part_widths[1] + part_widths[2];
    block *added = &self->model->blocks[self->model->block_count++];
    added->input_norm = add_norm(self, names->input_norm, width);
    for (int i = 0; i < 3; i++) {
        const int64_t outputs = names->inputs[1] ? part_widths[i] : whole;
        added->inputs[i] = add_projection(self, names->inputs[i], width, outputs, biased);
        added->input_count += names->inputs[i] != NULL;
    }
    added->attention.query_norm = add_norm(self, names->query_norm, self->design->head_size);
    added->attention.key_norm = add_norm(self, names->key_norm, self->design->head_size);
    added->attention.rotary = -1;
    return added;
}

static void close_block(builder *self, block *added, const block_names *names, int64_t mixed_width,
                        bool biased) {
    const int64_t width = self->design->width;
    added->output = add_projection(self, names->output, mixed_width, width, biased);
    added->branch_norm = add_norm(self, names->branch_norm, width);
    added->sum_norm = add_norm(self, names->sum_norm, width);
    added->dropout = self->design->branch_dropout;
}

static void add_attention(builder *self, int layer) {
    const blueprint *design = self->design;
    const block_names *names = &design->names.attention;
    const int64_t queries = (int64_t)design->heads * design->head_size;
    const int64_t keys = (int64_t)design->key_heads * design->head_size;
    block *added =
        open_block(self, names, (int64_t[]){queries, keys, keys}, design->query_key_value_bias);
    close_block(self, added, names, queries, design->attention_output_bias);

    const bool sliding = design->sliding[layer];
    added->kind = BLOCK_ATTENTION;
    added->attention.index = layer;
    added->attention.heads = design->heads;
    added->attention.key_heads = design->key_heads;
    added->attention.head_size = design->head_size;
    added->attention.scale =
        design->attention_scale / (float)(design->scaled_by_depth ? layer + 1 : 1);
    added->attention.dropout = design->attention_dropout;
    added->attention.window = sliding ? design->window : 0;
    added->attention.interleaved = design->interleaved;
    if (design->rotary_count)
        added->attention.rotary = sliding ? design->rotary_count - 1 : 0;
}

static void add_mlp(builder *self) {
    const blueprint *design = self->design;
    const int64_t inner = design->inner_width;
    block *added = open_block(self, &design->names.mlp,
                              (int64_t[]){inner, design->gated ? inner : 0, 0}, design->mlp_bias);
    close_block(self, added, &design->names.mlp, inner, design->mlp_bias);
    added->kind = BLOCK_MLP;
    added->mlp.function = design->function;
    added->mlp.gated = design->gated;
}

static void add_embedding(builder *self) {
    architecture *model = self->model;
    const blueprint *design = self->design;
    const module_names *names = &design->names;
    model->embedding.tokens =
        add_parameter(self, names->tokens, "weight", design->vocabulary, design->token_width);
    model->embedding.widen =
        add_projection(self, names->widen, design->token_width, design->width, false);
    model->embedding.positions = add_parameter(
        self, names->positions, "weight", design->context + design->position_offset, design->width);
    model->embedding.norm = add_norm(self, names->embedding_norm, design->width);
    model->embedding.position_offset = design->position_offset;
    model->embedding.padding_id = design->padded ? design->padding_id : -1;
    model->embedding.scale = design->embedding_scale;
    model->embedding.dropout = design->embedding_dropout;
}

static void add_head(builder *self) {
    architecture *model = self->model;
    const blueprint *design = self->design;
    model->head.norm = add_norm(self, design->names.head_norm, design->width);
    model->head.narrow =
        add_projection(self, design->names.narrow, design->width, design->token_width, false);
    model->head.weight = design->tied ? model->embedding.tokens
                                      : add_parameter(self, "lm_head", "weight", design->vocabulary,
                                                      design->token_width);
}

// A geometric series for a power of two of the heads; the rest fall between its terms.
static void fill_slopes(float *slopes, int heads) {
    const int whole = 1 << ilogb(heads);
    for (int head = 0; head < heads; head++)
        slopes[head] = head < whole
                           ? powf((float)exp2(-8.0 / whole), (float)(head + 1))
                           : powf((float)exp2(-4.0 / whole), (float)(2 * (head - whole) + 1));
}

static bool build(architecture *model, const blueprint *design, osp_error *error) {
    const size_t blocks = 2 * (size_t)design->layers;
    const size_t most_parameters = blocks * BLOCK_PARAMETERS + OUTER_PARAMETERS;
    model->blocks = calloc(blocks, sizeof *model->blocks);
    model->parameters = calloc(most_parameters, sizeof *model->parameters);
    model->slopes = design->alibi ? calloc(design->heads, sizeof *model->slopes) : NULL;
    if (!model->blocks || !model->parameters || (design->alibi && !model->slopes))
        return FAIL_MEMORY(error);

    model->width = design->width;
    model->vocabulary = design->vocabulary;
    model->norm = design->norm;
    if (design->alibi)
        fill_slopes(model->slopes, design->heads);

    builder outer = {.model = model, .design = design}, inner = outer;
    add_embedding(&outer);
    for (int layer = 0; layer < design->layers; layer++) {
        snprintf(inner.prefix, sizeof inner.prefix, "%s.%d.", design->names.layers, layer);
        add_attention(&inner, layer);
        add_mlp(&inner);
    }
    add_head(&outer);
    assert((size_t)model->parameter_count <= most_parameters);
    return true;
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
    if (fields_is_set(config, "quantization_config"))
        fields_reject(config, "quantization_config", OSP_ERROR_UNSUPPORTED,
                      "Overspill does not read quantized folders; use the original model");
    if (!fields_flag(config, "is_causal", true))
        fields_reject(config, "is_causal", OSP_ERROR_UNSUPPORTED,
                      "Overspill runs only causal models; run this one with transformers");
    refuse_if_set(config, "per_layer_config", "settings for single layers");
}

static const family *find_family(const fields *config, const char *model_type) {
    static const family *const families[] = {
        &bloom_family, &gemma3_family, &gpt2_family,  &llama_family, &mistral_family,
        &opt_family,   &phi3_family,   &qwen2_family, &qwen3_family,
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
                      "Overspill runs the families %s; choose a model of one of these",
                      buffer_text(&known));
    buffer_free(&known);
    return found;
}

static dtype read_type(const fields *config, dtype fallback) {
    const char *name = fields_text(config, "dtype|torch_dtype", "");
    return strcmp(name, "bfloat16") == 0  ? DTYPE_BF16
           : strcmp(name, "float16") == 0 ? DTYPE_F16
           : strcmp(name, "float32") == 0 ? DTYPE_F32
                                          : fallback;
}

bool architecture_read(architecture *self, json_object *config, osp_error *error) {
    *self = (architecture){0};
    const fields whole = fields_begin(config, error);
    const char *model_type = fields_text(&whole, "model_type", "");
    const bool multimodal = strcmp(model_type, "gemma3") == 0;
    const fields text = multimodal ? fields_child(&whole, "text_config") : whole;
    const family *kind = multimodal ? &gemma3_family : find_family(&whole, model_type);
    if (!kind)
        return false;

    blueprint design = *kind->defaults;
    refuse_foreign_features(&whole);
    kind->read(&design, &text);
    design.tied = fields_flag(&whole, "tie_word_embeddings", design.tied);
    complete(&design, &text);

    self->family = kind->model_type;
    self->config_type = read_type(&whole, read_type(&text, DTYPE_F32));
    self->context = design.context;
    self->rotary_count = design.rotary_count;
    for (int i = 0; i < design.rotary_count; i++)
        rotary_read(&self->rotaries[i], &design.rotaries[i], &text, design.head_size,
                    &self->context);
    if (fields_ok(&whole) && build(self, &design, error))
        return true;
    architecture_free(self);
    return false;
}

void architecture_free(architecture *self) {
    for (int i = 0; i < self->rotary_count; i++)
        free(self->rotaries[i].frequencies);
    free(self->slopes);
    free(self->parameters);
    free(self->blocks);
    *self = (architecture){0};
}
