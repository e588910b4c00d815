// What attention's two directions share. The heads that use one key head meet the same keys, so
// each pair of a query and such a head is one line of a product: line = query * group + head.
// A chunk is some consecutive lines; it meets the keys one block at a time.
#pragma once

#include "backend/cpu/ops/bounds.h"
#include "backend/cpu/ops/matmul.h"

enum {
    CHUNK_LINES = 240,
    CHUNK_FLOATS = 32 * 1024, // the size of each array that holds one head for each line
    SCORE_FLOATS = CHUNK_LINES * ATTENTION_BLOCK,
    BLOCK_VECTORS = ATTENTION_BLOCK / LANES,
};

typedef struct {
    int64_t row, position; // of the query
    int64_t head;
    float *stats;
    uint64_t dropout_key;
} attention_line;

typedef struct {
    const attention_form *form;
    int64_t key_head, count;
    attention_line lines[CHUNK_LINES];
} attention_chunk;

// The lines of a chunk that see some of a block of keys.
typedef struct {
    int64_t first, count;
    int64_t key_position;
    matrix keys, values;
} attention_block;

_Static_assert(ATTENTION_BLOCK == 64, "a word has a bit for each key of a block");
#define ALL_KEYS UINT64_MAX

static int64_t group_size(const attention_form *form) {
    return form->heads / form->key_heads;
}

static int64_t most_chunk_lines(const attention_form *form) {
    const int64_t size = max64(form->head_size, attention_value_size(form));
    return min64(CHUNK_LINES, round_down(CHUNK_FLOATS / size, TILE_ROWS));
}

static void open_chunk(attention_chunk *chunk, const attention_form *form,
                       const attention_span *span, matrix stats, int64_t key_head, int64_t first,
                       int64_t count) {
    const int64_t group = group_size(form);
    chunk->form = form;
    chunk->key_head = key_head;
    chunk->count = count;
    for (int64_t i = 0; i < count; i++) {
        int64_t query = (first + i) / group, head = key_head * group + (first + i) % group;
        int64_t row = span->first_query + query;
        chunk->lines[i] = (attention_line){row, span->query_position + query, head,
                                           (float *)matrix_row(stats, row) + 2 * head, 0};
        if (form->dropout.probability > 0)
            chunk->lines[i].dropout_key = random_derive(
                random_derive(form->places[row].random_key, form->dropout.site), (uint64_t)head);
    }
}

INLINE row_view head_of(const attention_chunk *chunk, matrix whole, int64_t line, int64_t size) {
    return row_part(row_of(whole, chunk->lines[line].row), chunk->lines[line].head * size, size);
}

// Copies each line's head of `from` to `memory`, one after another.
static matrix gather_heads(const attention_chunk *chunk, float *memory, dtype type, matrix from) {
    matrix to = matrix_dense(memory, type, chunk->count, from.columns / chunk->form->heads);
    for (int64_t line = 0; line < chunk->count; line++)
        convert_row(row_of(to, line), head_of(chunk, from, line, to.columns));
    return to;
}

static void scatter_heads(const attention_chunk *chunk, matrix to, matrix from) {
    for (int64_t line = 0; line < chunk->count; line++)
        convert_row(head_of(chunk, to, line, from.columns), row_of(from, line));
}

// The type to gather heads in: bf16 if both operands are bf16 and the CPU multiplies pairs of it;
// otherwise f32, which a product reads fastest.
static dtype gathered_type(matrix heads, matrix partner) {
    return is_paired(heads.type) && partner.type == heads.type ? heads.type : DTYPE_F32;
}

static int64_t earliest_key(const attention_form *form, int64_t position) {
    return form->window ? max64(position - form->window + 1, 0) : 0;
}

// The rows of a span's keys, from the start of a block, that any line of the chunk sees.
static int64_t first_key_row(const attention_chunk *chunk, const attention_span *span) {
    int64_t earliest = earliest_key(chunk->form, chunk->lines[0].position);
    return max64(round_down(earliest, ATTENTION_BLOCK) - span->key_position, 0);
}

static int64_t end_key_row(const attention_chunk *chunk, const attention_span *span) {
    return min64(chunk->lines[chunk->count - 1].position + 1 - span->key_position, span->keys.rows);
}

// Which keys of the block at `key_position` a line's query has chosen, were it to see so far.
static uint64_t chosen_keys(const key_choice *choice, const attention_line *line,
                            int64_t key_position) {
    const int64_t size = choice->group_size, count = choice->groups.columns;
    const int64_t whole = (line->position + 1) / size, first = key_position / size;
    if (whole <= count)
        return ALL_KEYS;
    const float *groups = matrix_row(choice->groups, line->row);
    int64_t at = 0;
    for (int64_t end = count; at < end;) {
        const int64_t middle = (at + end) / 2;
        if ((int64_t)groups[middle] < first)
            at = middle + 1;
        else
            end = middle;
    }
    const int64_t unfinished = (whole - first) * size;
    uint64_t keys = unfinished < ATTENTION_BLOCK ? ALL_KEYS << max64(unfinished, 0) : 0;
    for (; at < count; at++) {
        const uint64_t key = (uint64_t)(((int64_t)groups[at] - first) * size);
        if (key >= ATTENTION_BLOCK)
            break;
        keys |= ALL_KEYS >> (ATTENTION_BLOCK - size) << key;
    }
    return keys;
}

static attention_block block_at(const attention_chunk *chunk, const attention_span *span,
                                int64_t key_row) {
    const int64_t size = chunk->form->head_size, value_size = attention_value_size(chunk->form);
    const int64_t keys = min64(ATTENTION_BLOCK, end_key_row(chunk, span) - key_row);
    const int64_t position = span->key_position + key_row;
    int64_t first = 0, end = chunk->count;
    while (chunk->lines[first].position < position)
        first++;
    while (end > first &&
           earliest_key(chunk->form, chunk->lines[end - 1].position) >= position + keys)
        end--;
    return (attention_block){
        first, end - first, position,
        matrix_columns(matrix_rows(span->keys, key_row, keys), chunk->key_head * size, size),
        matrix_columns(matrix_rows(span->values, key_row, keys), chunk->key_head * value_size,
                       value_size)};
}

// One row for each of the block's lines, one column for each of its keys.
static matrix score_matrix(float *memory, const attention_block *block) {
    return (matrix){memory, DTYPE_F32, block->count, block->keys.rows, 4 * ATTENTION_BLOCK};
}

static matrix block_lines(const attention_block *block, matrix gathered) {
    return matrix_rows(gathered, block->first, block->count);
}

static void hide_unchosen(float *dots, uint64_t chosen) {
    for (uint64_t hidden = ~chosen; hidden; hidden &= hidden - 1)
        dots[__builtin_ctzll(hidden)] = -INFINITY;
}

// Makes the dot products of keys that a line has not chosen minus infinity.
static void apply_choice(matrix dots, const attention_chunk *chunk, const attention_block *block) {
    const attention_line *lines = chunk->lines + block->first;
    uint64_t chosen = ALL_KEYS;
    for (int64_t i = 0; chunk->form->choice.group_size && i < block->count; i++) {
        if (!i || lines[i].row != lines[i - 1].row)
            chosen = chosen_keys(&chunk->form->choice, &lines[i], block->key_position);
        hide_unchosen(matrix_row(dots, i), chosen);
    }
}

// Scales, caps and biases a line's dot products. Keys that it must not see get minus infinity.
INLINE void finish_scores(vec scores[BLOCK_VECTORS], const float *dots, const attention_form *form,
                          const attention_line *line, const attention_block *block) {
    UNROLLED_FOR (int64_t v = 0; v < BLOCK_VECTORS; v++)
        scores[v] = vec_load(dots + v * LANES) * form->scale;
    if (form->cap > 0)
        UNROLLED_FOR (int64_t v = 0; v < BLOCK_VECTORS; v++)
            scores[v] = vec_soft_cap(scores[v], form->cap);
    const int64_t own = line->position - block->key_position;
    if (form->slopes)
        UNROLLED_FOR (int64_t v = 0; v < BLOCK_VECTORS; v++)
            scores[v] += (vec_lanes() + (float)(v * LANES - own)) * form->slopes[line->head];
    const int64_t first = earliest_key(form, line->position) - block->key_position;
    const int64_t end = min64(own + 1, block->keys.rows);
    if (first > 0 || end < ATTENTION_BLOCK)
        UNROLLED_FOR (int64_t v = 0; v < BLOCK_VECTORS; v++) {
            vec key = vec_lanes() + (float)(v * LANES);
            vec_bits seen = (vec_bits)(key >= (float)first) & (vec_bits)(key < (float)end);
            scores[v] = vec_select(seen, scores[v], vec_splat(-INFINITY));
        }
}

INLINE vec attention_dropout(const attention_form *form, const attention_line *line,
                             int64_t key_position) {
    return dropout_factors(line->dropout_key, key_position, form->dropout.probability);
}
