// Causal attention: within the chunk's whole rows, or in generation through the KV cache.
#include "model/blocks/attention.h"

#include "model/blocks/spans.h"
#include "model/weights.h"

#include <math.h>

static int64_t query_columns(const attention_design *design) {
    return (int64_t)design->heads * design->head_size;
}

static int64_t key_columns(const attention_design *design) {
    return (int64_t)design->key_heads * design->head_size;
}

static int64_t gate_columns(const attention_design *design) {
    return design->gated ? query_columns(design) : 0;
}

// ---- Parameters and memory

// A geometric series for a power of two of the heads; the rest fall between its terms.
static int64_t add_slopes(builder *parts, int heads) {
    float slopes[HEAD_LIMIT];
    const int whole = 1 << ilogb(heads);
    for (int head = 0; head < heads; head++)
        slopes[head] = head < whole
                           ? powf((float)exp2(-8.0 / whole), (float)(head + 1))
                           : powf((float)exp2(-4.0 / whole), (float)(2 * (head - whole) + 1));
    return add_constants(parts, slopes, heads);
}

static int64_t add_ones(builder *parts, int count) {
    float ones[HEAD_SIZE_LIMIT];
    for (int i = 0; i < count; i++)
        ones[i] = 1;
    return add_constants(parts, ones, count);
}

static void declare(block *base, builder *parts, const void *given) {
    attention *self = (attention *)base;
    const attention_design *design = given;
    const int64_t width = parts->shape->width;
    const int64_t queries = query_columns(design), keys = key_columns(design);
    const bool borrows = design->sharing.borrows;
    const int projected = borrows ? 1 : design->keys_are_values ? 2 : 3;
    self->design = *design;
    self->inputs = add_joined_projection(parts, design->names.inputs, width,
                                         (int64_t[]){gate_columns(design) + queries, keys, keys},
                                         projected, design->input_bias);
    self->query_norm = add_norm(parts, design->names.query_norm,
                                design->norms_span_heads ? queries : design->head_size);
    self->key_norm = add_norm(parts, borrows ? NULL : design->names.key_norm,
                              design->norms_span_heads ? keys : design->head_size);
    self->output = add_projection(parts, design->names.output, queries, width, design->output_bias);
    if (design->alibi)
        self->slopes = add_slopes(parts, design->heads);
    if (design->cap > 0)
        parts->shape->cpu_only = "soft-capped attention";
    if (design->normalizes_values)
        self->ones = add_ones(parts, design->head_size);
    self->sinks = add_parameter(
        parts, design->names.sinks,
        (parameter_shape){.rows = 1, .columns = design->heads, .vector = true, .decayed = true});
    if (design->sharing.lends)
        parts->shape->passed_columns =
            max64(parts->shape->passed_columns, design->sharing.column + 2 * keys);
}

typedef struct {
    // Saved.
    matrix inputs;       // [gates | projected]
    matrix projected;    // [queries | keys | values], in the end normalized and turned
    matrix unnormalized; // as much of that as has norms
    matrix borrowed;     // [keys | values], which `projected` then lacks
    matrix chosen;       // f32: each query's groups of keys
    matrix attended, stats;
    // Scratch.
    float *sums; // whatever has to be summed in f32, one thing after another
    matrix d_attended;
    matrix gates_and_attended, gated;
    float *norm_sums;
    span_queue queue;
} buffers;

static buffers take_buffers(const attention *self, block_room *room) {
    const attention_design *design = &self->design;
    const int64_t queries = query_columns(design), keys = key_columns(design);
    const int64_t all = queries + 2 * keys, projected = design->sharing.borrows ? queries : all;
    const bool normalizes = self->query_norm.weight != NO_PARAMETER;
    const int64_t gates = gate_columns(design);
    const int64_t summed = max64(room->training || design->interleaved ? all : queries,
                                 joined_sum_columns(room->model, &self->inputs));
    buffers own = {0};
    own.inputs = room_saved(room, room->compute, gates + projected);
    own.projected = matrix_columns(own.inputs, gates, projected);
    if (design->sharing.borrows)
        own.borrowed = room_kept(room, room->compute, 2 * keys);
    if (job_may_select(room->model, &design->selection))
        own.chosen = room_kept(room, DTYPE_F32, design->selection.groups);
    own.attended = room_saved(room, room->compute, queries);
    own.stats = room_saved(room, DTYPE_F32, (int64_t)2 * design->heads);
    if (normalizes)
        own.unnormalized =
            room_saved(room, room->compute,
                       min64(design->normalizes_values ? all : queries + keys, projected));
    own.sums = room_scratch(room, DTYPE_F32, summed).data;
    own.gates_and_attended = room_scratch(room, room->compute, 2 * gates);
    own.gated = room_scratch(room, room->compute, gates);
    if (room->training)
        own.d_attended = room_scratch(room, room->compute, queries);
    if (room->training && normalizes)
        own.norm_sums = room_scratch(room, DTYPE_F32, (int64_t)2 * design->heads).data;
    own.queue = span_queue_carve(room);
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const attention *)base, room);
}

// [keys | values] of each token.
static page_shape cache_page(const block *base, dtype compute) {
    const attention_design *design = &((const attention *)base)->design;
    return (page_shape){compute, design->sharing.borrows ? 0 : PAGE_TOKENS,
                        2 * key_columns(design)};
}

// ---- Heads

typedef struct {
    matrix queries, keys, values, queries_and_keys, keys_and_values;
} heads;

static heads split(const attention_design *design, matrix projected) {
    const int64_t queries = query_columns(design), keys = key_columns(design);
    return (heads){.queries = matrix_columns(projected, 0, queries),
                   .keys = matrix_columns(projected, queries, keys),
                   .values = matrix_columns(projected, queries + keys, keys),
                   .queries_and_keys = matrix_columns(projected, 0, queries + keys),
                   .keys_and_values = matrix_columns(projected, queries, 2 * keys)};
}

// Between a query, key and value for each head in turn, and all of each side by side.
static void regroup(pass *p, const attention_design *design, matrix to, matrix from,
                    bool interleave) {
    const int64_t count = design->heads, size = design->head_size;
    for (int64_t run = 0; run < 3 * count; run++) {
        int64_t grouped = run % 3 * count + run / 3;
        OP(p, convert, matrix_columns(to, (interleave ? run : grouped) * size, size),
           matrix_columns(from, (interleave ? grouped : run) * size, size));
    }
}

void rotate_at(pass *p, const rotary_embedding *rotary, matrix x, int head_size,
               const token_place *places, bool inverse) {
    if (rotary->pairs)
        OP(p, rotate, x, head_size,
           matrix_dense(p->space->constants + rotary->frequencies, DTYPE_F32, 2, rotary->pairs),
           rotary->scale, places,
           (inverse ? ROTATE_INVERSE : 0) | (rotary->adjacent ? ROTATE_INTERLEAVED : 0));
}

static void rotate(pass *p, const attention_design *design, matrix queries_and_keys, bool inverse) {
    rotate_at(p, &design->rotary, queries_and_keys, design->head_size, p->space->places, inverse);
}

// What a block that borrows has to turn: only its queries.
static matrix turned_columns(const attention_design *design, heads parts) {
    return design->sharing.borrows ? parts.queries : parts.queries_and_keys;
}

static matrix shared_columns(const attention_design *design, const block_room *room) {
    return matrix_columns(room->passed, design->sharing.column, 2 * key_columns(design));
}

static bool normalizes_values(const attention_design *design) {
    return design->normalizes_values && !design->sharing.borrows;
}

static matrix ones(const pass *p, const attention *self) {
    return matrix_dense(p->space->constants + self->ones, DTYPE_F32, 1, self->design.head_size);
}

static void normalize_heads(pass *p, const attention *self, const buffers *own) {
    const attention_design *design = &self->design;
    const heads before = split(design, own->unnormalized), after = split(design, own->projected);
    OP(p, convert, own->unnormalized, matrix_columns(own->projected, 0, own->unnormalized.columns));
    normalize(p, self->query_norm, after.queries, before.queries);
    if (!design->sharing.borrows)
        normalize(p, self->key_norm, after.keys, before.keys);
    if (normalizes_values(design))
        OP(p, norm, p->model->shape.norm, after.values, before.values, ones(p, self), NO_MATRIX);
}

static void normalize_heads_backward(pass *p, const attention *self, const buffers *own,
                                     heads gradient) {
    const heads before = split(&self->design, own->unnormalized);
    normalize_runs_backward(p, self->query_norm, gradient.queries, before.queries, own->norm_sums);
    normalize_runs_backward(p, self->key_norm, gradient.keys, before.keys, own->norm_sums);
    if (normalizes_values(&self->design))
        OP(p, norm_backward, p->model->shape.norm, gradient.values, before.values, ones(p, self),
           NO_MATRIX, NO_MATRIX, own->norm_sums);
}

// ---- The output gate

// Between a query and a gate for each head in turn, and [gates | queries].
static void regroup_gates(pass *p, const attention_design *design, const buffers *own,
                          bool interleave) {
    const int64_t count = design->heads, size = design->head_size;
    const matrix from = own->gates_and_attended;
    OP(p, convert, from, matrix_columns(own->inputs, 0, from.columns));
    for (int64_t run = 0; run < 2 * count; run++) {
        int64_t grouped = (run + 1) % 2 * count + run / 2;
        OP(p, convert, matrix_columns(own->inputs, (interleave ? run : grouped) * size, size),
           matrix_columns(from, (interleave ? grouped : run) * size, size));
    }
}

// What the output projection reads.
static matrix gate_attended(pass *p, const buffers *own) {
    const int64_t columns = own->gated.columns;
    if (!columns)
        return own->attended;
    OP(p, convert, matrix_columns(own->gates_and_attended, 0, columns),
       matrix_columns(own->inputs, 0, columns));
    OP(p, convert, matrix_columns(own->gates_and_attended, columns, columns), own->attended);
    OP(p, activate, ACTIVATION_SIGMOID, own->gated, own->gates_and_attended);
    return own->gated;
}

// Fills in d_attended. The gates' gradient takes their place.
static void output_backward(pass *p, const attention *self, const buffers *own, matrix dy) {
    const int64_t columns = own->attended.columns;
    matrix gradient = per_token(p, own->sums, DTYPE_F32, columns);
    project_backward(p, self->output, gradient, false, dy, gate_attended(p, own));
    if (self->design.gated) {
        const matrix both = own->gates_and_attended;
        OP(p, activate_backward, ACTIVATION_SIGMOID, both, gradient, both);
        OP(p, convert, matrix_columns(own->inputs, 0, columns), matrix_columns(both, 0, columns));
        gradient = matrix_columns(both, columns, columns);
    }
    OP(p, convert, own->d_attended, gradient);
}

// ---- Sinks

static void add_sinks(pass *p, const attention *self, const buffers *own) {
    parameter *sinks = parameter_at(p, self->sinks);
    if (!sinks)
        return;
    OP(p, attend_sinks, own->stats, weight_acquire(p, sinks, 0).codes);
    weight_release(p, sinks, 0);
}

static void sinks_backward(pass *p, const attention *self, const buffers *own) {
    parameter *sinks = parameter_at(p, self->sinks);
    if (!sinks || !sinks->trainable)
        return;
    const matrix terms = per_token(p, own->sums, DTYPE_F32, self->design.heads);
    OP(p, dot_runs, terms, own->d_attended, own->attended);
    OP(p, attend_sinks_backward, terms, own->stats, weight_acquire(p, sinks, 0).codes);
    weight_release(p, sinks, 0);
    const matrix sums = vector_gradient_acquire(p, sinks);
    OP(p, sum_rows, sums, terms);
    vector_gradient_release(p, sinks, sums);
}

// ---- The two passes

static attention_operands operands_of(const pass *p, const attention *self, const buffers *own) {
    const attention_design *design = &self->design;
    const attention_form form = {
        .heads = design->heads,
        .key_heads = design->key_heads,
        .head_size = design->head_size,
        .scale = design->scale,
        .window = design->window,
        .slopes = design->alibi ? p->space->constants + self->slopes : NULL,
        .dropout = dropout_at(p, design->dropout, self->output.weight, DROP_ATTENTION),
        .places = p->space->places,
        .cap = design->cap,
        .choice = {own->chosen.columns ? design->selection.group_size : 0, own->chosen}};
    const heads parts = split(design, own->projected);
    const matrix both = design->sharing.borrows ? own->borrowed : parts.keys_and_values;
    const int64_t keys = key_columns(design);
    return (attention_operands){.form = form,
                                .queue = own->queue,
                                .queries = parts.queries,
                                .keys = matrix_columns(both, 0, keys),
                                .values = matrix_columns(both, keys, keys),
                                .stats = own->stats,
                                .d_attended = own->d_attended,
                                .attended = own->attended,
                                .cached = both,
                                .value_column = keys,
                                .borrows = design->sharing.borrows};
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const attention *self = (const attention *)base;
    const attention_design *design = &self->design;
    const buffers own = take_buffers(self, &room);
    project_joined(p, &self->inputs, own.inputs, x, own.sums);
    if (design->gated)
        regroup_gates(p, design, &own, false);
    if (design->interleaved) {
        matrix copy = per_token(p, own.sums, p->compute, own.projected.columns);
        OP(p, convert, copy, own.projected);
        regroup(p, design, own.projected, copy, false);
    }
    attention_operands all = operands_of(p, self, &own);
    if (design->keys_are_values && !all.borrows)
        OP(p, convert, all.values, all.keys);
    if (own.unnormalized.columns)
        normalize_heads(p, self, &own);
    rotate(p, design, turned_columns(design, split(design, own.projected)), false);
    if (own.chosen.columns && !room.again)
        OP(p, convert, own.chosen,
           matrix_columns(room.passed, design->selection.column, own.chosen.columns));
    const bool passes = !room.again && !p->chunk.rows[0].pages;
    if (passes && design->sharing.lends)
        OP(p, convert, shared_columns(design, &room), all.cached);
    if (passes && all.borrows)
        OP(p, convert, own.borrowed, shared_columns(design, &room));

    all.sums = per_token(p, own.sums, DTYPE_F32, own.attended.columns);
    all.cache = all.borrows ? &p->space->blocks[design->sharing.lender].cache : room.cache;
    OP(p, attend_begin, all.sums, own.stats);
    add_sinks(p, self, &own);
    attend_chunk(p, &all);
    OP(p, attend_end, &all.form, own.attended, all.sums, own.stats);
    if (y.columns)
        project(p, self->output, y, gate_attended(p, &own));
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const attention *self = (const attention *)base;
    const attention_design *design = &self->design;
    const buffers own = take_buffers(self, &room);
    output_backward(p, self, &own, dy);
    sinks_backward(p, self, &own);

    attention_operands all = operands_of(p, self, &own);
    all.gradient = per_token(p, own.sums, DTYPE_F32, own.projected.columns + own.borrowed.columns);
    attend_chunk(p, &all);
    heads gradient = split(design, all.gradient);
    if (design->sharing.lends || all.borrows) {
        const matrix shared = shared_columns(design, &room);
        const matrix sum = all.borrows ? shared : gradient.keys_and_values;
        OP(p, add, sum, sum, all.borrows ? gradient.keys_and_values : shared);
    }
    rotate(p, design, turned_columns(design, gradient), true);
    if (own.unnormalized.columns)
        normalize_heads_backward(p, self, &own, gradient);
    if (design->keys_are_values && !all.borrows)
        OP(p, add, gradient.keys, gradient.keys, gradient.values);

    matrix d_projected = own.projected, x = dy; // each takes the place of what is used up
    if (design->interleaved)
        regroup(p, design, d_projected, all.gradient, true);
    else
        OP(p, convert, d_projected, matrix_columns(all.gradient, 0, d_projected.columns));
    if (design->gated)
        regroup_gates(p, design, &own, true);
    block_input(p, base, &room, x);
    project_joined_backward(p, &self->inputs, dx, own.inputs, x);
}

const block_kind attention_kind = {.bytes = sizeof(attention),
                                   .declare = declare,
                                   .carve = carve,
                                   .cache_page = cache_page,
                                   .token_weights = all_block_weights,
                                   .forward = forward,
                                   .backward = backward};
