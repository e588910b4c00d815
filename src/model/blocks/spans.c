#include "model/blocks/spans.h"

enum { SPAN_LIMIT = 512 }; // in one call of the op

span_queue span_queue_carve(block_room *room) {
    span_queue queue = {0};
    queue.spans = ARENA_ARRAY(&room->host_scratch, attention_span, SPAN_LIMIT);
    queue.held_pages = ARENA_ARRAY(&room->host_scratch, int64_t, SPAN_LIMIT);
    return queue;
}

static void attend_now(pass *p, attention_operands *all) {
    span_queue *queue = &all->queue;
    if (queue->span_count && all->gradient.columns)
        OP(p, attend_backward, &all->form, all->gradient, all->d_attended, all->attended,
           all->stats, all->queries, queue->spans, queue->span_count);
    else if (queue->span_count)
        OP(p, attend, &all->form, all->sums, all->stats, all->queries, queue->spans,
           queue->span_count);
    for (int64_t i = 0; i < queue->page_count; i++)
        store_release(p->store, all->cache, queue->held_pages[i]);
    queue->span_count = queue->page_count = 0;
}

static void attend_soon(pass *p, attention_operands *all, attention_span span) {
    span_queue *queue = &all->queue;
    queue->spans[queue->span_count++] = span;
    if (queue->span_count == SPAN_LIMIT ||
        queue->page_count == store_hold_limit(p->store, STATE_KV))
        attend_now(p, all);
}

static void attend_within_row(pass *p, attention_operands *all, const sequence *row,
                              int64_t first) {
    attend_soon(p, all,
                (attention_span){.first_query = first,
                                 .queries = row->count,
                                 .keys = matrix_rows(all->keys, first, row->count),
                                 .values = matrix_rows(all->values, first, row->count)});
}

matrix page_acquire(pass *p, tensor *cache, const sequence *row, int64_t position, matrix fresh) {
    const int64_t index = row->pages[position / PAGE_TOKENS];
    const int64_t kept = max64(row->position - position, 0);
    const int64_t filled = min64(row->position + row->count - position, PAGE_TOKENS);
    if (kept >= filled || !fresh.columns)
        return store_acquire(p->store, cache, index, ACCESS_READ);
    matrix page = store_fill(p->store, cache, index, kept, filled);
    OP(p, convert, matrix_rows(page, kept, filled - kept),
       matrix_rows(fresh, position + kept - row->position, filled - kept));
    return page;
}

static void attend_through_cache(pass *p, attention_operands *all, const sequence *row,
                                 int64_t first) {
    const int64_t window = all->form.window;
    const int64_t oldest = window ? max64(row->position - window + 1, 0) : 0;
    const matrix fresh = all->borrows ? NO_MATRIX : matrix_rows(all->cached, first, row->count);
    for (int64_t at = round_down(oldest, PAGE_TOKENS); at < row->position + row->count;
         at += PAGE_TOKENS) {
        const matrix page = page_acquire(p, all->cache, row, at, fresh);
        all->queue.held_pages[all->queue.page_count++] = row->pages[at / PAGE_TOKENS];
        attend_soon(p, all,
                    (attention_span){
                        .first_query = first,
                        .queries = row->count,
                        .query_position = row->position,
                        .key_position = at,
                        .keys = matrix_columns(page, 0, all->keys.columns),
                        .values = matrix_columns(page, all->value_column, all->values.columns)});
    }
}

void attend_chunk(pass *p, attention_operands *all) {
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count) {
        const sequence *row = &p->chunk.rows[i];
        (row->pages ? attend_through_cache : attend_within_row)(p, all, row, first);
    }
    attend_now(p, all);
}
