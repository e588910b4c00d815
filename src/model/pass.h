// What the stages of a pass share.
#pragma once

#include "base/sizes.h"
#include "model/model.h"

enum {
    LOGIT_COLUMNS = 512, // of the vocabulary, in use at once while computing a loss
    SPAN_LIMIT = 512,    // in one call of attention
    IDLE_TOKENS = 2,
};

// What a rank runs while others have more chunks. It has no target, and so adds only zeros.
extern const sequence idle_row;

// Consecutive sequences that go through a block together.
typedef struct {
    const sequence *rows;
    int64_t count, tokens;
    int64_t scored; // tokens that go through the head
} chunk;

// All memory of a placement besides the store's. A token's share of each buffer is in brackets.
typedef struct workspace {
    arena device_memory, host_memory;
    buffer placed; // of tensor pointers

    tensor stream;       // a tile for each chunk
    tensor *activations; // for each block; a tile for each chunk
    tensor logits;       // if they are kept: a tile for each run of LOGIT_COLUMNS ids
    tensor kv;           // a tile for each page of each attention block
    int64_t chunk_limit, head_tokens, kv_pages, attention_blocks;
    bool one_head_group;
    struct exchange *exchange; // NULL without other ranks
    bool in_step;              // with them

    // The back end's memory.
    void *narrow, *spare_narrow; // [stream] in the compute type
    float *branch;               // [stream]
    float *norm_sums;
    token_place *places;
    int32_t *index;
    float *frequencies[2], *slopes;
    double *squares; // three for each parameter: of its gradient, of rows removed, of rows added
    void *low, *low_gradient, *dropped; // LoRA: [rank] twice and [inputs], in the compute type
    float *low_sums, *dropped_gradient;
    // The groups below overlap each other.
    struct {
        float *wide;  // [any projection's outputs that must be summed in f32]
        void *inner;  // [the output projection's inputs] in the compute type
        void *record; // when it is not kept
    } block;
    struct {
        void *hidden, *d_logits; // compute type
        float *d_hidden, *d_hidden_run, *logits;
        loss_state *states;
        int32_t *targets;
    } head;
    struct {
        float *weight, *other, *moments[2], *gradient; // each [table columns] of any type
        void *rest;
    } table;
    float *transfer;

    // Host memory.
    token_place *host_places;
    int32_t *host_index, *host_rows;
    int32_t *looked_up[2]; // the step's distinct token ids, and positions
    int64_t rows_used[2];
    loss_state *host_states;
    attention_span *spans;
    int64_t *held_pages;
    chunk *chunks;
    int64_t *head_groups; // the first chunk of each, and the end
    float *host_transfer;
    int64_t transfer_elements;
} workspace;

typedef struct {
    model *model;
    workspace *space;
    store *store;
    backend *device; // the idle one in a rehearsal, and after a failure
    dtype compute;
    turn turn;
    bool training;

    chunk chunk;
    int64_t chunk_index;
    bool first, last; // among the stages that add to the same gradients
} pass;

static inline bool is_running(const pass *p) {
    return p->turn == TURN_RUN;
}

#define OP(p, name, ...) (p)->device->ops.name((p)->device, __VA_ARGS__)

static inline parameter *parameter_at(const pass *p, int index) {
    return index == NO_PARAMETER ? NULL : &p->model->parameters[index];
}

static inline dtype rest_type(const model *self) {
    return self->split_type == DTYPE_F16 ? DTYPE_F32 : DTYPE_BF16;
}

// A buffer as one row for each token of the chunk.
static inline matrix per_token(const pass *p, void *data, dtype type, int64_t columns) {
    return matrix_dense(data, type, p->chunk.tokens, columns);
}

static inline int64_t projection_outputs(const model *self, projection which) {
    const parameter_shape *shape = &self->parameters[which.weight].shape;
    return which.transposed ? shape->columns : shape->rows;
}

static inline int64_t projection_inputs(const model *self, projection which) {
    const parameter_shape *shape = &self->parameters[which.weight].shape;
    return which.transposed ? shape->rows : shape->columns;
}

// Dropout sites: each use of random numbers has its own.
static inline dropout_form dropout_at(const pass *p, float probability, int weight, int use) {
    return (dropout_form){p->training ? probability : 0, (uint64_t)weight * 4 + (uint64_t)use};
}

enum { DROP_OUTPUT, DROP_ATTENTION, DROP_ADAPTER };

// ---- model.c ----

// A tensor with a row for each of a parameter's, or this rank's shard of one.
tensor new_state(model *self, const parameter *owner, state_kind kind, dtype type, int64_t columns);

// ---- passes.c ----

pass pass_begin(model *self);
// Makes a chunk the current one.
void pass_enter_chunk(pass *p, int64_t index);
matrix stream_acquire(pass *p, tile_access access);
void stream_release(pass *p);
void drop(pass *p, dropout_form form, matrix x);

// ---- parameters.c ----

static inline int64_t parameter_tiles(const parameter *self) {
    if (self->is_quantized)
        return tensor_tiles(&self->quantized);
    return tensor_tiles(self->source.rows ? &self->source : &self->weight);
}

// Where the tiles are that have had the pending update.
tensor *updated_value(const model *owner, parameter *self);
// That, or its quantized form.
tensor *multiplied_tensor(const model *owner, const parameter *self);
// A tile's current value. Within a pass, a parameter's tiles are first asked for in order.
matrix weight_acquire(pass *p, parameter *self, int64_t index);
void weight_release(pass *p, parameter *self, int64_t index);
void apply_update(pass *p, parameter *self, int64_t index);
void finish_update(model *self);
// The current value of some rows, listed in rising order, in the workspace's table buffers.
matrix look_up_rows(pass *p, parameter *self, const int32_t *rows, int64_t count);
master master_acquire(pass *p, parameter *self, int64_t index, tile_access access);
void master_release(pass *p, parameter *self, int64_t index);

// A whole f32 gradient carries its own sums from stage to stage.
static inline bool needs_accumulator(const parameter *self) {
    return self->gradient.type != DTYPE_F32 || self->gradient.shard.ranks;
}

// Where this stage's share of a gradient tile goes. If p->first it holds nothing yet; it is f32
// unless this is the only stage. Releasing it in the last stage rounds it and counts its squares.
matrix gradient_acquire(pass *p, parameter *self, int64_t index);
void gradient_release(pass *p, parameter *self, int64_t index, matrix sums);
// The same for a vector, to be added to in every stage. Absent for one that is absent or frozen.
matrix vector_gradient_acquire(pass *p, parameter *self);
void vector_gradient_release(pass *p, parameter *self, matrix sums);
double *squares_of(const pass *p, const parameter *self);

// ---- layers.c ----

// Whether the outputs have to be f32, since they are summed in several parts.
bool projection_sums_in_parts(const model *self, projection which);
void project(pass *p, projection which, matrix y, matrix x);
// dx is f32, and is added to if `accumulate`.
void project_backward(pass *p, projection which, matrix dx, bool accumulate, matrix dy, matrix x);
// Without a norm, these only convert, and do nothing.
void normalize(pass *p, normalizer which, matrix y, matrix x);
void normalize_backward(pass *p, normalizer which, matrix gradient, matrix x);

// ---- block.c ----

// What a block's backward pass needs of its forward pass.
typedef struct {
    matrix input;  // f32
    matrix mixed;  // the input projections' outputs
    matrix raw;    // attention: queries and keys before their norms
    matrix inner;  // attention: its output
    matrix stats;  // attention
    matrix branch; // f32, before the branch norm
    matrix sum;    // f32, before the sum norm
} record;

typedef enum { RECORD_INPUT = 1, RECORD_REST = 2 } record_parts;

int64_t block_mixed_columns(const model *self, const block *which);
int64_t record_bytes(const model *self, const block *which, int64_t tokens, unsigned parts);
void block_forward(pass *p, int index);
void block_backward(pass *p, int index);

// ---- attention.c ----

// From saved->mixed, as projected, to saved->inner.
void attention_forward(pass *p, int index, const record *saved);
// From the f32 gradient of saved->inner to that of the projections' outputs, in saved->mixed.
void attention_backward(pass *p, int index, const record *saved, matrix d_inner);

// ---- embedding.c ----

typedef enum { TABLE_TOKENS, TABLE_POSITIONS } table_kind;

parameter *table_of(const model *self, table_kind kind);
int32_t table_row(const model *self, table_kind kind, const sequence *row, int32_t token);
// Whether it is only ever read a few rows at a time.
bool is_lookup_only(const model *self, const parameter *which);
void embedding_forward(pass *p);
// Updates the `part`th of `parts` shares of those tables' tiles, and clears their gradients.
void embedding_sweep(pass *p, int64_t part, int64_t parts);
// Each takes the chunk's stream gradient back to where one table was added in.
void embedding_backward_to_positions(pass *p);
void embedding_backward_to_tokens(pass *p);
// The distinct rows of a table that some sequences look up, in rising order.
int64_t table_rows_used(const model *self, table_kind kind, const sequence *rows, int64_t count,
                        int32_t *used);
// Adds to the gradients of the `part`th chunk's worth of the step's rows, from all chunks' streams.
void table_backward(pass *p, table_kind kind, int64_t part, int64_t chunks);

// ---- head.c ----

int64_t head_scored_tokens(const sequence *row);
void head_logits(pass *p);
// The loss of chunks [first, end), which is added to *loss. In training each chunk's stream then
// becomes its gradient.
void head_loss(pass *p, int64_t first, int64_t end, int64_t chunks, float scale, double *loss);

// ---- workspace.c ----

// Carves the buffers for model->job and model->geometry, or counts them if the arenas are unmapped.
void workspace_carve(workspace *self, const model *owner);
void workspace_upload_constants(workspace *self, const model *owner);
void workspace_free(model *owner);
