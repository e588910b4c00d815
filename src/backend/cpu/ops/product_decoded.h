// Products with the values of a type of base/encodings.h. A piece of b is decoded into the cache,
// and goes through the ordinary kernels.
#pragma once

#include "backend/cpu/ops/matmul.h"
#include "backend/cpu/ops/unpack.h"

enum {
    DECODED_SIDE = 256,                             // of a piece; every type's blocks divide it
    DECODED_STRIDE = DECODED_SIDE + 2 * LINE_CELLS, // which spreads rows over the cache's sets
    STREAMED_PIECE_ROWS = 32, // for a few rows of a, so that a piece stays in the L1 cache
};
_Static_assert(WORK_FLOATS >= DECODED_SIDE * DECODED_STRIDE, "a piece fits");
_Static_assert(DECODED_SIDE <= (int)BLOCK_COLUMNS && DECODED_SIDE <= (int)BLOCK_DEPTH, "a block");

typedef struct {
    matrix to;
    int64_t panel_bytes; // from TILE_COLUMNS of a row to the next; FP8 has them side by side
    weight_view from;
    const char *next; // the codes of the piece that follows, which are fetched meanwhile
    int64_t row_bytes;
} decoding;

INLINE void fetch_next_row(const decoding *job, int64_t row) {
    const char *start = job->next + row * job->from.codes.stride_bytes;
    for (int64_t at = 0; at < job->row_bytes; at += CACHE_LINE_BYTES)
        __builtin_prefetch(start + at, 0, 2);
    __builtin_prefetch(start + job->row_bytes - 1, 0, 2);
}

typedef uint16_t vec_shorts __attribute__((vector_size(4 * LANES)));

// From codes in the upper bytes to f16 numbers that are 256 times too small. Unlike those of f32,
// its subnormals are not slow.
INLINE void widen_fp8(uint16_t to[2 * LANES], vec_shorts codes) {
    typedef int16_t signed_shorts __attribute__((vector_size(4 * LANES)));
    const vec_shorts halves = (vec_shorts)((signed_shorts)codes >> 1) & 0xbf80;
    // Only NaN's code, all ones, carries into the exponent's top bit.
    vec_store(to, (vec)(halves | ((halves + 0x80) & 0x4000)));
}

// As vec_upper_bf16, where a NaN's lower half is zero.
INLINE vec_bits upper_bf16_of_tame(vec value) {
    return (vec_bits)value + 0x7fff + ((vec_bits)value >> 16 & 1);
}

// The even and the odd columns go apart, so that no number ever crosses lanes.
INLINE void decode_fp8_block(char *to, const char *codes, float scale, dtype type) {
    alignas(vec) uint16_t evens[FP8_BLOCK / 2], odds[FP8_BLOCK / 2];
    UNROLLED_FOR (int at = 0; at < FP8_BLOCK / 2; at += 2 * LANES) {
        const vec_shorts two = (vec_shorts)vec_load(codes + 2 * at);
        widen_fp8(evens + at, two << 8);
        widen_fp8(odds + at, two);
    }
    __asm__("" : : "r"(evens), "r"(odds) : "memory"); // loads split a vector faster than shuffles
    const float factor = isnan(scale) ? NAN : 256 * scale;
    for (int at = 0; at < FP8_BLOCK / 2; at += LANES) {
        const vec even = vec_load_f16(evens + at) * factor, odd = vec_load_f16(odds + at) * factor;
        if (type == DTYPE_BF16)
            vec_store(to + 4 * at, (vec)(upper_bf16_of_tame(even) >> 16 |
                                         (upper_bf16_of_tame(odd) & 0xffff0000)));
        else
            store_pairs((row_view){to + 2 * at * dtype_bytes(type), type, 2 * LANES}, 0,
                        (column_pairs){even, odd});
    }
}

INLINE void decode_fp8(const decoding *start, dtype type) {
    const decoding job = *start;
    char padded[DECODED_SIDE] = {0};
    for (int64_t row = 0; row < job.to.rows; row++) {
        const char *codes = matrix_row(job.from.codes, row);
        const float *scales = matrix_row(job.from.scales, row);
        fetch_next_row(&job, row);
        if (job.to.columns % FP8_BLOCK)
            codes = memcpy(padded, codes, (size_t)job.to.columns);
        for (int64_t first = 0; first < job.to.columns; first += FP8_BLOCK)
            decode_fp8_block((char *)matrix_row(job.to, row) + first * dtype_bytes(type),
                             codes + first, *scales++, type);
    }
}

// Turns the runs back into rows of codes.
static void transpose_runs(int8_t to[LANES][DECODED_SIDE], const unpacked *from, int64_t columns) {
    for (int64_t run = 0; 4 * run < columns; run += LANES)
        for (int64_t row = 0; row < LANES; row += 4) {
            vec four[4];
            vec_load_columns(four, (const char *)&from->runs[run] + 4 * row, sizeof(vec));
            UNROLLED_FOR (int i = 0; i < 4; i++)
                vec_store(&to[row + i][4 * run], four[i]);
        }
}

INLINE void scale_codes(const decoding *job, int64_t row, const int8_t *codes,
                        const unpacked *grids) {
    const float *scales = (const float *)grids->scales + row % LANES;
    const float *offsets = (const float *)grids->offsets + row % LANES;
    const int64_t second_half = has_scales_by_16(job->from.codes.type) ? LANES : 0;
    char *to = matrix_row(job->to, row);
    for (int64_t first = 0; first < job->to.columns; first += SMALL_BLOCK) {
        UNROLLED_FOR (int i = 0; i < SMALL_BLOCK; i += LANES) {
            const int64_t grid = i < 16 ? 0 : second_half;
            store_whole(to + i / TILE_COLUMNS * job->panel_bytes, job->to.type, i % TILE_COLUMNS,
                        vec_fma(vec_from_ints(vec_load_codes(codes + first + i)),
                                vec_splat(scales[grid]), vec_splat(offsets[grid])));
        }
        to += SMALL_BLOCK / TILE_COLUMNS * job->panel_bytes;
        scales += 2 * LANES;
        offsets += 2 * LANES;
    }
}

INLINE void decode_blocks(const decoding *start, unpacked *slice, dtype type) {
    alignas(vec) int8_t codes[LANES][DECODED_SIDE];
    lookahead none = {.start = (char *)slice};
    decoding job = *start;
    job.to.type = type;
    for (int64_t first = 0; first < job.to.rows; first += LANES) {
        const int64_t rows = min64(LANES, job.to.rows - first);
        unpack_slice(slice, weight_rows(job.from, first, rows), &none);
        transpose_runs(codes, slice, job.to.columns);
        for (int64_t lane = 0; lane < rows; lane++) {
            fetch_next_row(&job, first + lane);
            scale_codes(&job, first + lane, codes[lane], slice);
        }
    }
}

INLINE void decode_as(const decoding *job, unpacked *slice, dtype type) {
    if (job->from.codes.type == DTYPE_FP8)
        decode_fp8(job, type);
    else
        decode_blocks(job, slice, type);
}

static __attribute__((noinline)) void decode_piece(const decoding *job, unpacked *slice) {
    if (job->to.type == DTYPE_F32)
        decode_as(job, slice, DTYPE_F32);
    else if (job->to.type == DTYPE_BF16)
        decode_as(job, slice, DTYPE_BF16);
    else
        decode_as(job, slice, DTYPE_F16);
}

// Rounding b to a's type takes longer than decoding it. GGUF's types do not ask for it, and bf16
// holds the values of MXFP4 as they are.
static dtype decoded_type(dtype a_type, dtype b_type) {
    const bool as_is =
        dtype_is_gguf_block(b_type) || (b_type == DTYPE_MXFP4 && a_type == DTYPE_BF16);
    return as_is && !is_paired(a_type) ? DTYPE_F32 : a_type;
}

// Of a piece of b, at most DECODED_SIDE each way.
static void multiply_piece(product job, weight_view b, const char *next, cpu_scratch *scratch) {
    const dtype type = decoded_type(job.a.type, b.codes.type);
    const bool is_unrounded = type != job.a.type;
    const bool skips_packing = is_unrounded && !(job.flags & MATMUL_TRANSPOSE_B);
    job.b = (matrix){scratch->work, type, b.codes.rows, b.codes.columns,
                     DECODED_STRIDE * dtype_bytes(type)};
    job.flags |= is_unrounded ? MATMUL_UNPAIRED : 0; // whose cells are f32
    decoding piece = {job.b, TILE_COLUMNS * dtype_bytes(type), b, next,
                      dtype_row_bytes(b.codes.type, b.codes.columns)};
    if (skips_packing) {
        piece.to.data = packed_panels(scratch);
        piece.to.stride_bytes = sizeof(tile_row);
        piece.panel_bytes = 4 * panel_floats(job.b.rows, TILE_COLUMNS);
    }
    decode_piece(&piece, (unpacked *)scratch->spare);
    if (skips_packing)
        multiply_panels(job, NO_MATRIX, NO_MATRIX, scratch);
    else if (is_unrounded)
        multiply_block(job, NO_MATRIX, NO_MATRIX, scratch);
    else
        multiply(job, scratch);
}

// At most DECODED_SIDE columns of c.
static void multiply_pieces(weight_product job, cpu_scratch *scratch) {
    const bool turned = job.flags & MATMUL_TRANSPOSE_B;
    const matrix b = job.b.codes;
    for (int64_t done = 0; done < job.a.columns; done += DECODED_SIDE) {
        const int64_t depth = min64(DECODED_SIDE, job.a.columns - done), end = done + depth;
        const char *next = !turned           ? matrix_row(b, end)
                           : end < b.columns ? weight_columns(job.b, end, 0).codes.data
                                             : matrix_row(b, b.rows);
        multiply_piece((product){job.c, matrix_columns(job.a, done, depth),
                                 .flags = job.flags | (done ? MATMUL_ACCUMULATE : 0)},
                       (turned ? weight_columns : weight_rows)(job.b, done, depth), next, scratch);
    }
}

static weight_product weight_product_columns(weight_product whole, int64_t first, int64_t count) {
    whole.c = matrix_columns(whole.c, first, count);
    whole.b =
        (whole.flags & MATMUL_TRANSPOSE_B ? weight_rows : weight_columns)(whole.b, first, count);
    return whole;
}

static void multiply_decoded(weight_product job, cpu_scratch *scratch) {
    const bool is_direct = job.flags & MATMUL_TRANSPOSE_B && job.a.rows <= DIRECT_ROWS;
    const int64_t step = is_direct ? STREAMED_PIECE_ROWS : DECODED_SIDE;
    for (int64_t first = 0; first < job.c.columns; first += step)
        multiply_pieces(weight_product_columns(job, first, min64(step, job.c.columns - first)),
                        scratch);
}
