// All that a placed model has besides its parameters. sizing/ fills it in.
//
// Buffers are in the back end's memory unless named `host`. Those of a chunk have a row for each of
// its tokens, with the columns given in brackets.
#pragma once

#include "model/model.h"

// Consecutive sequences that go through a block together.
typedef struct {
    const sequence *rows;
    int64_t count, tokens;
    int64_t scored; // tokens that go through the head
} chunk;

typedef struct {
    tensor activations; // training: a tile for each chunk
    tensor cache;       // generation: a tile for each page, or each recurrent state
} block_tensors;

// LoRA's, in layers.c.
typedef struct {
    void *low, *d_low; // [rank] in the compute type: between the two factors
    float *low_sums;   // [rank]
    void *dropped;     // [inputs] in the compute type: the input after dropout
    float *d_dropped;  // [inputs]
} adapter_buffers;

// Of head.c, with a row for each scored token of a group of chunks.
typedef struct {
    void *hidden, *d_logits; // in the compute type
    float *d_hidden, *d_hidden_run, *logits;
    loss_state *states, *host_states;
    int32_t *targets;
} head_buffers;

// Of embedding.c, for the rows of a table that a chunk looks up. Each is [table's columns].
typedef struct {
    void *values, *other;                   // room for f32
    void *low_half, *moments[2], *gradient; // in training, to update those rows on the side
} table_buffers;

typedef enum {
    TABLE_TOKENS,
    TABLE_POSITIONS,
    TABLE_LAYER_INPUTS,
    TABLE_NGRAMS, // the first of those
    TABLES = TABLE_NGRAMS + NGRAM_TABLE_LIMIT
} table_kind;

// The distinct rows of a table that a whole pass looks up, in rising order.
typedef struct {
    int32_t *host_rows;
    int64_t count;
} row_list;

// The parts of a gradient's squared norm. Rows of a table are added to after they were counted.
typedef struct {
    double counted, taken_back, counted_again;
} square_sums;

// Of experts/balance.c. Each array is in host memory, with an item for each expert and one more.
typedef struct {
    int64_t experts;                 // 0 without that loss
    double *choices, *probabilities; // summed over this process's tokens, whose number comes last
    double *d_probabilities, *spare;
} router_balance;

typedef struct workspace {
    const struct parallelism *parallelism;
    struct exchange *exchange; // its state, if it has any
    arena device_memory, host_memory;
    buffer placed; // pointers to all the tensors that the job uses

    tensor stream; // a tile for each chunk
    tensor logits; // if they are kept: a tile for each run of head_logit_columns ids
    block_tensors *blocks;
    int64_t kv_pages, recurrent_states;

    // How a pass is divided.
    chunk *chunks;
    int64_t chunk_count, chunk_limit;
    int64_t *head_groups; // the first chunk of each, and the end
    int64_t head_tokens;  // the most in a group
    bool one_head_group;  // always
    row_list looked_up[TABLES];

    // For any stage.
    void *operand;       // [stream] in the compute type: what the next product reads
    void *spare_operand; // the same, for a model whose tokens are not as wide as its stream
    float *branch;       // [stream]
    float *norm_sums;    // [2]
    token_place *places, *host_places;
    const chunk *with_places; // the chunk that those are of, if a GPU has them
    int32_t *index, *host_index, *host_rows;
    float *host_logits;   // to generate on a GPU: the head's, pinned, and filled by one copy
    float *constants;     // the architecture's
    square_sums *squares; // for each parameter
    adapter_buffers adapter;
    router_balance balance;

    // A stage uses this as a block, as the head or for tables, so all three lie in it.
    arena scratch, host_scratch;
    head_buffers head;
    table_buffers table;
} workspace;
