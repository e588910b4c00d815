// Ops that move, add and sum rows.
#include "backend/cuda/kernels.cuh"

static bool is_small(matrix values) {
    return values.rows * values.stride_bytes <= STAGING_BYTES;
}

static void zero(backend *self, matrix to) {
    if (is_small(to))
        return cuda_fill_soon(cuda_of(self), to, 0);
    each_octet(self, to.rows, to.columns,
               [=] __device__(int64_t row, int64_t column) { store_octet(to, row, column, {}); });
}

static __device__ void copy_octet(const matrix &to, int64_t to_row, const matrix &from,
                                  int64_t from_row, int64_t column) {
    if (to.type == from.type && to.type != DTYPE_F32) // copy the bits: they may not be floats
        row_tail(to, to_row, column).write(0, row_tail(from, from_row, column).read(0));
    else
        store_octet(to, to_row, column, load_octet(from, from_row, column));
}

static void gather_rows(backend *self, matrix to, matrix from, const int32_t *index) {
    each_octet(self, to.rows, to.columns, [=] __device__(int64_t row, int64_t column) {
        int64_t source = index ? index[row] : row;
        if (source >= 0)
            copy_octet(to, row, from, source, column);
    });
}

static void convert(backend *self, matrix to, matrix from) {
    if (to.type == from.type && is_small(to) && is_small(from))
        cuda_copy_soon(cuda_of(self), to, from);
    else
        gather_rows(self, to, from, nullptr);
}

void cuda_move_rows(gpu *card, matrix tile, int64_t first_row, const int32_t *host_rows,
                    matrix dense, bool write) {
    backend *self = &card->base;
    int32_t *rows = (int32_t *)cuda_of(self)->scratch;
    assert(dense.rows * sizeof *rows <= SCRATCH_BYTES);
    self->ops.upload(self, rows, host_rows, dense.rows * sizeof *rows);
    each_octet(self, dense.rows, dense.columns, [=] __device__(int64_t i, int64_t column) {
        const int64_t row = rows[i] - first_row;
        copy_octet(write ? tile : dense, write ? row : i, write ? dense : tile, write ? i : row,
                   column);
    });
}

static void scale(backend *self, matrix to, matrix from, float factor) {
    each_octet(self, to.rows, to.columns, [=] __device__(int64_t row, int64_t column) {
        octet values = load_octet(from, row, column);
        FOR_OCTET (i)
            values[i] *= factor;
        store_octet(to, row, column, values);
    });
}

static void add(backend *self, matrix to, matrix a, matrix b) {
    each_octet(self, to.rows, to.columns, [=] __device__(int64_t row, int64_t column) {
        octet sums = load_octet(a, row, column);
        const octet terms = load_octet(b, b.rows == 1 ? 0 : row, column);
        FOR_OCTET (i)
            sums[i] += terms[i];
        store_octet(to, row, column, sums);
    });
}

static void scale_runs(backend *self, matrix to, matrix from, matrix factors) {
    const int64_t run = to.columns / factors.columns;
    each_element(self, to.rows, to.columns, [=] __device__(int64_t row, int64_t column) {
        store(to, row, column,
              load(from, row, column) * load(factors, factors.rows == 1 ? 0 : row, column / run));
    });
}

static void dot_runs(backend *self, matrix to, matrix a, matrix b) {
    const int64_t run = a.columns / to.columns;
    each_warp(self, to.rows * to.columns, [=] __device__(int64_t index, int lane) {
        const int64_t row = index / to.columns, first = index % to.columns * run;
        float sum = 0;
        for (int64_t column = first + lane; column < first + run; column += WARP)
            sum += load(a, row, column) * load(b, row, column);
        sum = lane_sum(sum);
        if (!lane)
            at<float>(to, row, index % to.columns) = sum;
    });
}

// Several rows may go to one, so a thread owns a column of every so many rows of `to`.
static void scatter_add_rows(backend *self, matrix to, matrix from, const int32_t *index) {
    const int32_t shares = from.rows < 512 ? 2 : 32;
    each_element(self, shares, to.columns, [=] __device__(int64_t share, int64_t column) {
        for (int64_t row = 0; row < from.rows; row++)
            if (index[row] >= 0 && (index[row] & (shares - 1)) == share)
                at<float>(to, index[row], column) += load(from, row, column);
    });
}

static void sum_rows(backend *self, matrix to, matrix from) {
    add_column_sums(self, to, from.rows, [=] __device__(int64_t row, int64_t column) {
        return load_octet(from, row, column);
    });
}

static void sum_squares(backend *self, double *total, matrix from, double sign) {
    double *parts = (double *)cuda_of(self)->scratch;
    const int64_t count = min64(from.rows, 4096);
    each_warp(self, count, [=] __device__(int64_t part, int lane) {
        double sum = 0;
        for (int64_t row = part; row < from.rows; row += count) {
            FOR_LANE (column, lane, from.columns) {
                const octet values = load_octet(from, row, column);
                FOR_OCTET (i)
                    sum += (double)values[i] * values[i];
            }
        }
        sum = lane_sum(sum);
        if (!lane)
            parts[part] = sum;
    });
    each_warp(self, 1, [=] __device__(int64_t, int lane) {
        double sum = 0;
        for (int64_t part = lane; part < count; part += WARP)
            sum += parts[part];
        sum = lane_sum(sum);
        if (!lane)
            *total += sign * sum;
    });
}

void cuda_add_row_ops(backend_ops *ops) {
    ops->zero = zero;
    ops->convert = convert;
    ops->scale = scale;
    ops->add = add;
    ops->scale_runs = scale_runs;
    ops->dot_runs = dot_runs;
    ops->gather_rows = gather_rows;
    ops->scatter_add_rows = scatter_add_rows;
    ops->sum_rows = sum_rows;
    ops->sum_squares = sum_squares;
}
