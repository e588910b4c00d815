// a b for few rows of a, as in decoding with weights stored [in, out]. A few rows of b at a time
// are read from end to end, and added to sums that stay in the cache.
#pragma once

#include "backend/cpu/ops/product_tile.h"

enum {
    ACROSS_ROWS = 8,  // of a, at most
    ACROSS_GROUP = 4, // of them use a cell of b as soon as it is read
    ACROSS_DEPTH = 8, // cells; rows of b that are a page apart still fit one set of the L1 cache
};
_Static_assert((STREAM_STRIDE * ACROSS_ROWS) <= PACKED_FLOATS, "a fits");

INLINE void across_columns(matrix sums, const float *a, matrix b, dtype a_type, int64_t depth,
                           int rows, int vectors) {
    vec sum[ACROSS_GROUP][4];
    sums.type = DTYPE_F32;
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sum[i][v] = i < sums.rows ? load(row_of(sums, i), v * LANES) : (vec){0};
    const char *ahead = matrix_row(b, b.rows);
    for (int64_t k = 0; k < depth; k++) {
        for (int64_t j = 0; j < cell_values(a_type); j++, ahead += b.stride_bytes)
            for (int64_t at = 0; at < vectors * LANES * dtype_bytes(b.type); at += CACHE_LINE_BYTES)
                __builtin_prefetch(ahead + at, 0, 2);
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            vec cells = read_across(b, k, v * LANES, a_type);
            UNROLLED_FOR (int i = 0; i < rows; i++)
                sum[i][v] = add_product(sum[i][v], vec_splat(a[i * STREAM_STRIDE + k]), cells,
                                        is_paired(a_type));
        }
    }
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            if (i < sums.rows)
                store(row_of(sums, i), v * LANES, sum[i][v]);
}

// Adds ACROSS_DEPTH cells of b, or fewer, to `rows` rows of sums, of which some may be padding.
INLINE void across_kernel(matrix sums, const float *a, matrix b, dtype a_type, int rows) {
    const int64_t depth = cell_count(b.rows, a_type);
    const int vectors = rows > 2 ? 2 : 4;
    const int64_t columns = round_down(b.columns, vectors * LANES);
    int64_t first = 0;
    for (; first < columns; first += vectors * LANES) {
        // Sliced to a constant width, the loads need no test for a tail.
        across_columns(matrix_columns(sums, first, vectors * LANES), a,
                       matrix_columns(b, first, vectors * LANES), a_type, depth, rows, vectors);
    }
    for (; first < b.columns; first += LANES)
        across_columns(matrix_columns(sums, first, b.columns - first), a,
                       matrix_columns(b, first, b.columns - first), a_type, depth, rows, 1);
}

INLINE void across_rows(matrix sums, const float *a, matrix b, dtype a_type) {
    for (int64_t row = 0; row < sums.rows; row += ACROSS_GROUP, a += ACROSS_GROUP * STREAM_STRIDE) {
        matrix group = matrix_rows(sums, row, min64(ACROSS_GROUP, sums.rows - row));
        if (group.rows > 2)
            across_kernel(group, a, b, a_type, 4);
        else if (group.rows > 1)
            across_kernel(group, a, b, a_type, 2);
        else
            across_kernel(group, a, b, a_type, 1);
    }
}

// The cells of a are in scratch->packed.
static void multiply_across(product job, cpu_scratch *scratch) {
    const float *a = scratch->packed;
    const dtype type = job.a.type;
    if (!(job.flags & MATMUL_ACCUMULATE))
        zero_matrix(job.sums);
    const int64_t step = ACROSS_DEPTH * cell_values(type);
    for (int64_t first = 0; first < job.b.rows; first += step, a += ACROSS_DEPTH) {
        matrix b = matrix_rows(job.b, first, min64(step, job.b.rows - first));
        // The same call three times: the compiler drops the tests of types that it knows.
        if (b.type == DTYPE_F32 && type == DTYPE_F32)
            across_rows(job.sums, a, b, DTYPE_F32); // NOLINT(bugprone-branch-clone)
        else if (b.type == DTYPE_BF16 && !is_paired(type) && type != DTYPE_F16)
            across_rows(job.sums, a, b, DTYPE_F32);
        else
            across_rows(job.sums, a, b, type);
    }
}
