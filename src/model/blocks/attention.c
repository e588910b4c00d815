// Causal attention: within the chunk's whole rows, or in generation through the KV cache.
#include "model/blocks/attention.h"

#include <math.h>

enum { SPAN_LIMIT = 512 }; // in one call of the op

static int64_t query_columns(const attention_design *design) {
    return (int64_t)design->heads * design->head_size;
}

static int64_t key_columns(const attention_design *design) {
    return (int64_t)design->key_heads * design->head_size;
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

static void declare(block *base, builder *parts, const void *given) {
    attention *self = (attention *)base;
    const attention_design *design = given;
    const int64_t width = parts->shape->width;
    const int64_t queries = query_columns(design), keys = key_columns(design);
    self->design = *design;
    self->inputs = add_joined_projection(parts, design->names.inputs, width,
                                         (int64_t[]){queries, keys, keys}, 3, design->input_bias);
    self->query_norm = add_norm(parts, design->names.query_norm,
                                design->norms_span_heads ? queries : design->head_size);
    self->key_norm = add_norm(parts, design->names.key_norm,
                              design->norms_span_heads ? keys : design->head_size);
    self->output = add_projection(parts, design->names.output, queries, width, design->output_bias);
    if (design->alibi)
        self->slopes = add_slopes(parts, design->heads);
}

typedef struct {
    // Saved.
    matrix projected;    // [queries | keys | values], in the end normalized and turned
    matrix unnormalized; // [queries | keys], if heads have norms
    matrix attended, stats;
    // Scratch.
    float *sums; // whatever has to be summed in f32, one thing after another
    matrix d_attended;
    float *norm_sums;
    attention_span *spans;
    int64_t *held_pages;
} buffers;

static buffers take_buffers(const attention *self, block_room *room) {
    const attention_design *design = &self->design;
    const int64_t queries = query_columns(design), all = self->inputs.outputs;
    const bool normalizes = self->query_norm.weight != NO_PARAMETER;
    const int64_t summed = room->training || design->interleaved
                               ? all
                               : max64(queries, joined_sum_columns(room->model, &self->inputs));
    buffers own = {0};
    own.projected = room_saved(room, room->compute, all);
    own.attended = room_saved(room, room->compute, queries);
    own.stats = room_saved(room, DTYPE_F32, (int64_t)2 * design->heads);
    if (normalizes)
        own.unnormalized = room_saved(room, room->compute, queries + key_columns(design));
    own.sums = room_scratch(room, DTYPE_F32, summed).data;
    if (room->training)
        own.d_attended = room_scratch(room, room->compute, queries);
    if (room->training && normalizes)
        own.norm_sums = room_scratch(room, DTYPE_F32, (int64_t)2 * design->heads).data;
    own.spans = ARENA_ARRAY(&room->host_scratch, attention_span, SPAN_LIMIT);
    own.held_pages = ARENA_ARRAY(&room->host_scratch, int64_t, SPAN_LIMIT);
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const attention *)base, room);
}

// [keys | values] of each token.
static page_shape cache_page(const block *base, dtype compute) {
    return (page_shape){compute, PAGE_TOKENS, 2 * key_columns(&((const attention *)base)->design)};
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

static void rotate(pass *p, const attention_design *design, matrix queries_and_keys, bool inverse) {
    const rotary_embedding *rotary = &design->rotary;
    if (rotary->pairs)
        OP(p, rotate, queries_and_keys, design->head_size,
           matrix_dense(p->space->constants + rotary->frequencies, DTYPE_F32, 2, rotary->pairs),
           rotary->scale, p->space->places, inverse);
}

// ---- Attending

// Spans wait here, with the pages that they hold, until there are enough for one call.
typedef struct {
    attention_form form;
    const buffers *own;
    heads parts;
    matrix sums;     // forward: of the values
    matrix gradient; // backward: of `projected`
    tensor *cache;
    int64_t spans, pages;
} span_queue;

static span_queue span_queue_begin(const pass *p, const attention *self, const buffers *own) {
    const attention_design *design = &self->design;
    const attention_form form = {
        .heads = design->heads,
        .key_heads = design->key_heads,
        .head_size = design->head_size,
        .scale = design->scale,
        .window = design->window,
        .slopes = design->alibi ? p->space->constants + self->slopes : NULL,
        .dropout = dropout_at(p, design->dropout, self->output.weight, DROP_ATTENTION),
        .places = p->space->places};
    return (span_queue){.form = form, .own = own, .parts = split(design, own->projected)};
}

static void attend_now(pass *p, span_queue *queue) {
    const buffers *own = queue->own;
    if (queue->spans && queue->gradient.columns)
        OP(p, attend_backward, &queue->form, queue->gradient, own->d_attended, own->attended,
           own->stats, queue->parts.queries, own->spans, queue->spans);
    else if (queue->spans)
        OP(p, attend, &queue->form, queue->sums, own->stats, queue->parts.queries, own->spans,
           queue->spans);
    for (int64_t i = 0; i < queue->pages; i++)
        store_release(p->store, queue->cache, own->held_pages[i]);
    queue->spans = queue->pages = 0;
}

static void attend_soon(pass *p, span_queue *queue, attention_span span) {
    queue->own->spans[queue->spans++] = span;
    if (queue->spans == SPAN_LIMIT || queue->pages == store_hold_limit(p->store, STATE_KV))
        attend_now(p, queue);
}

static void attend_within_rows(pass *p, span_queue *queue) {
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count) {
        int64_t count = p->chunk.rows[i].count;
        attend_soon(p, queue,
                    (attention_span){.first_query = first,
                                     .queries = count,
                                     .keys = matrix_rows(queue->parts.keys, first, count),
                                     .values = matrix_rows(queue->parts.values, first, count)});
    }
    attend_now(p, queue);
}

// The row's page that starts at `position`, with its share of the `fresh` keys and values in it.
static matrix page_acquire(pass *p, span_queue *queue, const sequence *row, int64_t position,
                           matrix fresh) {
    const int64_t index = row->pages[position / PAGE_TOKENS];
    const int64_t kept = max64(row->position - position, 0);
    const int64_t filled = min64(row->position + row->count - position, PAGE_TOKENS);
    queue->own->held_pages[queue->pages++] = index;
    if (kept >= filled)
        return store_acquire(p->store, queue->cache, index, ACCESS_READ);
    matrix page = store_fill(p->store, queue->cache, index, kept, filled);
    OP(p, convert, matrix_rows(page, kept, filled - kept),
       matrix_rows(fresh, position + kept - row->position, filled - kept));
    return page;
}

static void attend_through_cache(pass *p, span_queue *queue) {
    const int64_t columns = queue->parts.keys.columns, window = queue->form.window;
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count) {
        const sequence *row = &p->chunk.rows[i];
        matrix fresh = matrix_rows(queue->parts.keys_and_values, first, row->count);
        int64_t oldest = window ? max64(row->position - window + 1, 0) : 0;
        for (int64_t at = round_down(oldest, PAGE_TOKENS); at < row->position + row->count;
             at += PAGE_TOKENS) {
            matrix page = page_acquire(p, queue, row, at, fresh);
            attend_soon(p, queue,
                        (attention_span){.first_query = first,
                                         .queries = row->count,
                                         .query_position = row->position,
                                         .key_position = at,
                                         .keys = matrix_columns(page, 0, columns),
                                         .values = matrix_columns(page, columns, columns)});
        }
    }
    attend_now(p, queue);
}

// ---- The two passes

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const attention *self = (const attention *)base;
    const attention_design *design = &self->design;
    const buffers own = take_buffers(self, &room);
    span_queue queue = span_queue_begin(p, self, &own);
    project_joined(p, &self->inputs, own.projected, x, own.sums);
    if (design->interleaved) {
        matrix copy = per_token(p, own.sums, p->compute, own.projected.columns);
        OP(p, convert, copy, own.projected);
        regroup(p, design, own.projected, copy, false);
    }
    if (own.unnormalized.columns) {
        heads before = split(design, own.unnormalized);
        OP(p, convert, own.unnormalized, queue.parts.queries_and_keys);
        normalize(p, self->query_norm, queue.parts.queries, before.queries);
        normalize(p, self->key_norm, queue.parts.keys, before.keys);
    }
    rotate(p, design, queue.parts.queries_and_keys, false);

    queue.sums = per_token(p, own.sums, DTYPE_F32, own.attended.columns);
    queue.cache = room.cache;
    OP(p, attend_begin, queue.sums, own.stats);
    (p->chunk.rows[0].pages ? attend_through_cache : attend_within_rows)(p, &queue);
    OP(p, attend_end, &queue.form, own.attended, queue.sums, own.stats);
    if (y.columns)
        project(p, self->output, y, own.attended);
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const attention *self = (const attention *)base;
    const attention_design *design = &self->design;
    const buffers own = take_buffers(self, &room);
    matrix d_attended = per_token(p, own.sums, DTYPE_F32, own.attended.columns);
    project_backward(p, self->output, d_attended, false, dy, own.attended);
    OP(p, convert, own.d_attended, d_attended);

    span_queue queue = span_queue_begin(p, self, &own);
    queue.gradient = per_token(p, own.sums, DTYPE_F32, own.projected.columns);
    attend_within_rows(p, &queue);
    heads gradient = split(design, queue.gradient);
    rotate(p, design, gradient.queries_and_keys, true);
    if (own.unnormalized.columns) {
        heads before = split(design, own.unnormalized);
        normalize_runs_backward(p, self->query_norm, gradient.queries, before.queries,
                                own.norm_sums);
        normalize_runs_backward(p, self->key_norm, gradient.keys, before.keys, own.norm_sums);
    }

    matrix d_projected = own.projected, x = dy; // each takes the place of what is used up
    if (design->interleaved)
        regroup(p, design, d_projected, queue.gradient, true);
    else
        OP(p, convert, d_projected, queue.gradient);
    block_input(p, base, &room, x);
    project_joined_backward(p, &self->inputs, dx, d_projected, x);
}

const block_kind attention_kind = {.bytes = sizeof(attention),
                                   .declare = declare,
                                   .carve = carve,
                                   .cache_page = cache_page,
                                   .token_weights = all_block_weights,
                                   .forward = forward,
                                   .backward = backward};
