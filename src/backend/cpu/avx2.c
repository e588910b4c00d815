// x86-64 with AVX2, FMA and F16C: Haswell, Zen and later.
#include "backend/cpu/cpu.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

static bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

// Alder Lake and later.
static bool has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
}

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define REGISTERS 16
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define HAS_PAIRS 0
#define UNSIGNED_CODES 0
#define HALF_SUMS 1
#if __GNUC__ >= 11 || __clang_major__ >= 12 // whose assemblers know AVX-VNNI
#define OPTIONAL_DOT 1
#else
#define OPTIONAL_DOT 0
#endif
#include "backend/cpu/level.h"

INLINE vec vec_splat(float value) {
    return _mm256_set1_ps(value);
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

// In assembly, since with the intrinsic gcc shuffles the sums and spills them to the stack.
INLINE vec vec_accumulate(vec sum, vec a, vec b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE vec vec_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

INLINE float vec_largest(vec value) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE float vec_sum(vec value) {
    __m128 four = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE vec vec_sqrt(vec value) {
    return _mm256_sqrt_ps(value);
}

INLINE vec_bits vec_load_u16(const void *from) {
    return (vec_bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE void vec_store_u16(void *to, vec_bits value) {
    __m256i words = (__m256i)value;
    _mm_storeu_si128(
        to, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

INLINE vec vec_load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE void vec_store_f16(void *to, vec value) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

// The loads place rows i and i + 4 side by side, so no shuffle has to cross the halves.
INLINE void vec_load_columns(vec columns[4], const char *rows, int64_t stride_bytes) {
    __m256i row[4];
    UNROLLED_FOR (int i = 0; i < 4; i++)
        row[i] = _mm256_loadu2_m128i((const void *)(rows + (i + 4) * stride_bytes),
                                     (const void *)(rows + i * stride_bytes));
    __m256i low01 = _mm256_unpacklo_epi32(row[0], row[1]);
    __m256i low23 = _mm256_unpacklo_epi32(row[2], row[3]);
    __m256i high01 = _mm256_unpackhi_epi32(row[0], row[1]);
    __m256i high23 = _mm256_unpackhi_epi32(row[2], row[3]);
    columns[0] = (vec)_mm256_unpacklo_epi64(low01, low23);
    columns[1] = (vec)_mm256_unpackhi_epi64(low01, low23);
    columns[2] = (vec)_mm256_unpacklo_epi64(high01, high23);
    columns[3] = (vec)_mm256_unpackhi_epi64(high01, high23);
}

INLINE vec_ints vec_load_codes(const void *from) {
    return (vec_ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE vec_bits vec_lookup(byte_table table, vec_bits nibbles) {
    return (vec_bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table),
                                         (__m256i)nibbles);
}

INLINE vec_ints vec_add_halves(vec_ints halves) {
    return (vec_ints)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1));
}

INLINE vec_ints dot_bytes(vec_ints sums, vec_bits codes, int32_t inputs, bool wide, bool extended) {
    __m256i a = (__m256i)codes, b = _mm256_set1_epi32(inputs);
    if (wide) { // one operand has to be unsigned, and two products of 255 would not fit a half
        b = _mm256_sign_epi8(b, a);
        a = _mm256_abs_epi8(a);
    }
    if (OPTIONAL_DOT && extended)
        __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    else if (wide)
        sums += vec_add_halves((vec_ints)_mm256_maddubs_epi16(a, b));
    else
        sums = (vec_ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16(a, b));
    __asm__("" : "+x"(sums)); // or the compiler regroups the additions, and runs out of registers
    return sums;
}

typedef __m256i dot_sums; // for int4, two 16-bit sums a lane

INLINE dot_sums dot_add(dot_sums sums, vec_bits codes, int32_t inputs, dtype type) {
    __m256i a = (__m256i)codes, b = _mm256_set1_epi32(inputs);
    sums = type == DTYPE_INT4 ? _mm256_add_epi16(sums, _mm256_maddubs_epi16(a, b))
                              : _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
    __asm__("" : "+x"(sums)); // or the compiler regroups the additions, and runs out of registers
    return sums;
}

INLINE vec dot_total(dot_sums sums, dtype type) {
    return _mm256_cvtepi32_ps(type == DTYPE_INT4 ? _mm256_madd_epi16(sums, _mm256_set1_epi16(1))
                                                 : sums);
}

#include "backend/cpu/ops/table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const cpu_level cpu_level_avx2 = {
    "avx2", "cpu avx2", has_avx2, &OPS, {85e9, 85e9, 85e9, 110e9, 220e9}, has_avx_vnni};
#else
const cpu_level cpu_level_avx2 = {.name = "avx2"};
#endif
