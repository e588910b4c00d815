// The gated delta rule, a token at a time, so that no sum depends on where a sequence is cut.
//
// A head's state has a line for each column of its values. Lines do not depend on each other, so a
// few of them stay in the L1 cache while a block of tokens goes past.
#pragma once

#include "backend/cpu/ops/cells.h"
#include "backend/cpu/ops/rows.h"

enum { BLOCK_FLOATS = DELTA_BLOCK * DELTA_SIZE_LIMIT };
_Static_assert(4 * BLOCK_FLOATS <= PACKED_FLOATS, "queries, keys and their gradients fit");
_Static_assert((DELTA_BLOCK + 1) * DELTA_LINES * DELTA_SIZE_LIMIT <= WORK_FLOATS, "states fit");

typedef struct {
    const delta_form *form;
    matrix out, inputs, gates; // backward, `out` is its gradient
    float *state;
    matrix d_inputs;
    delta_gradients sums;
    cpu_scratch *scratch;
} delta_job;

// Some tokens of one head, with their queries and keys padded as the state's lines are.
typedef struct {
    int64_t first, count, width;
    float *queries, *keys;
    matrix values;
    float beta[DELTA_BLOCK], log_decay[DELTA_BLOCK], decay[DELTA_BLOCK];
} delta_block;

static float element(matrix from, int64_t row, int64_t column) {
    return load(row_part(row_of(from, row), column, 1), 0)[0];
}

static void set_element(matrix to, int64_t row, int64_t column, float value) {
    store(row_part(row_of(to, row), column, 1), 0, vec_splat(value));
}

static float logistic(float x) {
    return 1 / (1 + expf(-x));
}

// -exp(log_rate)
static float decay_rate(const delta_form *form, int64_t head) {
    return form->rates_given ? form->log_rates[head] : -expf(form->log_rates[head]);
}

// Among [queries | keys | values]: those of a value head.
static matrix head_part(const delta_form *form, matrix all, int part, int64_t head) {
    const int64_t keys = (int64_t)form->key_heads * form->key_size;
    if (part == 2)
        return matrix_columns(all, 2 * keys + head * form->value_size, form->value_size);
    const int64_t key_head =
        form->tiled ? head % form->key_heads : head / (form->value_heads / form->key_heads);
    return matrix_columns(all, part * keys + key_head * form->key_size, form->key_size);
}

static void open_block(delta_block *self, const delta_job *job, int64_t head, int64_t first,
                       cpu_scratch *scratch) {
    const delta_form *form = job->form;
    self->first = first;
    self->count = min64(DELTA_BLOCK, job->inputs.rows - first);
    self->width = delta_line_floats(form);
    self->queries = scratch->packed;
    self->keys = scratch->packed + BLOCK_FLOATS;
    const matrix inputs = matrix_rows(job->inputs, first, self->count);
    self->values = head_part(form, inputs, 2, head);
    for (int part = 0; part < 2; part++)
        read_along(part ? self->keys : self->queries, self->width,
                   head_part(form, inputs, part, head), DTYPE_F32);
    for (int64_t t = 0; t < self->count; t++) {
        const float step =
            element(job->gates, first + t, form->value_heads + head) + form->biases[head];
        self->beta[t] = logistic(element(job->gates, first + t, head));
        self->log_decay[t] = decay_rate(form, head) * (step > 20 ? step : log1pf(expf(step)));
        self->decay[t] = self->log_decay[t] < -40 ? 0 : expf(self->log_decay[t]); // no subnormals
    }
}

// A token's values for the lines from `line` on; zero for those that only pad the state.
INLINE void load_lines(float to[DELTA_LINES], matrix from, int64_t row, int64_t line) {
    UNROLLED_FOR (int j = 0; j < DELTA_LINES; j++)
        to[j] = line + j < from.columns ? ((const float *)matrix_row(from, row))[line + j] : 0;
}

INLINE void store_lines(matrix to, int64_t row, int64_t line, const float from[DELTA_LINES]) {
    for (int j = 0; j < DELTA_LINES && line + j < to.columns; j++)
        ((float *)matrix_row(to, row))[line + j] = from[j];
}

// One token, from some lines to the next state's, which may be the same. Gives each line's error,
// which is its value less what the decayed state recalls for the key, and its output.
INLINE void delta_step(const delta_block *block, int64_t t, int64_t line, float *after,
                       const float *before, float error[DELTA_LINES], float out[DELTA_LINES]) {
    const int64_t width = block->width;
    const float *query = block->queries + t * width, *key = block->keys + t * width;
    vec recalled[DELTA_LINES] = {0}, sums[DELTA_LINES] = {0}, change[DELTA_LINES];
    for (int64_t i = 0; i < width; i += LANES)
        UNROLLED_FOR (int j = 0; j < DELTA_LINES; j++)
            recalled[j] = vec_fma(vec_load(before + j * width + i), vec_load(key + i), recalled[j]);
    load_lines(error, block->values, t, line);
    UNROLLED_FOR (int j = 0; j < DELTA_LINES; j++) {
        error[j] -= block->decay[t] * vec_sum(recalled[j]);
        change[j] = vec_splat(block->beta[t] * error[j]);
    }
    const vec decay = vec_splat(block->decay[t]);
    for (int64_t i = 0; i < width; i += LANES) {
        const vec k = vec_load(key + i), q = vec_load(query + i);
        UNROLLED_FOR (int j = 0; j < DELTA_LINES; j++) {
            const vec next = vec_fma(change[j], k, vec_load(before + j * width + i) * decay);
            vec_store(after + j * width + i, next);
            sums[j] = vec_fma(next, q, sums[j]);
        }
    }
    UNROLLED_FOR (int j = 0; j < DELTA_LINES; j++)
        out[j] = vec_sum(sums[j]);
}

static void advance(const delta_block *block, float *state, matrix out) {
    for (int64_t line = 0; line < block->values.columns; line += DELTA_LINES) {
        float *lines = state + line * block->width, error[DELTA_LINES], outputs[DELTA_LINES];
        for (int64_t t = 0; t < block->count; t++) {
            delta_step(block, t, line, lines, lines, error, outputs);
            store_lines(out, block->first + t, line, outputs);
        }
    }
}

static void delta_rule_task(void *context, int64_t head, int thread) {
    const delta_job *job = context;
    const int64_t size = job->form->value_size;
    delta_block block;
    for (int64_t first = 0; first < job->inputs.rows; first += DELTA_BLOCK) {
        open_block(&block, job, head, first, &job->scratch[thread]);
        advance(&block, job->state + head * delta_head_floats(job->form),
                matrix_columns(job->out, head * size, size));
    }
}

static void op_delta_rule(backend *self, const delta_form *form, matrix out, float *state,
                          matrix inputs, matrix gates) {
    cpu_backend *cpu = cpu_of(self);
    assert(inputs.type == DTYPE_F32 && out.type == DTYPE_F32);
    pool_run(cpu->pool, form->value_heads, delta_rule_task,
             &(delta_job){form, out, inputs, gates, state, .scratch = cpu->scratch});
}

// ---- Backward. The state is kept at the start of each block, and computed again within it.

// Of a block's tokens, summed over the head's lines.
typedef struct {
    float *queries, *keys;
    float beta[DELTA_BLOCK], decay[DELTA_BLOCK];
} block_gradients;

// Takes `d_state` from after a token to before it, and leaves the gradients of the token's values.
INLINE void delta_step_back(const delta_block *block, block_gradients *sums, int64_t t,
                            float *d_state, const float *before, const float *error, float *d_out) {
    const int64_t width = block->width;
    const float *after = before + DELTA_LINES * width, beta = block->beta[t],
                decay = block->decay[t];
    const float *query = block->queries + t * width, *key = block->keys + t * width;
    float *d_query = sums->queries + t * width, *d_key = sums->keys + t * width;
    vec d_change[DELTA_LINES] = {0}, d_decay = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        vec dq = vec_load(d_query + i);
        UNROLLED_FOR (int j = 0; j < DELTA_LINES; j++) {
            const vec d = vec_fma(vec_splat(d_out[j]), vec_load(query + i),
                                  vec_load(d_state + j * width + i));
            vec_store(d_state + j * width + i, d);
            dq = vec_fma(vec_splat(d_out[j]), vec_load(after + j * width + i), dq);
            d_change[j] = vec_fma(d, vec_load(key + i), d_change[j]);
        }
        vec_store(d_query + i, dq);
    }
    float *d_value = d_out;
    UNROLLED_FOR (int j = 0; j < DELTA_LINES; j++) {
        const float total = vec_sum(d_change[j]);
        sums->beta[t] += total * error[j];
        d_value[j] = beta * total;
    }
    for (int64_t i = 0; i < width; i += LANES) {
        vec dk = vec_load(d_key + i), with_state = {0};
        UNROLLED_FOR (int j = 0; j < DELTA_LINES; j++) {
            const vec old = vec_load(before + j * width + i);
            vec d = vec_load(d_state + j * width + i);
            dk = vec_fma(vec_splat(beta * error[j]), d,
                         vec_fma(vec_splat(-decay * d_value[j]), old, dk));
            d = vec_fma(vec_splat(-d_value[j]), vec_load(key + i), d);
            with_state = vec_fma(d, old, with_state);
            vec_store(d_state + j * width + i, d * decay);
        }
        vec_store(d_key + i, dk);
        d_decay += with_state;
    }
    sums->decay[t] += vec_sum(d_decay);
}

static void retreat(const delta_job *job, const delta_block *block, block_gradients *sums,
                    int64_t head, const float *start, float *d_state, float *states) {
    const int64_t step = DELTA_LINES * block->width, size = job->form->value_size;
    const matrix d_out = matrix_columns(job->out, head * size, size);
    const matrix d_values = head_part(job->form, job->d_inputs, 2, head);
    for (int64_t line = 0; line < size; line += DELTA_LINES) {
        float errors[DELTA_BLOCK][DELTA_LINES], lines[DELTA_LINES];
        memcpy(states, start + line * block->width, (size_t)step * sizeof *states);
        for (int64_t t = 0; t < block->count; t++)
            delta_step(block, t, line, states + (t + 1) * step, states + t * step, errors[t],
                       lines);
        for (int64_t t = block->count - 1; t >= 0; t--) {
            load_lines(lines, d_out, block->first + t, line);
            delta_step_back(block, sums, t, d_state + line * block->width, states + t * step,
                            errors[t], lines);
            store_lines(d_values, block->first + t, line, lines);
        }
    }
}

static void finish_block(const delta_job *job, const delta_block *block,
                         const block_gradients *sums, int64_t head) {
    const delta_form *form = job->form;
    for (int64_t t = block->count - 1; t >= 0; t--) {
        const int64_t row = block->first + t, column = form->value_heads + head;
        for (int part = 0; part < 2; part++) {
            const row_view to = row_of(head_part(form, job->d_inputs, part, head), row);
            add_rows(
                to, to,
                row_of_floats((part ? sums->keys : sums->queries) + t * block->width, to.count));
        }
        const float d_log_decay = sums->decay[t] * block->decay[t];
        const float d_step = d_log_decay * decay_rate(form, head) *
                             logistic(element(job->gates, row, column) + form->biases[head]);
        job->sums.log_rates[head] += d_log_decay * block->log_decay[t];
        job->sums.biases[head] += d_step;
        set_element(job->gates, row, head, sums->beta[t] * block->beta[t] * (1 - block->beta[t]));
        set_element(job->gates, row, column, d_step);
    }
}

static void head_backward(const delta_job *job, int64_t head, float *kept, cpu_scratch *scratch) {
    const int64_t floats = delta_head_floats(job->form);
    const int64_t blocks = divide_up(job->inputs.rows, DELTA_BLOCK);
    float *d_state = kept + blocks * floats;
    delta_block block;
    memset(kept, 0, (size_t)floats * sizeof *kept);
    memset(d_state, 0, (size_t)floats * sizeof *kept);
    for (int64_t i = 1; i < blocks; i++) {
        open_block(&block, job, head, (i - 1) * DELTA_BLOCK, scratch);
        advance(&block,
                memcpy(kept + i * floats, kept + (i - 1) * floats, (size_t)floats * sizeof *kept),
                NO_MATRIX);
    }
    for (int64_t i = blocks - 1; i >= 0; i--) {
        block_gradients sums = {.queries = scratch->packed + 2 * BLOCK_FLOATS,
                                .keys = scratch->packed + 3 * BLOCK_FLOATS};
        open_block(&block, job, head, i * DELTA_BLOCK, scratch);
        memset(sums.queries, 0, (size_t)(block.count * block.width) * sizeof(float));
        memset(sums.keys, 0, (size_t)(block.count * block.width) * sizeof(float));
        retreat(job, &block, &sums, head, kept + i * floats, d_state, scratch->work);
        finish_block(job, &block, &sums, head);
    }
}

// The value heads of one key head add to the same gradients, so one thread takes them in turn.
static void delta_rule_backward_task(void *context, int64_t key_head, int thread) {
    const delta_job *job = context;
    const delta_form *form = job->form;
    const int64_t group = form->value_heads / form->key_heads;
    float *kept =
        job->state + key_head * (delta_scratch_floats(form, job->inputs.rows) / form->key_heads);
    const int64_t first = form->tiled ? key_head : key_head * group;
    for (int part = 0; part < 2; part++)
        zero_matrix(head_part(form, job->d_inputs, part, first));
    for (int64_t i = 0; i < group; i++)
        head_backward(job, first + i * (form->tiled ? form->key_heads : 1), kept,
                      &job->scratch[thread]);
}

static void op_delta_rule_backward(backend *self, const delta_form *form, matrix d_inputs,
                                   delta_gradients sums, matrix d_out, matrix inputs, matrix gates,
                                   float *scratch) {
    cpu_backend *cpu = cpu_of(self);
    assert(inputs.type == DTYPE_F32 && d_inputs.type == DTYPE_F32 && d_out.type == DTYPE_F32);
    pool_run(cpu->pool, form->key_heads, delta_rule_backward_task,
             &(delta_job){form, d_out, inputs, gates, scratch, d_inputs, sums, cpu->scratch});
}
