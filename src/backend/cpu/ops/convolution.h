// A short causal convolution of each column with taps of its own.
#pragma once

#include "backend/cpu/ops/rows.h"

typedef struct {
    matrix y, x, taps, d_taps; // backward, y is its gradient
} convolution_job;

static void transpose_task(const void *context, int64_t first, int64_t end) {
    const rows_job *job = context;
    for (int64_t row = first; row < end; row++)
        for (int64_t column = 0; column < job->from.columns; column++)
            ((float *)matrix_row(job->to, column))[row] =
                ((const float *)matrix_row(job->from, row))[column];
}

static void op_transpose(backend *self, matrix to, matrix from) {
    assert(to.type == DTYPE_F32 && from.type == DTYPE_F32 && to.rows == from.columns);
    cpu_split(self, from.rows, COLUMN_SHARE, from.columns, transpose_task,
              &(rows_job){.to = to, .from = from});
}

// Threads split the columns in both passes.
static void convolve_task(const void *context, int64_t first, int64_t end) {
    const convolution_job job = *(const convolution_job *)context;
    const int64_t taps = job.taps.rows;
    for (int64_t row = 0; row < job.y.rows; row++) {
        const int64_t oldest = row + job.x.rows - job.y.rows - (taps - 1);
        for (int64_t i = first; i < end; i += LANES) {
            vec sum = {0};
            for (int64_t tap = max64(-oldest, 0); tap < taps; tap++)
                sum = vec_fma(load(row_of(job.taps, tap), i), load(row_of(job.x, oldest + tap), i),
                              sum);
            store(row_of(job.y, row), i, sum);
        }
    }
}

static void op_convolve(backend *self, matrix y, matrix x, matrix taps) {
    cpu_split(self, y.columns, COLUMN_SHARE, y.rows * taps.rows, convolve_task,
              &(convolution_job){y, x, taps, NO_MATRIX});
}

// Row t of x meets rows t to t + taps - 1 of dy, and no later row of x needs it again.
static void convolve_backward_task(const void *context, int64_t first, int64_t end) {
    const convolution_job job = *(const convolution_job *)context;
    const int64_t taps = job.taps.rows;
    for (int64_t row = 0; row < job.x.rows; row++) {
        for (int64_t i = first; i < end; i += LANES) {
            const vec x = load(row_of(job.x, row), i);
            vec sum = {0};
            for (int64_t later = 0; later < min64(taps, job.x.rows - row); later++) {
                const vec dy = load(row_of(job.y, row + later), i);
                sum = vec_fma(load(row_of(job.taps, taps - 1 - later), i), dy, sum);
                if (job.d_taps.columns) {
                    const row_view d_tap = row_of(job.d_taps, taps - 1 - later);
                    store(d_tap, i, vec_fma(x, dy, load(d_tap, i)));
                }
            }
            store(row_of(job.x, row), i, sum);
        }
    }
}

static void op_convolve_backward(backend *self, matrix x, matrix dy, matrix taps, matrix d_taps) {
    cpu_split(self, x.columns, COLUMN_SHARE, 2 * x.rows * taps.rows, convolve_backward_task,
              &(convolution_job){dy, x, taps, d_taps});
}
