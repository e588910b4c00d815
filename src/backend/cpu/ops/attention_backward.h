// Attention backward. The weights are recomputed block by block. A query's gradient is summed over
// rising keys, and a key's or value's over rising lines.
//
// With enough sequences and key heads, one task does both sums for one of each. Otherwise tasks own
// either some lines or some keys, which gives the same bits for seven products in place of five.
#pragma once

#include "backend/cpu/ops/attention_chunk.h"

_Static_assert(2 * SCORE_FLOATS + 3 * CHUNK_FLOATS <= WORK_FLOATS, "a chunk fits");

typedef struct {
    const attention_form *form;
    matrix gradient, d_out, out, stats, queries;
    const attention_span *spans;
    cpu_scratch *scratch;
    int64_t span_count, owned_rows; // the second are the keys or queries of a task that splits
} backward_job;

// One task's share of a span and a key head.
typedef struct {
    const attention_span *span;
    int64_t key_head, first_line, end_line, first_key, end_key;
    bool for_queries, for_keys;
} backward_share;

// Puts d_out . out in each head's second stat, and clears the keys' and values' gradients.
static void prepare_task(const void *context, int64_t first, int64_t end) {
    const backward_job *job = context;
    const int64_t size = attention_value_size(job->form), width = job->queries.columns;
    for (int64_t row = job->spans->first_query + first; row < job->spans->first_query + end;
         row++) {
        for (int64_t head = 0; head < job->form->heads; head++) {
            row_view d_out = row_part(row_of(job->d_out, row), head * size, size);
            row_view out = row_part(row_of(job->out, row), head * size, size);
            vec dot = {0};
            for (int64_t i = 0; i < size; i += LANES)
                dot = vec_fma(load(d_out, i), load(out, i), dot);
            ((float *)matrix_row(job->stats, row))[2 * head + 1] = vec_sum(dot);
        }
        zero_matrix(matrix_columns(matrix_rows(job->gradient, row, 1), width,
                                   (job->form->head_size + size) * job->form->key_heads));
    }
}

// Turns q . k into the weight, and d_out . v into the gradient of q . k.
INLINE void differentiate_line(float *weights, float *slopes, const attention_form *form,
                               const attention_line *line, const attention_block *block) {
    const float log_sum = line->stats[0], mean_slope = line->stats[1];
    vec scores[BLOCK_VECTORS];
    finish_scores(scores, weights, form, line, block);
    UNROLLED_FOR (int64_t v = 0; v < BLOCK_VECTORS; v++) {
        vec weight = vec_exp(scores[v] - log_sum), kept = weight;
        vec slope = vec_load(slopes + v * LANES);
        if (form->dropout.probability > 0) {
            vec factors = attention_dropout(form, line, block->key_position + v * LANES);
            kept *= factors;
            slope *= factors;
        }
        if (form->cap > 0)
            weight *= vec_soft_cap_slope(scores[v], form->cap);
        vec_store(weights + v * LANES, kept);
        vec_store(slopes + v * LANES, weight * (slope - mean_slope) * form->scale);
    }
}

typedef struct {
    matrix queries, d_out, d_queries; // gathered
    matrix d_keys, d_values;          // of the span and key head
} backward_operands;

static void backward_block(const attention_chunk *chunk, const attention_block *block,
                           const backward_operands *all, const backward_share *share,
                           cpu_scratch *scratch) {
    const attention_form form = *chunk->form;
    matrix weights = score_matrix(scratch->work, block);
    matrix slopes = score_matrix(scratch->work + SCORE_FLOATS, block);
    matrix queries = block_lines(block, all->queries), d_out = block_lines(block, all->d_out);
    multiply((product){weights, queries, block->keys, MATMUL_TRANSPOSE_B}, scratch);
    multiply((product){slopes, d_out, block->values, MATMUL_TRANSPOSE_B}, scratch);
    apply_choice(weights, chunk, block);
    for (int64_t i = 0; i < block->count; i++)
        differentiate_line(matrix_row(weights, i), matrix_row(slopes, i), &form,
                           &chunk->lines[block->first + i], block);
    if (share->for_queries)
        multiply(
            (product){block_lines(block, all->d_queries), slopes, block->keys, MATMUL_ACCUMULATE},
            scratch);
    if (share->for_keys) {
        const unsigned flags = MATMUL_TRANSPOSE_A | MATMUL_ACCUMULATE;
        matrix d_keys = matrix_rows(all->d_keys, block->key_position, block->keys.rows);
        matrix d_values = matrix_rows(all->d_values, block->key_position, block->keys.rows);
        multiply((product){d_keys, slopes, queries, flags}, scratch);
        multiply((product){d_values, weights, d_out, flags}, scratch);
    }
}

static void backward_chunk(const backward_job *job, const backward_share *share,
                           const attention_chunk *chunk, cpu_scratch *scratch) {
    const attention_form *form = job->form;
    const attention_span *span = share->span;
    const int64_t first = max64(first_key_row(chunk, span), share->first_key);
    const int64_t end = min64(end_key_row(chunk, span), share->end_key), size = form->head_size;
    if (first >= end)
        return;
    float *memory = scratch->work + 2 * SCORE_FLOATS;
    const int64_t value_size = attention_value_size(form);
    matrix rows = matrix_rows(job->gradient, span->first_query, span->queries);
    backward_operands all = {
        gather_heads(chunk, memory, gathered_type(job->queries, span->keys), job->queries),
        gather_heads(chunk, memory + CHUNK_FLOATS, gathered_type(job->d_out, span->values),
                     job->d_out),
        matrix_dense(memory + 2 * CHUNK_FLOATS, DTYPE_F32, chunk->count, size),
        matrix_columns(rows, (form->heads + share->key_head) * size, size),
        matrix_columns(rows, (form->heads + form->key_heads) * size + share->key_head * value_size,
                       value_size),
    };
    if (share->for_queries)
        zero_matrix(all.d_queries);
    for (int64_t row = first; row < end; row += ATTENTION_BLOCK) {
        attention_block block = block_at(chunk, span, row);
        backward_block(chunk, &block, &all, share, scratch);
    }
    if (share->for_queries)
        scatter_heads(chunk, job->gradient, all.d_queries);
}

static void run_share(const backward_job *job, const backward_share *share, int thread) {
    const int64_t step = most_chunk_lines(job->form);
    for (int64_t first = share->first_line; first < share->end_line; first += step) {
        attention_chunk chunk;
        open_chunk(&chunk, job->form, share->span, job->stats, share->key_head, first,
                   min64(step, share->end_line - first));
        backward_chunk(job, share, &chunk, &job->scratch[thread]);
    }
}

static backward_share whole_share(const attention_form *form, const attention_span *span,
                                  int64_t key_head) {
    return (backward_share){span, key_head,      0,    span->queries * group_size(form),
                            0,    span->queries, true, true};
}

static void whole_task(void *context, int64_t task, int thread) {
    const backward_job *job = context;
    const int key_heads = job->form->key_heads;
    backward_share share = whole_share(job->form, &job->spans[task / key_heads], task % key_heads);
    run_share(job, &share, thread);
}

// Early keys and late queries have the most work, and go first.
static void split_task(void *context, int64_t task, int thread) {
    const backward_job *job = context;
    const int64_t key_heads = job->form->key_heads, wholes = job->span_count * key_heads;
    const attention_span *span = &job->spans[task % wholes / key_heads];
    backward_share share = whole_share(job->form, span, task % key_heads);
    const int64_t skipped = task / wholes / 2 * job->owned_rows, group = group_size(job->form);
    if (skipped >= span->queries)
        return;
    if (task / wholes % 2 == 0) {
        share.for_queries = false;
        share.first_key = skipped;
        share.end_key = skipped + job->owned_rows;
        share.first_line = share.first_key * group;
    } else {
        share.for_keys = false;
        share.first_line = (round_down(span->queries - 1, job->owned_rows) - skipped) * group;
        share.end_line = min64(share.first_line + job->owned_rows * group, share.end_line);
    }
    run_share(job, &share, thread);
}

static bool splitting_pays(const attention_form *form, const attention_span *spans,
                           int64_t span_count, int threads) {
    double total = 0, longest = 0;
    for (int64_t i = 0; i < span_count; i++) {
        double work = (double)spans[i].queries * (double)spans[i].queries;
        total += work * form->key_heads;
        longest = fmax(longest, work);
    }
    return longest * (double)divide_up(form->key_heads, threads) > total / threads * 7 / 5;
}

static void op_attend_backward(backend *self, const attention_form *form, matrix gradient,
                               matrix d_out, matrix out, matrix stats, matrix queries,
                               const attention_span *host_spans, int64_t span_count) {
    cpu_backend *cpu = cpu_of(self);
    backward_job job = {form,
                        gradient,
                        d_out,
                        out,
                        stats,
                        queries,
                        .scratch = cpu->scratch,
                        .span_count = span_count};
    int64_t longest = 0;
    assert(gradient.type == DTYPE_F32 && !(form->cap > 0 && form->slopes));
    for (int64_t i = 0; i < span_count; i++) {
        const attention_span *span = job.spans = &host_spans[i];
        assert(!span->query_position && !span->key_position && span->keys.rows == span->queries);
        cpu_split(self, span->queries, 1, gradient.columns, prepare_task, &job);
        longest = max64(longest, span->queries);
    }
    const int64_t wholes = span_count * form->key_heads;
    const bool has_plenty = divide_up(longest, ATTENTION_BLOCK) * wholes > 4 * self->threads;
    job.spans = host_spans;
    job.owned_rows = (has_plenty ? 2 : 1) * ATTENTION_BLOCK;
    if (splitting_pays(form, host_spans, span_count, self->threads))
        pool_run(cpu->pool, 2 * divide_up(longest, job.owned_rows) * wholes, split_task, &job);
    else
        pool_run(cpu->pool, wholes, whole_task, &job);
}

static void op_attend_sinks_backward(backend *self, matrix dots, matrix stats, matrix sinks) {
    (void)self;
    for (int64_t row = 0; row < dots.rows; row++) {
        const row_view terms = row_of(dots, row);
        for (int64_t head = 0; head < terms.count; head += LANES) {
            const vec log_sums = load_pairs(row_of(stats, row), head).even;
            store(terms, head,
                  -load(terms, head) * vec_exp(load(row_of(sinks, 0), head) - log_sums));
        }
    }
}
