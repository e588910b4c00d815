#include "model/blocks/ngram_layer.h"

#include "model/weights.h"

#include <math.h>

typedef struct {
    block base;
    ngram_layer_design design;
    int64_t columns; // of all streams
    joined_projection inputs;
    int key_norm, query_norm, norm, convolution;
} ngram_layer;

// ---- Parameters and memory

static void declare(block *base, builder *parts, const void *given) {
    ngram_layer *self = (ngram_layer *)base;
    const ngram_layer_design *design = given;
    const ngram_layer_names *names = &design->names;
    architecture *shape = parts->shape;
    self->design = *design;
    self->columns = design->streams.count * shape->width;
    self->inputs = add_joined_projection(parts, names->inputs, design->columns,
                                         (int64_t[]){self->columns, shape->width}, 2, false);
    // Trainer tells norms by their names, and misses these.
    parameter_shape vector = {.rows = 1, .columns = self->columns, .vector = true, .decayed = true};
    self->key_norm = add_parameter(parts, names->key_norm, vector);
    self->query_norm = add_parameter(parts, names->query_norm, vector);
    self->norm = add_parameter(parts, names->norm, vector);
    vector.taps = design->taps;
    vector.columns *= design->taps;
    self->convolution = add_parameter(parts, names->convolution, vector);
    shape->passed_columns = max64(shape->passed_columns, design->column + design->columns);
    shape->cpu_only = "the n-gram layer";
}

// How many tokens back the convolution looks.
static int64_t reach(const ngram_layer *self) {
    return (int64_t)(self->design.taps - 1) * self->design.dilation;
}

// A row keeps the convolution's inputs of that many certain tokens, and those of its draft tokens.
static int64_t state_bytes(const block *base, dtype compute) {
    const ngram_layer *self = (const ngram_layer *)base;
    (void)compute;
    return (reach(self) + DRAFT_LIMIT) * self->columns * (int64_t)sizeof(float);
}

// All are f32 but the first and the last.
typedef struct {
    stream_buffers streams;
    // Saved.
    matrix looked_up;
    matrix projected, key, value; // and its parts
    // Scratch.
    matrix keys, queries; // normalized
    matrix dots, gates, d_gates;
    matrix gated, normalized;
    matrix flat_taps, taps, d_taps; // as stored, and with a row for each tap
    matrix recent;                  // generation: a row's earlier inputs, and then its new ones
    matrix d_projected;
} buffers;

static buffers take_buffers(const ngram_layer *self, block_room *room) {
    const int64_t columns = self->columns, count = self->design.streams.count;
    const bool generates = room->model->job.kind == JOB_GENERATE;
    buffers own = {.streams = streams_carve(self->design.streams, room)};
    own.looked_up = room_kept(room, room->compute, self->design.columns);
    own.projected = room_saved(room, DTYPE_F32, self->inputs.outputs);
    own.key = matrix_columns(own.projected, 0, columns);
    own.value = matrix_columns(own.projected, columns, columns / count);
    own.keys = room_scratch(room, DTYPE_F32, columns);
    own.queries = room_scratch(room, DTYPE_F32, columns);
    own.dots = room_scratch(room, DTYPE_F32, count);
    own.gates = room_scratch(room, DTYPE_F32, count);
    own.gated = room->training ? room_scratch(room, DTYPE_F32, columns) : own.keys;
    own.normalized = room->training ? room_scratch(room, DTYPE_F32, columns) : own.queries;
    own.flat_taps = room_rows(room, DTYPE_F32, columns, self->design.taps);
    own.taps = room_rows(room, DTYPE_F32, self->design.taps, columns);
    if (generates)
        own.recent = room_rows(room, DTYPE_F32, reach(self) + DRAFT_LIMIT + room->tokens, columns);
    if (room->training) {
        own.d_gates = room_scratch(room, DTYPE_F32, count);
        own.d_taps = room_rows(room, DTYPE_F32, self->design.taps, columns);
        own.d_projected = room_scratch(room, room->compute, self->inputs.outputs);
    }
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const ngram_layer *)base, room);
}

// ---- The convolution. Tokens that are `dilation` apart form a sequence of their own.

static matrix state_acquire(pass *p, tensor *cache, int64_t index, tile_access access,
                            matrix like) {
    return matrix_dense(store_acquire(p->store, cache, index, access).data, DTYPE_F32, like.rows,
                        like.columns);
}

// Keeps what the tokens from the `certain`th of `inputs` on need, and the rest of `inputs`.
static void keep_recent(pass *p, const ngram_layer *self, tensor *cache, int64_t index,
                        matrix inputs, int64_t certain) {
    const int64_t first = max64(certain - reach(self), 0);
    const matrix kept = matrix_rows(inputs, first, inputs.rows - first);
    OP(p, convert, state_acquire(p, cache, index, ACCESS_REPLACE, kept), kept);
    store_release(p->store, cache, index);
}

// A row's `fresh` inputs after its earlier ones. It brings the row's state up to date.
static matrix through_cache(pass *p, const ngram_layer *self, const buffers *own, tensor *cache,
                            const sequence *row, matrix fresh) {
    const recurrence *state = &row->recurrence;
    const int64_t start = max64(state->position - reach(self), 0);
    const matrix earlier = matrix_rows(own->recent, 0, row->position - start);
    const matrix all = matrix_rows(own->recent, 0, earlier.rows + fresh.rows);
    if (earlier.rows) {
        OP(p, convert, earlier, state_acquire(p, cache, state->source, ACCESS_READ, earlier));
        store_release(p->store, cache, state->source);
    }
    OP(p, convert, matrix_rows(all, earlier.rows, fresh.rows), fresh);
    if (state->snapshot_position) {
        const int64_t certain = state->snapshot_position - start;
        keep_recent(p, self, cache, state->snapshot, matrix_rows(all, 0, certain), certain);
    }
    keep_recent(p, self, cache, state->index, all, min64(row->length - start, all.rows));
    return all;
}

static void convolve_rows(pass *p, const ngram_layer *self, const buffers *own, tensor *cache,
                          matrix convolved) {
    const int64_t step = self->design.dilation;
    vector_fetch(p, self->convolution, own->flat_taps);
    OP(p, transpose, own->taps, own->flat_taps);
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count) {
        const sequence *row = &p->chunk.rows[i];
        const matrix y = matrix_rows(convolved, first, row->count);
        matrix x = matrix_rows(own->normalized, first, row->count);
        if (row->pages)
            x = through_cache(p, self, own, cache, row, x);
        for (int64_t token = 0; token < min64(step, y.rows); token++)
            OP(p, convolve, matrix_every(y, token, step),
               matrix_every(x, (x.rows - y.rows + token) % step, step), own->taps);
    }
}

// Turns `normalized` into its gradient.
static void convolve_rows_backward(pass *p, const ngram_layer *self, const buffers *own,
                                   matrix d_convolved) {
    const int64_t step = self->design.dilation;
    const matrix d_taps = parameter_at(p, self->convolution)->trainable ? own->d_taps : NO_MATRIX;
    vector_gradient_fetch(p, self->convolution, own->flat_taps);
    OP(p, transpose, own->d_taps, own->flat_taps);
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count) {
        const int64_t count = p->chunk.rows[i].count;
        for (int64_t token = 0; token < min64(step, count); token++)
            OP(p, convolve_backward,
               matrix_every(matrix_rows(own->normalized, first, count), token, step),
               matrix_every(matrix_rows(d_convolved, first, count), token, step), own->taps,
               d_taps);
    }
    OP(p, transpose, own->flat_taps, own->d_taps);
    vector_gradient_store(p, self->convolution, own->flat_taps);
}

// ---- The two passes

static float dot_scale(const buffers *own) {
    return (float)(1 / sqrt((double)own->value.columns));
}

// From what is saved, up to the convolution's output, which it leaves in streams.wide.
static void gate_and_convolve(pass *p, const ngram_layer *self, const buffers *own, tensor *cache) {
    normalize_streams(p, self->key_norm, own->keys, own->key);
    normalize_streams(p, self->query_norm, own->queries, own->streams.joined);
    OP(p, dot_runs, own->dots, own->keys, own->queries);
    OP(p, scale, own->dots, own->dots, dot_scale(own));
    OP(p, activate, ACTIVATION_ROOT_SIGMOID, own->gates, own->dots);
    weigh_into_runs(p, own->gated, own->value, own->gates);
    normalize_streams(p, self->norm, own->normalized, own->gated);
    convolve_rows(p, self, own, cache, own->streams.wide);
}

static matrix own_columns(const ngram_layer *self, const block_room *room) {
    return matrix_columns(room->passed, self->design.column, self->design.columns);
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const ngram_layer *self = (const ngram_layer *)base;
    const buffers own = take_buffers(self, &room);
    (void)x; // the streams take it in f32
    if (!room.again) {
        streams_join(p, self->design.streams, &own.streams, &room);
        OP(p, convert, own.looked_up, own_columns(self, &room));
    }
    project_joined(p, &self->inputs, own.projected, own.looked_up, NULL);
    if (room.again)
        return;
    gate_and_convolve(p, self, &own, room.cache);
    OP(p, activate, ACTIVATION_SILU, own.normalized, own.streams.wide);
    OP(p, add, own.gated, own.gated, own.normalized);
    OP(p, add, own.streams.passed, own.streams.passed, own.gated);
    OP(p, zero, y);
}

// From d_gates to the key's part of d_projected. It adds to the streams' gradient.
static void gates_backward(pass *p, const ngram_layer *self, const buffers *own) {
    const matrix d_dots = own->dots, d_keys = own->queries, d_queries = own->keys; // in place
    OP(p, activate_backward, ACTIVATION_ROOT_SIGMOID, d_dots, own->d_gates, own->dots);
    OP(p, scale, d_dots, d_dots, dot_scale(own));
    OP(p, scale_runs, d_keys, own->queries, d_dots);
    OP(p, scale_runs, d_queries, own->keys, d_dots);
    normalize_streams_backward(p, self->query_norm, d_queries, own->streams.joined);
    OP(p, add, own->streams.passed, own->streams.passed, d_queries);
    normalize_streams_backward(p, self->key_norm, d_keys, own->key);
    OP(p, convert, matrix_columns(own->d_projected, 0, d_keys.columns), d_keys);
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const ngram_layer *self = (const ngram_layer *)base;
    const buffers own = take_buffers(self, &room);
    const matrix convolved = own.streams.wide, d_gated = own.normalized, d_value = dx;
    (void)dy;
    gate_and_convolve(p, self, &own, NULL);
    OP(p, activate_backward, ACTIVATION_SILU, convolved, own.streams.passed, convolved);
    convolve_rows_backward(p, self, &own, convolved);
    normalize_streams_backward(p, self->norm, d_gated, own.gated);
    OP(p, add, d_gated, d_gated, own.streams.passed);
    weigh_into_runs_backward(p, d_value, own.d_gates, d_gated, own.value, own.gates, d_gated);
    OP(p, convert, matrix_columns(own.d_projected, self->columns, d_value.columns), d_value);
    gates_backward(p, self, &own);
    project_joined_backward(p, &self->inputs, own_columns(self, &room), own.d_projected,
                            own.looked_up);
    streams_join_backward(p, &own.streams, &room, dx);
}

const block_kind ngram_layer_kind = {.bytes = sizeof(ngram_layer),
                                     .declare = declare,
                                     .carve = carve,
                                     .state_bytes = state_bytes,
                                     .token_weights = all_block_weights,
                                     .forward = forward,
                                     .backward = backward};
