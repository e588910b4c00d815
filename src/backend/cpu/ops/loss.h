// Cross-entropy over a vocabulary that arrives in pieces.
#pragma once

#include "backend/cpu/ops/vector.h"

typedef struct {
    matrix logits;
    int64_t first_id;
    const int32_t *targets;
    loss_state *scanned;
    const loss_state *states;
    matrix d_logits;
    float scale;
} loss_job;

INLINE void scan_block(loss_state *state, row_view logits, int64_t first) {
    vec block[LOSS_BLOCK / LANES], largest = vec_splat(-INFINITY), sum = {0};
    UNROLLED_FOR (int64_t v = 0; v < LOSS_BLOCK / LANES; v++) {
        int64_t at = first + v * LANES;
        block[v] = vec_first(logits.count - at, load(logits, at), vec_splat(-INFINITY));
        largest = vec_max(largest, block[v]);
    }
    float maximum = vec_largest(largest);
    if (!LIKELY(maximum <= state->maximum)) {
        state->sum *= exp((double)state->maximum - maximum);
        state->maximum = maximum;
    }
    UNROLLED_FOR (int v = 0; v < LOSS_BLOCK / LANES; v++)
        sum += vec_exp(block[v] - state->maximum);
    state->sum += vec_sum(sum);
}

static void loss_scan_task(const void *context, int64_t first, int64_t end) {
    const loss_job *job = context;
    for (int64_t row = first; row < end; row++) {
        float *logits = matrix_row(job->logits, row);
        const int64_t count = job->logits.columns;
        loss_state state = job->first_id ? job->scanned[row] : (loss_state){.maximum = -FLT_MAX};
        for (int64_t i = 0; i < count; i += LOSS_BLOCK)
            scan_block(&state, row_of_floats(logits, count), i);
        int64_t target = job->targets[row] - job->first_id;
        if (target >= 0 && target < count)
            state.target_logit = logits[target];
        job->scanned[row] = state;
    }
}

static void op_loss_scan(backend *self, loss_state *states, matrix logits, int64_t first_id,
                         const int32_t *targets) {
    assert(logits.type == DTYPE_F32 && first_id % LOSS_BLOCK == 0);
    loss_job job = {logits, first_id, targets, .scanned = states};
    cpu_split(self, logits.rows, 1, 4 * logits.columns, loss_scan_task, &job);
}

static void loss_backward_task(const void *context, int64_t first, int64_t end) {
    const loss_job job = *(const loss_job *)context;
    for (int64_t row = first; row < end; row++) {
        if (job.targets[row] < 0) {
            zero_matrix(matrix_rows(job.d_logits, row, 1));
            continue;
        }
        row_view logits = row_of(job.logits, row), gradient = row_of(job.d_logits, row);
        const int64_t target = job.targets[row] - job.first_id;
        const float maximum = job.states[row].maximum, share = (float)(1 / job.states[row].sum);
        for (int64_t i = 0; i < logits.count; i += LANES) {
            vec probability = vec_exp(load(logits, i) - maximum) * share;
            if (target >= i && target < i + LANES)
                probability -=
                    vec_keep((vec_bits)(vec_lanes() == (float)(target - i)), vec_splat(1));
            store(gradient, i, probability * job.scale);
        }
    }
}

static void op_loss_backward(backend *self, matrix d_logits, matrix logits, int64_t first_id,
                             const int32_t *targets, const loss_state *states, float scale) {
    loss_job job = {logits, first_id, targets, NULL, states, d_logits, scale};
    cpu_split(self, logits.rows, 1, 4 * logits.columns, loss_backward_task, &job);
}
