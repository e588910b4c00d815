// What a config.json describes: parameters, and a stack of blocks over a residual stream. A family
// fills this in; nothing else knows one family from another.
#pragma once

#include "backend/backend.h"

struct json_object;

// Parameters are named by their index in architecture.parameters.
enum { NO_PARAMETER = -1, PARAMETER_NAME_BYTES = 128 };

typedef struct {
    char name[PARAMETER_NAME_BYTES]; // as transformers' causal language model names it
    int64_t rows, columns;
    bool vector;  // one row, stored with one dimension
    bool decayed; // Trainer applies weight decay to it
} parameter_shape;

typedef struct {
    int weight, bias;
    bool transposed; // the weight is [inputs, outputs], as in GPT-2
} projection;

typedef struct {
    int weight, bias; // no weight: no norm
} normalizer;

typedef struct {
    int pairs;          // of a head's columns that turn
    float scale;        // of the sines and cosines
    float *frequencies; // [2, pairs]: for short rows, and for rows longer than long_after
    int64_t long_after; // 0 where length makes no difference
} rotary_table;

typedef enum { BLOCK_ATTENTION, BLOCK_MLP } block_kind;

// stream += dropout(branch_norm(output(mix(inputs(input_norm(stream))))))
// stream = sum_norm(stream)
typedef struct {
    block_kind kind;
    normalizer input_norm, branch_norm, sum_norm;
    // Their outputs lie side by side: [queries | keys | values], [gate | up] or [up].
    projection inputs[3];
    int input_count;
    projection output;
    float dropout;

    struct {
        int index; // among the attention blocks
        int heads, key_heads, head_size;
        float scale, dropout;
        int window;       // as in attention_form
        int rotary;       // index in architecture.rotaries, or -1
        bool interleaved; // the input projection gives query, key, value for each head in turn
        normalizer query_norm, key_norm; // of each head, before it turns
    } attention;

    struct {
        activation function;
        bool gated;
    } mlp;
} block;

typedef struct architecture {
    const char *family;
    int64_t width; // of the stream
    int64_t vocabulary;
    int64_t context;   // most positions in a row
    dtype config_type; // what the config says of the weights; f32 if silent
    norm_form norm;

    // stream = dropout(norm(widen(scale * tokens[id]) + positions[position + position_offset]))
    struct {
        int tokens, positions, position_offset;
        int32_t padding_id; // its row gets no gradient from being looked up; or -1
        float scale, dropout;
        projection widen;
        normalizer norm;
    } embedding;

    // logits = narrow(norm(stream)) weight'. A tied head has the weight embedding.tokens.
    struct {
        normalizer norm;
        projection narrow;
        int weight;
    } head;

    block *blocks;
    int block_count;
    parameter_shape *parameters; // in the order of a forward pass
    int parameter_count;
    rotary_table rotaries[2];
    int rotary_count;
    float *slopes; // ALiBi, one for each head; or NULL
} architecture;

// Refuses, by name, whatever in the config would make transformers compute something else.
bool architecture_read(architecture *self, struct json_object *config, osp_error *error);
void architecture_free(architecture *self);
