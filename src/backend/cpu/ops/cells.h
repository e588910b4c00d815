// A product's operands as its inner loops read them: in 32-bit cells. A cell is one f32, or, where
// the level has pairs and a is bf16, the two bf16 values at an even index of the sum and the next.
#pragma once

#include "backend/cpu/ops/vector.h"

enum {
    LINE_CELLS = CACHE_LINE_BYTES / 4,
    // Where a has few rows, all of them are packed at once, this many cells of each.
    STREAM_DEPTH = 2048,
    STREAM_STRIDE = STREAM_DEPTH + LINE_CELLS,
};

// sums = a b, or sums += a b, in f32.
typedef struct {
    matrix sums, a, b;
    unsigned flags;
} product;

static product product_columns(product whole, int64_t first, int64_t count) {
    whole.sums = matrix_columns(whole.sums, first, count);
    whole.b = whole.flags & MATMUL_TRANSPOSE_B ? matrix_rows(whole.b, first, count)
                                               : matrix_columns(whole.b, first, count);
    return whole;
}

static product product_rows(product whole, int64_t first, int64_t count) {
    whole.sums = matrix_rows(whole.sums, first, count);
    whole.a = whole.flags & MATMUL_TRANSPOSE_A ? matrix_columns(whole.a, first, count)
                                               : matrix_rows(whole.a, first, count);
    return whole;
}

// The part of the sum over [first, first + count).
static product product_depth(product whole, int64_t first, int64_t count) {
    whole.a = whole.flags & MATMUL_TRANSPOSE_A ? matrix_rows(whole.a, first, count)
                                               : matrix_columns(whole.a, first, count);
    whole.b = whole.flags & MATMUL_TRANSPOSE_B ? matrix_columns(whole.b, first, count)
                                               : matrix_rows(whole.b, first, count);
    whole.flags |= first > 0 ? MATMUL_ACCUMULATE : 0;
    return whole;
}

static int64_t summed_count(const product *job) {
    return job->flags & MATMUL_TRANSPOSE_A ? job->a.rows : job->a.columns;
}

INLINE bool is_paired(dtype a_type) {
    return HAS_PAIRS && a_type == DTYPE_BF16;
}

INLINE int64_t cell_values(dtype a_type) {
    return is_paired(a_type) ? 2 : 1;
}

INLINE int64_t cell_count(int64_t values, dtype a_type) {
    return is_paired(a_type) ? (values + 1) / 2 : values;
}

// The one step of every product's sum.
INLINE vec add_product(vec sum, vec a, vec b, bool paired) {
#if HAS_PAIRS
    if (paired)
        return vec_dot_pairs(a, b, sum);
#endif
    (void)paired;
    return vec_accumulate(sum, a, b);
}

INLINE bool needs_rounding(dtype type, dtype a_type) {
    return a_type != DTYPE_F32 && a_type != type;
}

// What one 32-bit word of b holds, when b's rows run along the summed index.
typedef enum { WORD_F32, WORD_TWO_BF16, WORD_TWO_F16, WORD_PAIR } word_kind;

INLINE word_kind cell_kind(dtype a_type) {
    return is_paired(a_type) ? WORD_PAIR : WORD_F32;
}

INLINE word_kind word_kind_of(dtype type, dtype a_type) {
    if (type == DTYPE_F16)
        return WORD_TWO_F16;
    return type == DTYPE_BF16 && !is_paired(a_type) ? WORD_TWO_BF16 : cell_kind(a_type);
}

INLINE int word_cells(word_kind kind) {
    return kind == WORD_TWO_BF16 || kind == WORD_TWO_F16 ? 2 : 1;
}

INLINE vec cell_of(const vec words[4], int k, word_kind kind) {
    if (word_cells(kind) == 1)
        return words[k];
    const vec_bits two = (vec_bits)words[k / 2];
    if (kind == WORD_TWO_BF16)
        return (vec)(k % 2 ? two & 0xffff0000 : two << 16);
    uint16_t halves[LANES];
    vec_store_u16(halves, k % 2 ? two >> 16 : two & 0xffff);
    return vec_load_f16(halves);
}

INLINE vec load_rounded(row_view row, int64_t at, dtype a_type) {
    vec value = load(row, at);
    return needs_rounding(row.type, a_type) ? vec_round(value, a_type) : value;
}

INLINE void widen_rows(float *to, int64_t stride, matrix from, dtype type, dtype a_type) {
    from.type = type;
    for (int64_t row = 0; row < from.rows; row++, to += stride) {
        row_view values = row_of(from, row);
        int64_t i = 0;
        for (; i + 4 * LANES <= values.count; i += 4 * LANES)
            UNROLLED_FOR (int v = 0; v < 4 * LANES; v += LANES)
                vec_store(to + i + v, vec_round(load_whole(values.data, type, i + v), a_type));
        for (; i < round_up(values.count, LINE_CELLS); i += LANES)
            vec_store(to + i, vec_round(load(values, i), a_type));
    }
}

// Rows that run along the sum become rows of cells, with zeros up to a whole line.
static void read_along(float *to, int64_t stride, matrix from, dtype a_type) {
    if (is_paired(a_type)) {
        int64_t last_line = round_down(cell_count(from.columns, a_type) - 1, LINE_CELLS);
        for (int64_t row = 0; row < from.rows; row++)
            memset(to + row * stride + last_line, 0, CACHE_LINE_BYTES);
        convert_matrix((matrix){to, DTYPE_BF16, from.rows, from.columns, 4 * stride}, from);
    } else if (needs_rounding(from.type, a_type))
        widen_rows(to, stride, from, from.type, a_type);
    else if (from.type == DTYPE_F32)
        widen_rows(to, stride, from, DTYPE_F32, DTYPE_F32);
    else if (from.type == DTYPE_BF16)
        widen_rows(to, stride, from, DTYPE_BF16, DTYPE_F32);
    else
        widen_rows(to, stride, from, DTYPE_F16, DTYPE_F32);
}

// Where the sum runs down the rows: cell k of the columns from `column`.
INLINE vec read_across(matrix from, int64_t k, int64_t column, dtype a_type) {
    if (!is_paired(a_type))
        return load_rounded(row_of(from, k), column, a_type);
    vec_bits pair = (vec_bits)load_rounded(row_of(from, 2 * k), column, a_type) >> 16;
    if (LIKELY(2 * k + 1 < from.rows))
        pair |= (vec_bits)load_rounded(row_of(from, 2 * k + 1), column, a_type);
    return (vec)pair;
}
