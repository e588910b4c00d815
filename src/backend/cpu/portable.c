// Any CPU. The compiler maps the four lanes to whatever vectors its baseline has.
#define LANES 4
#define REGISTERS 16
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define HAS_PAIRS 0
#define UNSIGNED_CODES 0
#define HALF_SUMS 1
#define OPTIONAL_DOT 0
#include "backend/cpu/level.h"

INLINE vec vec_splat(float value) {
    return (vec){value, value, value, value};
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return a * b + c;
}

INLINE vec vec_accumulate(vec sum, vec a, vec b) {
    return vec_fma(a, b, sum);
}

INLINE vec vec_max(vec a, vec b) {
    vec_bits greater = (vec_bits)(a > b);
    return (vec)((greater & (vec_bits)a) | (~greater & (vec_bits)b));
}

INLINE float vec_largest(vec value) {
    vec pairs = vec_max(value, (vec){value[2], value[3], value[0], value[1]});
    return pairs[0] > pairs[1] ? pairs[0] : pairs[1];
}

INLINE float vec_sum(vec value) {
    return (value[0] + value[2]) + (value[1] + value[3]);
}

INLINE vec vec_sqrt(vec value) {
    return (vec){sqrtf(value[0]), sqrtf(value[1]), sqrtf(value[2]), sqrtf(value[3])};
}

typedef uint16_t vec_halves __attribute__((vector_size(2 * LANES)));

INLINE vec_bits vec_load_u16(const void *from) {
    vec_halves halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, vec_bits);
}

INLINE void vec_store_u16(void *to, vec_bits value) {
    vec_halves halves = __builtin_convertvector(value, vec_halves);
    memcpy(to, &halves, sizeof halves);
}

// As f16_to_float does.
INLINE vec vec_load_f16(const void *from) {
    vec_bits half = vec_load_u16(from);
    vec magnitude = (vec)((half & 0x7fff) << 13) * 0x1p112f;
    vec_bits not_finite = (vec_bits)(magnitude >= 0x1p16f) & 0x7f800000;
    return (vec)((half & 0x8000) << 16 | (vec_bits)magnitude | not_finite);
}

INLINE void vec_store_f16(void *to, vec value) {
    uint16_t halves[LANES];
    for (int lane = 0; lane < LANES; lane++)
        halves[lane] = f16_from_float(value[lane]);
    memcpy(to, halves, sizeof halves);
}

INLINE void vec_load_columns(vec columns[4], const char *rows, int64_t stride_bytes) {
    vec_bits row[4];
    UNROLLED_FOR (int i = 0; i < 4; i++)
        memcpy(&row[i], rows + i * stride_bytes, sizeof row[i]);
    UNROLLED_FOR (int j = 0; j < 4; j++)
        columns[j] = (vec)(vec_bits){row[0][j], row[1][j], row[2][j], row[3][j]};
}

INLINE vec_ints vec_load_codes(const void *from) {
    const int8_t *codes = from;
    return (vec_ints){codes[0], codes[1], codes[2], codes[3]};
}

static __attribute__((noinline)) vec_bits look_up_each(byte_table table, byte_table nibbles) {
    for (int i = 0; i < 16; i++)
        nibbles[i] = table[nibbles[i]];
    return (vec_bits)nibbles;
}

INLINE vec_bits vec_lookup(byte_table table, vec_bits nibbles) {
    return look_up_each(table, (byte_table)nibbles);
}

INLINE vec_ints vec_add_halves(vec_ints halves) {
    return ((vec_ints)((vec_bits)halves << 16) >> 16) + (halves >> 16);
}

INLINE vec_ints dot_bytes(vec_ints sums, vec_bits codes, int32_t inputs, bool wide, bool extended) {
    typedef int16_t halves __attribute__((vector_size(4 * LANES)));
    (void)extended;
    const vec_bits spread = (vec_bits){0} + (uint32_t)inputs;
    const halves two = ((halves)(codes << 8) >> 8) * ((halves)(spread << 8) >> 8) +
                       ((halves)codes >> 8) * ((halves)spread >> 8);
    return wide ? sums + vec_add_halves((vec_ints)two) : (vec_ints)((halves)sums + two);
}

// For int4, two 16-bit sums a lane. For int8, floats: some baselines have no 32-bit product.
typedef int16_t dot_sums __attribute__((vector_size(4 * LANES)));

INLINE vec vec_halves_times(vec_bits pairs, float low, float high) {
    return __builtin_convertvector((vec_ints)(pairs << 16) >> 16, vec) * low +
           __builtin_convertvector((vec_ints)pairs >> 16, vec) * high;
}

INLINE dot_sums dot_add(dot_sums sums, vec_bits codes, int32_t inputs, dtype type) {
    if (type == DTYPE_INT8)
        return (dot_sums)((vec)sums +
                          vec_halves_times(codes, (int16_t)inputs, (int16_t)(inputs >> 16)));
    vec_bits spread = (vec_bits){0} + (uint32_t)inputs;
    dot_sums even = (dot_sums)(spread << 8) >> 8, odd = (dot_sums)spread >> 8;
    return sums + ((dot_sums)codes & 0xff) * even + ((dot_sums)codes >> 8) * odd;
}

INLINE vec dot_total(dot_sums sums, dtype type) {
    return type == DTYPE_INT8 ? (vec)sums : vec_halves_times((vec_bits)sums, 1, 1);
}

#include "backend/cpu/ops/table.h"

static bool always(void) {
    return true;
}

const cpu_level cpu_level_portable = {
    "portable", "cpu portable", always, &OPS, {20e9, 20e9, 20e9, 15e9, 30e9}, NULL};
