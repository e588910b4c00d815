// Vectors to and from rows of any type and length, and functions of vectors. A row's tail goes
// through a whole vector, so it meets the same arithmetic as the body.
#pragma once

#include "backend/cpu/level.h"

#define LIKELY(condition) __builtin_expect(condition, 1)

INLINE vec vec_load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void vec_store(void *to, vec value) {
    memcpy(to, &value, sizeof value);
}

INLINE vec vec_from_ints(vec_ints value) {
    return __builtin_convertvector(value, vec);
}

INLINE vec_ints vec_to_ints(vec value) {
    return __builtin_convertvector(value, vec_ints);
}

INLINE vec vec_abs(vec value) {
    return (vec)((vec_bits)value & 0x7fffffff);
}

// `mask` is the result of a comparison.
INLINE vec vec_select(vec_bits mask, vec yes, vec no) {
    return (vec)((mask & (vec_bits)yes) | (~mask & (vec_bits)no));
}

INLINE vec vec_keep(vec_bits mask, vec value) {
    return (vec)(mask & (vec_bits)value);
}

// 0, 1, 2 and so on.
INLINE vec vec_lanes(void) {
    static const float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_load(lanes);
}

// from[0], from[1], from[0] and so on.
INLINE vec vec_splat_two(const float *from) {
    typedef uint64_t vec_twos __attribute__((vector_size(4 * LANES)));
    uint64_t two;
    memcpy(&two, from, sizeof two);
    return (vec)((vec_twos){0} | two);
}

INLINE vec vec_swap_neighbours(vec value) {
    vec swapped = value;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
        swapped[lane] = value[lane ^ 1];
    return swapped;
}

// The first `count` lanes of `value`, and then those of `rest`.
INLINE vec vec_first(int64_t count, vec value, vec rest) {
    return LIKELY(count >= LANES) ? value
                                  : vec_select((vec_bits)(vec_lanes() < (float)count), value, rest);
}

INLINE vec_bits vec_is_nan(vec value) {
    return (vec_bits)(value != value); // NOLINT(misc-redundant-expression)
}

// As bf16_from_float does, in the upper halves. The lower halves are left over.
INLINE vec_bits vec_upper_bf16(vec value) {
    vec_bits bits = (vec_bits)value, nan = vec_is_nan(value);
    return (bits | (nan & 0x400000)) + (~nan & (0x7fff + (bits >> 16 & 1)));
}

INLINE vec vec_round(vec value, dtype type) {
    if (type != DTYPE_F16)
        return type == DTYPE_F32 ? value : (vec)(vec_upper_bf16(value) & 0xffff0000);
    uint16_t halves[LANES];
    vec_store_f16(halves, value);
    return vec_load_f16(halves);
}

// One row of a matrix.
typedef struct {
    char *data;
    dtype type;
    int64_t count;
} row_view;

INLINE row_view row_of(matrix whole, int64_t row) {
    return (row_view){matrix_row(whole, row), whole.type, whole.columns};
}

INLINE row_view row_part(row_view whole, int64_t first, int64_t count) {
    return (row_view){whole.data + first * dtype_bytes(whole.type), whole.type, count};
}

INLINE row_view row_of_floats(float *data, int64_t count) {
    return (row_view){(char *)data, DTYPE_F32, count};
}

INLINE vec load_whole(const char *data, dtype type, int64_t at) {
    if (type == DTYPE_F32)
        return vec_load(data + 4 * at);
    return type == DTYPE_BF16 ? (vec)(vec_load_u16(data + 2 * at) << 16)
                              : vec_load_f16(data + 2 * at);
}

INLINE void store_whole(char *data, dtype type, int64_t at, vec value) {
    if (type == DTYPE_F32)
        vec_store(data + 4 * at, value);
    else if (type == DTYPE_BF16)
        vec_store_u16(data + 2 * at, vec_upper_bf16(value) >> 16);
    else
        vec_store_f16(data + 2 * at, value);
}

// Copies up to a vector's bytes. Not by memcpy: a call, however rare, would keep the loop around it
// from holding anything in vector registers.
INLINE void copy_tail(char *to, const char *from, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 2) {
        memcpy(to + i, from + i, 2);
        __asm__("" : "+r"(i)); // or the compiler turns the loop into memcpy
    }
}

INLINE void copy_bytes(char *to, const char *from, int64_t bytes) {
    int64_t i = 0;
    for (; i + (int64_t)sizeof(vec) <= bytes; i += sizeof(vec))
        vec_store(to + i, vec_load(from + i));
    copy_tail(to + i, from + i, bytes - i);
}

// Lanes past the row's end are zero.
INLINE vec load(row_view row, int64_t at) {
    if (LIKELY(at + LANES <= row.count))
        return load_whole(row.data, row.type, at);
    vec padded = {0};
    const int64_t bytes = dtype_bytes(row.type);
    copy_tail((char *)&padded, row.data + at * bytes, (row.count - at) * bytes);
    return load_whole((char *)&padded, row.type, 0);
}

INLINE void store(row_view row, int64_t at, vec value) {
    if (LIKELY(at + LANES <= row.count)) {
        store_whole(row.data, row.type, at, value);
        return;
    }
    vec padded = {0};
    const int64_t bytes = dtype_bytes(row.type);
    store_whole((char *)&padded, row.type, 0, value);
    copy_tail(row.data + at * bytes, (char *)&padded, (row.count - at) * bytes);
}

typedef struct {
    vec even, odd;
} column_pairs;

// Columns 2 * at and 2 * at + 1, and a vector of pairs from there.
INLINE column_pairs load_pairs(row_view x, int64_t at) {
    float both[2 * LANES], even[LANES], odd[LANES];
    vec_store(both, load(x, 2 * at));
    vec_store(both + LANES, 2 * at + LANES < x.count ? load(x, 2 * at + LANES) : (vec){0});
    for (int64_t lane = 0; lane < LANES; lane++)
        even[lane] = both[2 * lane], odd[lane] = both[2 * lane + 1];
    return (column_pairs){vec_load(even), vec_load(odd)};
}

INLINE void store_pairs(row_view x, int64_t at, column_pairs pairs) {
    float both[2 * LANES];
    for (int64_t lane = 0; lane < LANES; lane++)
        both[2 * lane] = pairs.even[lane], both[2 * lane + 1] = pairs.odd[lane];
    store(x, 2 * at, vec_load(both));
    if (2 * at + LANES < x.count)
        store(x, 2 * at + LANES, vec_load(both + LANES));
}

INLINE void convert_as(matrix to, dtype to_type, matrix from, dtype from_type) {
    to.type = to_type;
    from.type = from_type;
    from.columns = to.columns;
    for (int64_t row = 0; row < to.rows; row++) {
        const row_view target = row_of(to, row), source = row_of(from, row);
        int64_t i = 0;
        for (; i + LANES <= to.columns; i += LANES)
            store_whole(target.data, to_type, i, load_whole(source.data, from_type, i));
        if (i < to.columns)
            store(target, i, load(source, i));
    }
}

static void convert_matrix(matrix to, matrix from) {
    if (to.type == from.type)
        for (int64_t row = 0; row < to.rows; row++)
            copy_bytes(matrix_row(to, row), matrix_row(from, row),
                       to.columns * dtype_bytes(to.type));
    else if (to.type == DTYPE_F32 && from.type == DTYPE_BF16)
        convert_as(to, DTYPE_F32, from, DTYPE_BF16);
    else if (to.type == DTYPE_BF16 && from.type == DTYPE_F32)
        convert_as(to, DTYPE_BF16, from, DTYPE_F32);
    else
        convert_as(to, to.type, from, from.type);
}

INLINE void convert_row(row_view to, row_view from) {
    convert_matrix((matrix){to.data, to.type, 1, to.count, 0},
                   (matrix){from.data, from.type, 1, to.count, 0});
}

static void zero_matrix(matrix to) {
    for (int64_t row = 0; row < to.rows; row++)
        memset(matrix_row(to, row), 0, (size_t)(to.columns * dtype_bytes(to.type)));
}

// Within 2 ulp, for x up to 87. Below -80 it is zero, which keeps subnormals, and their cost, out
// of the products that follow.
INLINE vec vec_exp(vec x) {
    // x = n log(2) + r. Adding 1.5 * 2^23 leaves the biased exponent of 2^n in the low bits.
    const float shifter = 0x1.8p23f + 127;
    vec shifted = vec_fma(x, vec_splat(1.44269504f), vec_splat(shifter)), n = shifted - shifter;
    vec r = vec_fma(n, vec_splat(2.12194440e-4f), vec_fma(n, vec_splat(-0.693359375f), x));
    static const float series[] = {8.37482e-3f, 4.166823e-2f, 0.16666521f, 0.49999994f, 1, 1};
    vec sum = vec_splat(1.38146e-3f);
    UNROLLED_FOR (int i = 0; i < COUNT_OF(series); i++)
        sum = vec_fma(sum, r, vec_splat(series[i]));
    return vec_keep(~(vec_bits)(x < -80.0f), sum * (vec)((vec_bits)shifted << 23));
}

// For columns from `first`: 0 where dropped, and otherwise 1 / (1 - probability).
INLINE vec dropout_factors(uint64_t key, int64_t first, float probability) {
    static const uint32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec_bits bits = ((vec_bits)vec_load(lanes) + (uint32_t)first) * 0x9e3779b9 + (uint32_t)key;
    bits = (bits ^ bits >> 16 ^ (uint32_t)(key >> 32)) * 0x85ebca6b; // MurmurHash3's finalizer
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    vec uniform = (vec)(bits >> 9 | 0x3f800000) - 1.0f;
    return vec_keep((vec_bits)(uniform >= probability), vec_splat(1 / (1 - probability)));
}
