// What a config.json describes: parameters, and a stack of blocks over a residual stream. A family
// fills this in; nothing else knows one family from another.
#pragma once

#include "backend/backend.h"
#include "model/families/wrappers.h"
#include "model/ngram_hash.h"
#include "model/stored_form.h"

struct json_object;

// Parameters are named by their index in architecture.parameters.
enum { NO_PARAMETER = -1, PARAMETER_NAME_BYTES = 128 };

typedef struct parameter_shape {
    char name[PARAMETER_NAME_BYTES]; // as transformers' causal language model names it
    int64_t rows, columns;
    // If it is stored with three dimensions, the first; the rows count the first two.
    int64_t leading;
    bool vector;     // one row, stored with one dimension
    int taps;        // or a convolution's, which is stored as [columns / taps, 1, taps]
    bool decayed;    // Trainer applies weight decay to it
    bool transposed; // a weight that is stored as [inputs, outputs], as in GPT-2
    bool bare;     // a matrix that is no Linear's weight, such as a router's: LoRA's modules never
                   // name it, and it is not quantized
    bool exact;    // a Linear's weight that is not quantized either
    bool in_f32;   // whatever the model's type: it is never rounded, nor divided among ranks
    bool constant; // a buffer, or a parameter that gets no gradient: it is never trained
    // A bank stacks the same weight of so many experts, each of which is so many matrices, such as
    // gate and up. Both are 0 for any other parameter.
    int experts, expert_sections;
    int64_t part_rows; // of a table that its files hold in parts: in each but the last; or 0
    stored_form stored;
} parameter_shape;

// The rows of one matrix of a bank, or of one part of a table; 0 for any other parameter.
static inline int64_t shape_section_rows(const parameter_shape *self) {
    return self->experts ? self->rows / self->experts / self->expert_sections : self->part_rows;
}

// y = x weight' + bias. Either index may be NO_PARAMETER.
typedef struct {
    int weight, bias;
} projection;

typedef struct {
    int weight, bias; // no weight: no norm
} normalizer;

// A residual block. Only `f` depends on its kind:
//
//   stream += dropout(branch_scale * branch_norm(f(input_norm(stream))))
//   stream = sum_scale * sum_norm(stream)
//
// Without a skip, the first is `=`. Each kind has a struct of its own, which starts with this one.
typedef struct {
    const struct block_kind *kind;
    int first_parameter, end_parameter; // all of the block's lie between these
    normalizer input_norm, branch_norm, sum_norm;
    int sum_scale; // a constant parameter of one element
    float branch_scale, dropout;
    bool skipless;   // it then has no sum_norm
    int last_weight; // its index keeps the block's dropout apart from that of others
} block;

// What config.json says of quantized weights.
typedef struct {
    dtype type;                    // FP8 or MXFP4; any compute type if none are quantized
    int block_rows, block_columns; // FP8's weights that share a scale; 0 if it does not say
} quantization_config;

typedef struct architecture {
    const char *family;
    const wrapper *wrapper; // NULL unless the model is multimodal
    // The files may hold so many more layers after the last, which draft tokens and are not run.
    int layers, draft_layers;
    int64_t width; // of the stream
    // The stream has so many more columns, in which a block passes values to later ones. On the way
    // back they hold the gradients of those, which start from zero.
    int64_t passed_columns;
    int64_t vocabulary;
    int64_t context;    // most positions in a row
    int64_t long_after; // longer rows turn by other rotary frequencies; 0 if none do
    dtype config_type;  // what the config says of the weights; f32 if silent
    quantization_config quantization;
    norm_form norm;
    bool overflows_f16;   // its published weights give activations beyond 65,504
    const char *cpu_only; // the name of what has no CUDA kernel; or NULL

    // stream = dropout(norm(project_in(scale * tokens[id]) + positions[at])), where `at` is the
    // token's position plus position_offset.
    struct {
        int tokens, positions, position_offset;
        int32_t padding_id; // its row gets no gradient from being looked up; or -1
        float scale, dropout;
        projection project_in;
        normalizer norm;
        // The first passed columns = layer_input_scale * layer_inputs[id]
        int layer_inputs;
        float layer_input_scale;
        ngram_hash ngrams[NGRAM_TABLE_LIMIT];
    } embedding;

    // logits = soft_cap(scale * project_out(norm(stream)) weight'). A tied head has the weight
    // embedding.tokens.
    struct {
        normalizer norm;
        projection project_out;
        int weight;
        float scale, cap; // a cap of 0 is none
    } head;

    // Of a mixture: the most experts in a block, and the weight of the routers' balancing loss.
    int experts;
    float balance_coefficient;

    block **blocks;
    int block_count;
    parameter_shape *parameters; // in the order of a forward pass
    int parameter_count;
    float *constants; // that blocks compute with, such as rotary frequencies
    int64_t constant_count;
} architecture;

// How a model's files hold its weights. All false is as transformers does.
typedef struct {
    bool ggml;           // as llama.cpp's converter leaves them, which may also mean that:
    bool adjacent_pairs; // the rows of queries and keys that turn together are neighbors
    bool split_latents;  // kv_b_proj is in two parts
} weight_layout;

// Refuses, by name, whatever in the config would make transformers compute something else.
bool architecture_read(architecture *self, struct json_object *config, osp_error *error);
bool architecture_read_for(architecture *self, struct json_object *config, weight_layout layout,
                           osp_error *error);
void architecture_free(architecture *self);
