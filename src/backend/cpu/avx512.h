// The primitives of both AVX-512 levels, which differ in HAS_PAIRS.
#pragma once

#define LANES 16
#define REGISTERS 32
#define TILE_ROWS 12
#define TILE_VECTORS 2
#define UNSIGNED_CODES 1
#define HALF_SUMS 0
#define OPTIONAL_DOT 0
#include "backend/cpu/level.h"

INLINE vec vec_splat(float value) {
    return _mm512_set1_ps(value);
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

#if HAS_PAIRS
INLINE vec vec_dot_pairs(vec a, vec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)b, (__m512bh)a);
}
#endif

INLINE vec vec_accumulate(vec sum, vec a, vec b) {
    return vec_fma(a, b, sum);
}

INLINE vec vec_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

INLINE float vec_largest(vec value) {
    return _mm512_reduce_max_ps(value);
}

// Spelled out, because _mm512_reduce_add_ps lets the compiler pick an order at each use.
INLINE float vec_sum(vec value) {
    __m128 four = (_mm512_extractf32x4_ps(value, 0) + _mm512_extractf32x4_ps(value, 2)) +
                  (_mm512_extractf32x4_ps(value, 1) + _mm512_extractf32x4_ps(value, 3));
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE vec vec_sqrt(vec value) {
    return _mm512_sqrt_ps(value);
}

INLINE vec_bits vec_load_u16(const void *from) {
    return (vec_bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE void vec_store_u16(void *to, vec_bits value) {
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)value));
}

INLINE vec vec_load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE void vec_store_f16(void *to, vec value) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

// The loads place rows i, i + 4, i + 8 and i + 12 side by side, so no shuffle crosses the quarters.
INLINE void vec_load_columns(vec columns[4], const char *rows, int64_t stride_bytes) {
    __m512i row[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        const char *first = rows + i * stride_bytes;
        int64_t step = 4 * stride_bytes;
        row[i] = _mm512_castsi128_si512(_mm_loadu_si128((const void *)first));
        row[i] = _mm512_inserti32x4(row[i], _mm_loadu_si128((const void *)(first + step)), 1);
        row[i] = _mm512_inserti32x4(row[i], _mm_loadu_si128((const void *)(first + 2 * step)), 2);
        row[i] = _mm512_inserti32x4(row[i], _mm_loadu_si128((const void *)(first + 3 * step)), 3);
    }
    __m512i low01 = _mm512_unpacklo_epi32(row[0], row[1]);
    __m512i low23 = _mm512_unpacklo_epi32(row[2], row[3]);
    __m512i high01 = _mm512_unpackhi_epi32(row[0], row[1]);
    __m512i high23 = _mm512_unpackhi_epi32(row[2], row[3]);
    columns[0] = (vec)_mm512_unpacklo_epi64(low01, low23);
    columns[1] = (vec)_mm512_unpackhi_epi64(low01, low23);
    columns[2] = (vec)_mm512_unpacklo_epi64(high01, high23);
    columns[3] = (vec)_mm512_unpackhi_epi64(high01, high23);
}

INLINE vec_ints vec_load_codes(const void *from) {
    return (vec_ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE vec_bits vec_lookup(byte_table table, vec_bits nibbles) {
    return (vec_bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)nibbles);
}

INLINE vec_ints dot_bytes(vec_ints sums, vec_bits codes, int32_t inputs, bool wide, bool extended) {
    (void)wide, (void)extended;
    return (vec_ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, _mm512_set1_epi32(inputs));
}

typedef __m512i dot_sums;

INLINE dot_sums dot_add(dot_sums sums, vec_bits codes, int32_t inputs, dtype type) {
    __m512i a = (__m512i)codes, b = _mm512_set1_epi32(inputs);
    return type == DTYPE_INT4 ? _mm512_dpbusd_epi32(sums, a, b) : _mm512_dpwssd_epi32(sums, a, b);
}

INLINE vec dot_total(dot_sums sums, dtype type) {
    (void)type;
    return __builtin_convertvector((vec_ints)sums, vec);
}
