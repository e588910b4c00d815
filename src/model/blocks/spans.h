// What the kinds of attention share: walking a chunk's rows, or their pages of the KV cache, and
// handing the back end spans of keys.
#pragma once

#include "model/blocks/block.h"

// The row's page that starts at `position`, after adding its share of `fresh`, which has a row for
// each of the row's tokens in this pass. Without `fresh`, the page is only read.
matrix page_acquire(pass *p, tensor *cache, const sequence *row, int64_t position, matrix fresh);

// Spans wait here, with the pages that they hold, until there are enough for one call.
typedef struct {
    attention_span *spans;
    int64_t *held_pages;
    int64_t span_count, page_count;
} span_queue;

span_queue span_queue_carve(block_room *room);

// The operands of the back end's ops, with a row for each token of the chunk.
typedef struct {
    attention_form form;
    span_queue queue;
    matrix queries, keys, values, stats;
    matrix sums;                           // forward
    matrix gradient, d_attended, attended; // backward

    // In generation. A page's rows are like those of `cached`, which starts with the keys and has
    // the values from `value_column` on.
    tensor *cache;
    matrix cached;
    int64_t value_column;
    bool borrows; // the cache is another block's, which has filled it
} attention_operands;

// The op `attend` for the whole chunk, or `attend_backward` if there is a gradient. In generation,
// the chunk's tokens join the cache.
void attend_chunk(pass *p, attention_operands *all);
