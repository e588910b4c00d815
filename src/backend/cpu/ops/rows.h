// Ops that move, add and sum rows.
#pragma once

#include "backend/cpu/ops/vector.h"

// Threads that split columns take whole cache lines, and runs long enough to stream.
enum { COLUMN_SHARE = 128 };

typedef struct {
    matrix to, from, other;
    float scale;
    const int32_t *index;
} rows_job;

static void op_copy(backend *self, void *to, const void *from, int64_t bytes) {
    (void)self;
    if (bytes > 0)
        memmove(to, from, (size_t)bytes);
}

static void zero_task(const void *context, int64_t first, int64_t end) {
    zero_matrix(matrix_rows(*(const matrix *)context, first, end - first));
}

static void op_zero(backend *self, matrix to) {
    cpu_split(self, to.rows, 1, to.columns / 4, zero_task, &to);
}

static void gather_task(const void *context, int64_t first, int64_t end) {
    const rows_job *job = context;
    for (int64_t row = first; row < end; row++) {
        int64_t source = job->index ? job->index[row] : row;
        if (source >= 0)
            convert_row(row_of(job->to, row), row_of(job->from, source));
    }
}

static void op_gather_rows(backend *self, matrix to, matrix from, const int32_t *index) {
    assert(to.columns == from.columns);
    cpu_split(self, to.rows, 1, to.columns, gather_task, &(rows_job){to, from, .index = index});
}

static void op_convert(backend *self, matrix to, matrix from) {
    op_gather_rows(self, to, from, NULL);
}

static void scale_task(const void *context, int64_t first, int64_t end) {
    const rows_job job = *(const rows_job *)context;
    for (int64_t row = first; row < end; row++) {
        row_view to = row_of(job.to, row), from = row_of(job.from, row);
        for (int64_t i = 0; i < to.count; i += LANES)
            store(to, i, load(from, i) * job.scale);
    }
}

static void op_scale(backend *self, matrix to, matrix from, float scale) {
    cpu_split(self, to.rows, 1, to.columns, scale_task, &(rows_job){to, from, .scale = scale});
}

static void add_rows(row_view to, row_view a, row_view b) {
    for (int64_t i = 0; i < to.count; i += LANES)
        store(to, i, load(a, i) + load(b, i));
}

static void add_task(const void *context, int64_t first, int64_t end) {
    const rows_job *job = context;
    for (int64_t row = first; row < end; row++)
        add_rows(row_of(job->to, row), row_of(job->from, row),
                 row_of(job->other, job->other.rows == 1 ? 0 : row));
}

static void op_add(backend *self, matrix to, matrix a, matrix b) {
    cpu_split(self, to.rows, 1, to.columns, add_task, &(rows_job){to, a, .other = b});
}

static void scale_runs_task(const void *context, int64_t first, int64_t end) {
    const rows_job job = *(const rows_job *)context;
    const int64_t run = job.to.columns / job.other.columns;
    for (int64_t row = first; row < end; row++) {
        const row_view to = row_of(job.to, row), from = row_of(job.from, row);
        const row_view factors = row_of(job.other, job.other.rows == 1 ? 0 : row);
        for (int64_t i = 0; run == 1 && i < to.count; i += LANES)
            store(to, i, load(from, i) * load(factors, i));
        for (int64_t at = 0; run > 1 && at < to.count; at += run) {
            const float factor = load(row_part(factors, at / run, 1), 0)[0];
            for (int64_t i = 0; i < run; i += LANES)
                store(row_part(to, at, run), i, load(row_part(from, at, run), i) * factor);
        }
    }
}

static void op_scale_runs(backend *self, matrix to, matrix from, matrix factors) {
    assert(to.columns % factors.columns == 0);
    cpu_split(self, to.rows, 1, to.columns, scale_runs_task,
              &(rows_job){to, from, .other = factors});
}

static void dot_runs_task(const void *context, int64_t first, int64_t end) {
    const rows_job job = *(const rows_job *)context;
    const int64_t run = job.from.columns / job.to.columns;
    for (int64_t row = first; row < end; row++) {
        for (int64_t column = 0; column < job.to.columns; column++) {
            const row_view a = row_part(row_of(job.from, row), column * run, run);
            const row_view b = row_part(row_of(job.other, row), column * run, run);
            vec sum = {0};
            for (int64_t i = 0; i < run; i += LANES)
                sum = vec_fma(load(a, i), load(b, i), sum);
            ((float *)matrix_row(job.to, row))[column] = vec_sum(sum);
        }
    }
}

static void op_dot_runs(backend *self, matrix to, matrix a, matrix b) {
    assert(to.type == DTYPE_F32 && a.columns % to.columns == 0);
    cpu_split(self, to.rows, 1, a.columns, dot_runs_task, &(rows_job){to, a, .other = b});
}

static void scatter_to_part(const rows_job *job, int64_t first_row, int64_t end_row, int64_t column,
                            int64_t columns) {
    for (int64_t row = 0; row < job->from.rows; row++) {
        int64_t target = job->index ? job->index[row] : 0;
        if (target < first_row || target >= end_row)
            continue;
        row_view to = row_part(row_of(job->to, target), column, columns);
        add_rows(to, to, row_part(row_of(job->from, row), column, columns));
    }
}

static void scatter_to_rows(const void *context, int64_t first, int64_t end) {
    const rows_job *job = context;
    scatter_to_part(job, first, end, 0, job->to.columns);
}

static void scatter_to_columns(const void *context, int64_t first, int64_t end) {
    const rows_job *job = context;
    scatter_to_part(job, 0, job->to.rows, first, end - first);
}

// Threads split `to`, since several source rows may be added to one row.
static void op_scatter_add_rows(backend *self, matrix to, matrix from, const int32_t *index) {
    const rows_job job = {to, from, .index = index};
    assert(to.type == DTYPE_F32 && to.columns == from.columns);
    if (to.rows * COLUMN_SHARE > to.columns && self->threads * COLUMN_SHARE > to.columns)
        cpu_split(self, to.rows, 1, from.rows * to.columns / to.rows, scatter_to_rows, &job);
    else
        cpu_split(self, to.columns, COLUMN_SHARE, from.rows, scatter_to_columns, &job);
}

static void op_sum_rows(backend *self, matrix to, matrix from) {
    op_scatter_add_rows(self, to, from, NULL);
}

static double row_squares(row_view row) {
    typedef double vec_doubles __attribute__((vector_size(sizeof(vec))));
    typedef double wide_doubles __attribute__((vector_size(2 * sizeof(vec))));
    vec_doubles low = {0}, high = {0};
    for (int64_t i = 0; i < row.count; i += LANES) {
        union {
            wide_doubles whole;
            vec_doubles half[2];
        } value = {__builtin_convertvector(load(row, i), wide_doubles)};
        low += value.half[0] * value.half[0];
        high += value.half[1] * value.half[1];
    }
    double sum = 0;
    for (int lane = 0; lane < LANES / 2; lane++)
        sum += low[lane] + high[lane];
    return sum;
}

typedef struct {
    matrix from;
    double by_row[1024];
} squares_job;

static void squares_task(const void *context, int64_t first, int64_t end) {
    squares_job *job = *(squares_job *const *)context;
    for (int64_t row = first; row < end; row++)
        job->by_row[row] = row_squares(row_of(job->from, row));
}

static void op_sum_squares(backend *self, double *total, matrix from, double sign) {
    squares_job batch, *job = &batch;
    for (int64_t first = 0; first < from.rows; first += batch.from.rows) {
        batch.from = matrix_rows(from, first, min64(COUNT_OF(batch.by_row), from.rows - first));
        cpu_split(self, batch.from.rows, 1, from.columns, squares_task, (const void *)&job);
        for (int64_t row = 0; row < batch.from.rows; row++)
            *total += sign * batch.by_row[row];
    }
}
