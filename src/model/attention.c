// The middle of an attention block: norms of heads, rotation, and attending, either within the
// chunk's whole rows or through the KV cache.
#include "model/pass.h"

// The parts of [queries | keys | values].
typedef struct {
    matrix queries, keys, values, queries_and_keys, keys_and_values;
} parts;

static parts split(const block *which, matrix mixed) {
    int64_t queries = (int64_t)which->attention.heads * which->attention.head_size;
    int64_t keys = (int64_t)which->attention.key_heads * which->attention.head_size;
    return (parts){.queries = matrix_columns(mixed, 0, queries),
                   .keys = matrix_columns(mixed, queries, keys),
                   .values = matrix_columns(mixed, queries + keys, keys),
                   .queries_and_keys = matrix_columns(mixed, 0, queries + keys),
                   .keys_and_values = matrix_columns(mixed, queries, 2 * keys)};
}

static attention_form form_of(const pass *p, const block *which) {
    return (attention_form){
        .heads = which->attention.heads,
        .key_heads = which->attention.key_heads,
        .head_size = which->attention.head_size,
        .scale = which->attention.scale,
        .window = which->attention.window,
        .slopes = p->model->shape.slopes ? p->space->slopes : NULL,
        .dropout = dropout_at(p, which->attention.dropout, which->output.weight, DROP_ATTENTION),
        .places = p->space->places};
}

// Between a query, key and value for each head in turn, and all of each side by side.
static void regroup(pass *p, const block *which, matrix to, matrix from, bool interleave) {
    int64_t heads = which->attention.heads, size = which->attention.head_size;
    for (int64_t run = 0; run < 3 * heads; run++) {
        int64_t grouped = run % 3 * heads + run / 3;
        OP(p, convert, matrix_columns(to, (interleave ? run : grouped) * size, size),
           matrix_columns(from, (interleave ? grouped : run) * size, size));
    }
}

static void rotate(pass *p, const block *which, matrix queries_and_keys, bool inverse) {
    int index = which->attention.rotary;
    if (index < 0)
        return;
    const rotary_table *table = &p->model->shape.rotaries[index];
    OP(p, rotate, queries_and_keys, which->attention.head_size,
       matrix_dense(p->space->frequencies[index], DTYPE_F32, 2, table->pairs), table->scale,
       p->space->places, inverse);
}

// Spans wait here, with the pages that they hold, until there are enough for one call.
typedef struct {
    attention_form form;
    matrix sums, stats, queries;
    matrix gradient, d_out, out; // only in the backward pass
    int64_t spans, pages;
} attender;

static void attend_now(pass *p, attender *self) {
    if (self->spans && self->gradient.columns)
        OP(p, attend_backward, &self->form, self->gradient, self->d_out, self->out, self->stats,
           self->queries, p->space->spans, self->spans);
    else if (self->spans)
        OP(p, attend, &self->form, self->sums, self->stats, self->queries, p->space->spans,
           self->spans);
    for (int64_t i = 0; i < self->pages; i++)
        store_release(p->store, &p->space->kv, p->space->held_pages[i]);
    self->spans = self->pages = 0;
}

static void attend_soon(pass *p, attender *self, attention_span span) {
    p->space->spans[self->spans++] = span;
    if (self->spans == SPAN_LIMIT || self->pages == store_hold_limit(p->store, STATE_KV))
        attend_now(p, self);
}

static void attend_within_rows(pass *p, attender *self, parts own) {
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count) {
        int64_t count = p->chunk.rows[i].count;
        attend_soon(p, self,
                    (attention_span){.first_query = first,
                                     .queries = count,
                                     .keys = matrix_rows(own.keys, first, count),
                                     .values = matrix_rows(own.values, first, count)});
    }
    attend_now(p, self);
}

// A page as far as the row now reaches, with its share of the new keys and values written in.
static matrix page_acquire(pass *p, int64_t tile, int64_t page_position, const sequence *row,
                           matrix fresh) {
    int64_t kept = max64(row->position - page_position, 0);
    int64_t filled = min64(row->position + row->count - page_position, PAGE_TOKENS);
    if (kept >= filled)
        return store_acquire(p->store, &p->space->kv, tile, ACCESS_READ);
    matrix page = store_fill(p->store, &p->space->kv, tile, kept, filled);
    OP(p, convert, matrix_rows(page, kept, filled - kept),
       matrix_rows(fresh, page_position + kept - row->position, filled - kept));
    return page;
}

static void attend_through_cache(pass *p, attender *self, int layer, parts own) {
    int64_t columns = own.keys.columns;
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count) {
        const sequence *row = &p->chunk.rows[i];
        matrix fresh = matrix_rows(own.keys_and_values, first, row->count);
        int64_t oldest = self->form.window ? max64(row->position - self->form.window + 1, 0) : 0;
        for (int64_t at = round_down(oldest, PAGE_TOKENS); at < row->position + row->count;
             at += PAGE_TOKENS) {
            int64_t tile = row->pages[at / PAGE_TOKENS] * p->space->attention_blocks + layer;
            matrix page = page_acquire(p, tile, at, row, fresh);
            p->space->held_pages[self->pages++] = tile;
            attend_soon(p, self,
                        (attention_span){.first_query = first,
                                         .queries = row->count,
                                         .query_position = row->position,
                                         .key_position = at,
                                         .keys = matrix_columns(page, 0, columns),
                                         .values = matrix_columns(page, columns, columns)});
        }
    }
    attend_now(p, self);
}

void attention_forward(pass *p, int index, const record *saved) {
    const block *which = &p->model->shape.blocks[index];
    if (which->attention.interleaved) {
        matrix copy = per_token(p, p->space->block.wide, p->compute, saved->mixed.columns);
        OP(p, convert, copy, saved->mixed);
        regroup(p, which, saved->mixed, copy, false);
    }
    parts own = split(which, saved->mixed);
    if (saved->raw.columns) {
        parts raw = split(which, saved->raw);
        OP(p, convert, saved->raw, own.queries_and_keys);
        normalize(p, which->attention.query_norm, own.queries, raw.queries);
        normalize(p, which->attention.key_norm, own.keys, raw.keys);
    }
    rotate(p, which, own.queries_and_keys, false);

    attender forward = {.form = form_of(p, which),
                        .sums = per_token(p, p->space->block.wide, DTYPE_F32, own.queries.columns),
                        .stats = saved->stats,
                        .queries = own.queries};
    OP(p, attend_begin, forward.sums, saved->stats);
    if (p->chunk.rows[0].pages)
        attend_through_cache(p, &forward, which->attention.index, own);
    else
        attend_within_rows(p, &forward, own);
    OP(p, attend_end, &forward.form, saved->inner, forward.sums, saved->stats);
}

void attention_backward(pass *p, int index, const record *saved, matrix d_inner) {
    const block *which = &p->model->shape.blocks[index];
    parts own = split(which, saved->mixed);
    attender backward = {.form = form_of(p, which),
                         .stats = saved->stats,
                         .queries = own.queries,
                         .gradient =
                             per_token(p, p->space->block.wide, DTYPE_F32, saved->mixed.columns),
                         .d_out = per_token(p, p->space->block.inner, p->compute, d_inner.columns),
                         .out = saved->inner};
    OP(p, convert, backward.d_out, d_inner); // which frees the wide buffer
    attend_within_rows(p, &backward, own);

    parts gradient = split(which, backward.gradient);
    rotate(p, which, gradient.queries_and_keys, true);
    if (saved->raw.columns) {
        parts raw = split(which, saved->raw);
        normalize_backward(p, which->attention.query_norm, gradient.queries, raw.queries);
        normalize_backward(p, which->attention.key_norm, gradient.keys, raw.keys);
    }
    if (which->attention.interleaved)
        regroup(p, which, saved->mixed, backward.gradient, true);
    else
        OP(p, convert, saved->mixed, backward.gradient);
}
