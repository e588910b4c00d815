// What the code of one stage works with.
#pragma once

#include "model/workspace.h"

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

pass pass_begin(model *self);
// Makes a chunk the current one.
void pass_enter_chunk(pass *p, int64_t index);

static inline bool is_running(const pass *p) {
    return p->turn == TURN_RUN;
}

#define OP(p, name, ...) (p)->device->ops.name((p)->device, __VA_ARGS__)

static inline parameter *parameter_at(const pass *p, int index) {
    return index == NO_PARAMETER ? NULL : &p->model->parameters[index];
}

// A buffer as one row for each token of the chunk.
static inline matrix per_token(const pass *p, void *data, dtype type, int64_t columns) {
    return matrix_dense(data, type, p->chunk.tokens, columns);
}

// Carves a buffer of a workspace, or counts it.
static inline void *take_elements(arena *memory, dtype type, int64_t elements) {
    return arena_take(memory, elements * dtype_bytes(type), CACHE_LINE_BYTES);
}

// The chunk's rows of the residual stream, or in the backward pass, of its gradient.
matrix stream_acquire(pass *p, tile_access access);
void stream_release(pass *p);

static inline matrix passed_columns(const pass *p, matrix stream) {
    return matrix_columns(stream, p->model->shape.width, p->model->shape.passed_columns);
}

// Each use of dropout has random numbers of its own, named by a weight's index and one of these.
enum { DROP_OUTPUT, DROP_ATTENTION, DROP_ADAPTER };

static inline dropout_form dropout_at(const pass *p, float probability, int weight, int use) {
    return (dropout_form){p->training ? probability : 0, (uint64_t)weight * 4 + (uint64_t)use};
}

void drop(pass *p, dropout_form form, matrix x);
