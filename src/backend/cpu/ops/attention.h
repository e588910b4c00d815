// Attention forward, with a running softmax. A head's two stats are its largest score so far and
// the sum of exp(score - largest).
#pragma once

#include "backend/cpu/ops/attention_chunk.h"
#include "backend/cpu/ops/rows.h"

enum { SPAN_BATCH = 256, SMALLEST_CHUNK_LINES = 48 };

typedef struct {
    const attention_form *form;
    matrix sums, stats, queries, out;
    const attention_span *spans;
    cpu_scratch *scratch;
    int64_t chunk_lines;
    // Runs of spans with the same queries: where each starts among the spans and among the tasks.
    int64_t runs, first_span[SPAN_BATCH + 1], first_task[SPAN_BATCH + 1];
} attention_job;

static void attend_begin_task(const void *context, int64_t first, int64_t end) {
    const rows_job *job = context;
    zero_matrix(matrix_rows(job->to, first, end - first));
    for (int64_t row = first; row < end; row++) {
        float *stats = matrix_row(job->other, row);
        for (int64_t i = 0; i < job->other.columns; i++)
            stats[i] = i % 2 ? 0 : -FLT_MAX;
    }
}

static void op_attend_begin(backend *self, matrix sums, matrix stats) {
    cpu_split(self, sums.rows, 1, sums.columns, attend_begin_task,
              &(rows_job){sums, .other = stats});
}

static void op_attend_sinks(backend *self, matrix stats, matrix sinks) {
    (void)self;
    for (int64_t row = 0; row < stats.rows; row++)
        for (int64_t head = 0; head < sinks.columns; head += LANES)
            store_pairs(row_of(stats, row), head,
                        (column_pairs){load(row_of(sinks, 0), head), vec_splat(1)});
}

// Turns a line's dot products into weights, and moves its sums to the new largest score.
INLINE void weigh_line(float *weights, row_view sums, const attention_form *form,
                       const attention_line *line, const attention_block *block) {
    vec scores[BLOCK_VECTORS], largest = vec_splat(line->stats[0]), total = {0};
    finish_scores(scores, weights, form, line, block);
    UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
        largest = vec_max(largest, scores[v]);
    const float maximum = vec_largest(largest);
    UNROLLED_FOR (int64_t v = 0; v < BLOCK_VECTORS; v++) {
        vec weight = vec_exp(scores[v] - maximum);
        vec_store(weights + v * LANES, weight);
        total += weight;
    }
    const vec shrink = vec_exp(vec_splat(line->stats[0] - maximum));
    for (int64_t i = 0; i < sums.count; i += LANES)
        store(sums, i, load(sums, i) * shrink);
    line->stats[0] = maximum;
    line->stats[1] = line->stats[1] * shrink[0] + vec_sum(total);
    for (int64_t i = 0; form->dropout.probability > 0 && i < ATTENTION_BLOCK; i += LANES)
        vec_store(weights + i,
                  vec_load(weights + i) * attention_dropout(form, line, block->key_position + i));
}

static uint64_t keys_of(const attention_block *block) {
    return ALL_KEYS >> (ATTENTION_BLOCK - block->keys.rows);
}

// The keys worth multiplying by: all, or if its lines have chosen few, the pairs that hold those.
// The others have the weight zero, so leaving them out changes no bit.
static uint64_t needed_keys(const attention_chunk *chunk, const attention_block *block) {
    const uint64_t even = ALL_KEYS / 3;
    uint64_t keys = chunk->form->choice.group_size ? 0 : ALL_KEYS;
    for (int64_t i = block->first; keys != ALL_KEYS && i < block->first + block->count; i++) {
        if (i == block->first || chunk->lines[i].row != chunk->lines[i - 1].row)
            keys |= chosen_keys(&chunk->form->choice, &chunk->lines[i], block->key_position);
        if (__builtin_popcountll(keys) > ATTENTION_BLOCK / 2)
            keys = ALL_KEYS;
    }
    return ((keys | keys >> 1) & even) * 3 & keys_of(block);
}

// Copies the rows of some keys to `memory`, one after another.
static matrix gather_keys(float *memory, matrix from, uint64_t keys) {
    matrix to = matrix_dense(memory, from.type, 0, from.columns);
    for (; keys; keys &= keys - 1)
        memcpy(matrix_row(to, to.rows++), matrix_row(from, __builtin_ctzll(keys)),
               (size_t)to.stride_bytes);
    return to;
}

// Between a column for each key of a block, and one for each of some keys.
static void move_scores(matrix all, matrix some, uint64_t keys, bool to_all) {
    for (int64_t column = 0; keys; keys &= keys - 1, column++)
        for (int64_t line = 0; line < all.rows; line++) {
            float *wide = (float *)matrix_row(all, line) + __builtin_ctzll(keys);
            float *narrow = (float *)matrix_row(some, line) + column;
            *(to_all ? wide : narrow) = *(to_all ? narrow : wide);
        }
}

static void attend_block(const attention_chunk *chunk, const attention_block *block, matrix sums,
                         matrix queries, cpu_scratch *scratch) {
    const attention_form form = *chunk->form;
    const uint64_t needed = needed_keys(chunk, block);
    if (!needed)
        return;
    const matrix weights = score_matrix(scratch->work, block);
    const bool gathers = needed != keys_of(block);
    float *room = scratch->work + SCORE_FLOATS + 2 * CHUNK_FLOATS;
    const matrix keys =
        gathers ? gather_keys(room + SCORE_FLOATS, block->keys, needed) : block->keys;
    const matrix used = gathers ? matrix_columns(score_matrix(room, block), 0, keys.rows) : weights;
    sums = block_lines(block, sums);
    multiply((product){used, block_lines(block, queries), keys, MATMUL_TRANSPOSE_B}, scratch);
    if (gathers)
        move_scores(weights, used, needed, true);
    apply_choice(weights, chunk, block);
    for (int64_t i = 0; i < block->count; i++)
        weigh_line(matrix_row(weights, i), row_of_floats(matrix_row(sums, i), sums.columns), &form,
                   &chunk->lines[block->first + i], block);
    if (gathers)
        move_scores(weights, used, needed, false);
    const matrix values = gathers ? gather_keys(keys.data, block->values, needed) : block->values;
    multiply((product){sums, used, values, MATMUL_ACCUMULATE}, scratch);
}

// One chunk against all keys of its run. The late chunks, which see the most keys, go first.
static void attend_task(void *context, int64_t task, int thread) {
    const attention_job *job = context;
    const attention_form *form = job->form;
    cpu_scratch *scratch = &job->scratch[thread];
    int64_t run = 0;
    while (job->first_task[run + 1] <= task)
        run++;
    const attention_span *span = &job->spans[job->first_span[run]];
    const int64_t index = job->first_task[run + 1] - 1 - task;
    const int64_t first = index / form->key_heads * job->chunk_lines;
    attention_chunk chunk;
    open_chunk(&chunk, form, span, job->stats, index % form->key_heads, first,
               min64(job->chunk_lines, span->queries * group_size(form) - first));

    float *memory = scratch->work + SCORE_FLOATS;
    matrix queries =
        gather_heads(&chunk, memory, gathered_type(job->queries, span->keys), job->queries);
    matrix sums = gather_heads(&chunk, memory + CHUNK_FLOATS, DTYPE_F32, job->sums);
    for (; span < &job->spans[job->first_span[run + 1]]; span++)
        for (int64_t row = first_key_row(&chunk, span); row < end_key_row(&chunk, span);
             row += ATTENTION_BLOCK) {
            attention_block block = block_at(&chunk, span, row);
            if (block.count > 0)
                attend_block(&chunk, &block, sums, queries, scratch);
        }
    scatter_heads(&chunk, job->sums, sums);
}

// Lists the next runs, from job->first_span[0] on.
static void list_runs(attention_job *job, int64_t span_count) {
    int64_t next = job->first_span[0];
    for (job->runs = 0; job->runs < SPAN_BATCH && next < span_count; job->runs++) {
        const attention_span *span = &job->spans[next];
        for (; next < span_count && job->spans[next].first_query == span->first_query; next++)
            assert(job->spans[next].key_position % ATTENTION_BLOCK == 0);
        int64_t chunks = divide_up(span->queries * group_size(job->form), job->chunk_lines);
        job->first_span[job->runs + 1] = next;
        job->first_task[job->runs + 1] = job->first_task[job->runs] + chunks * job->form->key_heads;
    }
}

// Every chunk reads its keys again, so chunks are made very small only for threads that would idle.
static int64_t choose_chunk_lines(const attention_form *form, int64_t queries, int threads) {
    const int64_t lines = queries * form->heads, share = divide_up(lines, threads);
    if (share < SMALLEST_CHUNK_LINES && form->key_heads < threads)
        return share;
    return max64(round_up(share / 4, TILE_ROWS), SMALLEST_CHUNK_LINES);
}

static void op_attend(backend *self, const attention_form *form, matrix sums, matrix stats,
                      matrix queries, const attention_span *host_spans, int64_t span_count) {
    cpu_backend *cpu = cpu_of(self);
    attention_job job = {form, sums, stats, queries, .spans = host_spans, .scratch = cpu->scratch};
    job.chunk_lines =
        min64(choose_chunk_lines(form, queries.rows, self->threads), most_chunk_lines(form));
    for (; job.first_span[0] < span_count; job.first_span[0] = job.first_span[job.runs]) {
        list_runs(&job, span_count);
        pool_run(cpu->pool, job.first_task[job.runs], attend_task, &job);
    }
}

// Leaves the log of the whole sum in a head's first stat.
static void attend_end_task(const void *context, int64_t first, int64_t end) {
    const attention_job *job = context;
    const int64_t size = attention_value_size(job->form);
    for (int64_t row = first; row < end; row++)
        for (int64_t head = 0; head < job->form->heads; head++) {
            float *stats = (float *)matrix_row(job->stats, row) + 2 * head, share = 1 / stats[1];
            row_view sums = row_part(row_of(job->sums, row), head * size, size);
            row_view out = row_part(row_of(job->out, row), head * size, size);
            for (int64_t i = 0; i < size; i += LANES)
                store(out, i, load(sums, i) * share + 0.0f); // unseen keys can flip a zero's sign
            stats[0] += logf(stats[1]);
        }
}

static void op_attend_end(backend *self, const attention_form *form, matrix out, matrix sums,
                          matrix stats) {
    attention_job job = {form, sums, stats, .out = out};
    cpu_split(self, out.rows, 1, 2 * out.columns, attend_end_task, &job);
}
