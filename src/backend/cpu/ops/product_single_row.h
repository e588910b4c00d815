// The integer kernel of product_blocks.h for one row of a, to the same bits. Nothing else would use
// the unpacked codes, so they are multiplied in their registers.
#pragma once

#include "backend/cpu/ops/product_blocks.h"

// LANES rows of b, and the row of a.
typedef struct {
    const char *b;
    int64_t stride_bytes, blocks; // of 32 columns
    const rounded_slice *a;
} single_pass;

INLINE vec single_pass_as(vec sums, const single_pass *job, dtype type, bool extended) {
    const int blocks = gguf_block_columns(type) / SMALL_BLOCK, bytes = dtypes[type].block_bytes;
    const int step = has_scales_by_16(type) ? 1 : 2;
    const char *at = job->b;
    for (uint64_t first = 0; first < (uint64_t)job->blocks; first += (uint64_t)blocks) {
        const rounded_slice *a = &job->a[first / SLICE_BLOCKS];
        const int64_t block = first % SLICE_BLOCKS;
        vec scales[MOST_GRIDS], offsets[MOST_GRIDS];
        single_row row;
        row.runs = (const int32_t *)a->runs + block, row.type = type, row.extended = extended;
        UNROLLED_FOR (int group = 0; group < 2 * blocks; group += step)
            row.dots[group] = row.halves[group] = (vec_ints){0};
        unpack_block(&(unpacking){at, job->stride_bytes, NULL, scales, offsets, .row = &row}, type);
        UNROLLED_FOR (int group = 0; group < 2 * blocks; group += step)
            sums = add_group(sums, row.dots[group], scales[group], offsets[group], a,
                             block + group / 2, group % 2);
        at += bytes;
        __asm__("" : "+r"(at)); // or the compiler keeps a pointer for every row
    }
    return sums;
}

// Where sums can be kept in halves, the extension would gain too little to compile everything
// twice.
static __attribute__((noinline)) vec pass_single_row(vec sums, const single_pass *job, dtype type,
                                                     bool extended) {
#define AS(type)                                                                                   \
    case type:                                                                                     \
        return OPTIONAL_DOT && !HALF_SUMS && extended ? single_pass_as(sums, job, type, true)      \
                                                      : single_pass_as(sums, job, type, false)
    switch (type) {
        EACH_GGUF_BLOCK(AS);
    default:
        assert(false);
        return sums;
    }
#undef AS
}

// Returns how many of c's columns it has done, which leaves fewer than LANES.
static int64_t multiply_single_row(const weight_product *job, bool extended,
                                   const cpu_scratch *scratch) {
    const matrix b = job->b.codes;
    float *c = job->c.data;
    int64_t first = 0;
    for (int64_t run; b.rows - first >= LANES; first += run * LANES) {
        run = stream_rows(b.rows - first, LANES);
        single_pass pass = {NULL, run * b.stride_bytes, b.columns / SMALL_BLOCK,
                            (const rounded_slice *)scratch->packed};
        for (int64_t row = first; row < first + run; row++) {
            vec sums = {0};
            for (int i = 0; i < LANES && job->flags & MATMUL_ACCUMULATE; i++)
                sums[i] = c[row + i * run];
            pass.b = matrix_row(b, row);
            sums = pass_single_row(sums, &pass, b.type, extended);
            for (int i = 0; i < LANES; i++)
                c[row + i * run] = sums[i];
        }
    }
    return first;
}
