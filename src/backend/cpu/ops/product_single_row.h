// The kernels of product_blocks.h for one row of a, to the same bits. Nothing else would use the
// unpacked codes, so they are multiplied in their registers.
#pragma once

#include "backend/cpu/ops/product_blocks.h"

// ---- In integers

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

static int64_t multiply_rounded_row(const weight_product *job, bool extended,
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

// ---- Exactly, for MXFP4 in safetensors

// Each addition waits for the one before it, so this many vectors of sums go abreast.
enum { ABREAST = 4, ABREAST_ROWS = ABREAST * LANES, MXFP4_BLOCK_BYTES = SMALL_BLOCK / 2 };
_Static_assert(ABREAST * sizeof(unpacked) <= sizeof(float) * SPARE_FLOATS, "a slice fits");

// Leaves the nibbles as they are, four words for each block.
static void transpose_mxfp4(unpacked *to, weight_view from) {
    char room[LANES * SLICE_BLOCKS];
    unpack_exponents(to, from.scales, room);
    for (int64_t block = 0; block < from.scales.columns; block++)
        vec_load_columns((vec *)&to->runs[4 * block],
                         (char *)from.codes.data + block * MXFP4_BLOCK_BYTES,
                         from.codes.stride_bytes);
}

// A word has eight columns: the even ones in its bytes' low halves.
INLINE void add_mxfp4_block(vec sums[ABREAST], const float *a, const unpacked *b, int64_t block) {
    for (int64_t word = 4 * block; word < 4 * block + 4; word++, a += 8) {
        vec_bits halves[ABREAST][2];
        UNROLLED_FOR (int i = 0; i < 2 * ABREAST; i++)
            halves[i / 2][i % 2] =
                nibble_codes(field(b[i / 2].runs[word], i % 2 * 4, 4, 0), DTYPE_MXFP4);
        UNROLLED_FOR (int k = 0; k < 8; k++)
            UNROLLED_FOR (int v = 0; v < ABREAST; v++) {
                const vec value = vec_fma(unsigned_byte(halves[v][k % 2], k / 2),
                                          b[v].scales[2 * block], b[v].offsets[2 * block]);
                sums[v] = vec_accumulate(sums[v], vec_splat(a[k]), value);
            }
    }
}

// For ABREAST_ROWS rows of b. As many that follow them are fetched meanwhile.
static void add_mxfp4_rows(float *c, weight_view b, cpu_scratch *scratch) {
    unpacked *slice = (unpacked *)scratch->spare;
    const char *next = matrix_row(b.codes, ABREAST_ROWS);
    const char *next_scales = matrix_row(b.scales, ABREAST_ROWS);
    vec sums[ABREAST];
    UNROLLED_FOR (int v = 0; v < ABREAST; v++)
        sums[v] = vec_load(c + v * LANES);
    for (int64_t first = 0; first < b.codes.columns; first += SLICE_COLUMNS) {
        const weight_view part =
            weight_columns(b, first, min64(SLICE_COLUMNS, b.codes.columns - first));
        for (int v = 0; v < ABREAST; v++)
            transpose_mxfp4(&slice[v], weight_rows(part, v * LANES, LANES));
        for (int64_t block = 0; block < part.scales.columns; block++) {
            __builtin_prefetch(next_scales += ABREAST_ROWS, 0, 2);
            UNROLLED_FOR (int i = 0; i < ABREAST_ROWS * MXFP4_BLOCK_BYTES / CACHE_LINE_BYTES; i++)
                __builtin_prefetch(next += CACHE_LINE_BYTES, 0, 2);
            add_mxfp4_block(sums, scratch->packed + first + block * SMALL_BLOCK, slice, block);
        }
    }
    UNROLLED_FOR (int v = 0; v < ABREAST; v++)
        vec_store(c + v * LANES, sums[v]);
}

static int64_t multiply_mxfp4_row(const weight_product *job, cpu_scratch *scratch) {
    const int64_t count = round_down(job->c.columns, ABREAST_ROWS);
    if (!(job->flags & MATMUL_ACCUMULATE))
        zero_matrix(matrix_columns(job->c, 0, count));
    for (int64_t first = 0; first < count; first += ABREAST_ROWS)
        add_mxfp4_rows((float *)job->c.data + first, weight_rows(job->b, first, ABREAST_ROWS),
                       scratch);
    return count;
}

// pack_slices has put a in the scratch memory. Returns how many of c's columns it has done: all but
// a few, or none.
static int64_t multiply_single_row(const weight_product *job, bool extended, cpu_scratch *scratch) {
    if (rounds_inputs(job))
        return multiply_rounded_row(job, extended, scratch);
    return job->b.codes.type == DTYPE_MXFP4 && !is_paired(job->a.type)
               ? multiply_mxfp4_row(job, scratch)
               : 0;
}
