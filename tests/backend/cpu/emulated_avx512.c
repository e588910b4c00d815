// The AVX-512 level for any CPU: its intrinsics lane by lane, as Intel's manual defines them.
#include "backend/cpu/cpu.h"

typedef float __m128 __attribute__((vector_size(16)));
typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m128i __attribute__((vector_size(16)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
enum { _MM_FROUND_TO_NEAREST_INT };

#define INTRINSIC static __attribute__((noinline))
#define RETURN_LANES(type, lane_i)                                                                 \
    type result;                                                                                   \
    for (int i = 0; i < (int)(sizeof result / sizeof result[0]); i++)                              \
        result[i] = lane_i;                                                                        \
    return result

INTRINSIC __m512 _mm512_set1_ps(float value) {
    RETURN_LANES(__m512, value);
}
INTRINSIC __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    RETURN_LANES(__m512, fmaf(a[i], b[i], c[i]));
}

static float flush(float value) {
    return fabsf(value) < FLT_MIN ? copysignf(0, value) : value;
}

static float add_half(float sum, uint16_t a, uint16_t b) {
    return flush(fmaf(flush(bf16_to_float(a)), flush(bf16_to_float(b)), flush(sum)));
}

// The odd product comes first, and subnormals count as zero.
INTRINSIC __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    RETURN_LANES(__m512,
                 add_half(add_half(sum[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]));
}

INTRINSIC __m512i _mm512_set1_epi32(int32_t value) {
    RETURN_LANES(__m512i, (uint32_t)value);
}

static int32_t dot_four(uint32_t unsigned_bytes, uint32_t signed_bytes) {
    int32_t sum = 0;
    for (int shift = 0; shift < 32; shift += 8)
        sum += (uint8_t)(unsigned_bytes >> shift) * (int8_t)(signed_bytes >> shift);
    return sum;
}

INTRINSIC __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
    RETURN_LANES(__m512i, sum[i] + (uint32_t)dot_four(a[i], b[i]));
}

INTRINSIC __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
    RETURN_LANES(__m512i, sum[i] + (uint32_t)((int16_t)a[i] * (int16_t)b[i]) +
                              (uint32_t)((int16_t)(a[i] >> 16) * (int16_t)(b[i] >> 16)));
}

INTRINSIC __m512 _mm512_max_ps(__m512 a, __m512 b) {
    RETURN_LANES(__m512, a[i] > b[i] ? a[i] : b[i]);
}

INTRINSIC float _mm512_reduce_max_ps(__m512 a) {
    float largest = a[0];
    for (int i = 1; i < 16; i++)
        largest = largest > a[i] ? largest : a[i];
    return largest;
}

INTRINSIC __m128 _mm512_extractf32x4_ps(__m512 a, int quarter) {
    RETURN_LANES(__m128, a[4 * quarter + i]);
}
INTRINSIC __m512 _mm512_sqrt_ps(__m512 a) {
    RETURN_LANES(__m512, sqrtf(a[i]));
}
INTRINSIC __m128i _mm_loadu_si128(const void *from) {
    __m128i result;
    memcpy(&result, from, sizeof result);
    return result;
}
INTRINSIC __m256i _mm256_loadu_si256(const void *from) {
    __m256i result;
    memcpy(&result, from, sizeof result);
    return result;
}
INTRINSIC void _mm256_storeu_si256(void *to, __m256i a) {
    memcpy(to, &a, sizeof a);
}
INTRINSIC __m512i _mm512_cvtepu16_epi32(__m256i a) {
    RETURN_LANES(__m512i, a[i]);
}
INTRINSIC __m512i _mm512_cvtepu8_epi32(__m128i a) {
    RETURN_LANES(__m512i, a[i / 4] >> i % 4 * 8 & 0xff);
}
INTRINSIC __m512i _mm512_broadcast_i32x4(__m128i a) {
    RETURN_LANES(__m512i, a[i % 4]);
}

typedef uint8_t m512_bytes __attribute__((vector_size(64)));

static m512_bytes shuffle_bytes(m512_bytes a, m512_bytes b) {
    RETURN_LANES(m512_bytes, b[i] & 0x80 ? 0 : a[i / 16 * 16 + b[i] % 16]);
}
INTRINSIC __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
    return (__m512i)shuffle_bytes((m512_bytes)a, (m512_bytes)b);
}
INTRINSIC __m256i _mm512_cvtepi32_epi16(__m512i a) {
    RETURN_LANES(__m256i, (uint16_t)a[i]);
}
INTRINSIC __m512 _mm512_cvtph_ps(__m256i a) {
    RETURN_LANES(__m512, f16_to_float(a[i]));
}
INTRINSIC __m256i _mm512_cvtps_ph(__m512 a, int rounding) {
    (void)rounding;
    RETURN_LANES(__m256i, f16_from_float(a[i]));
}

// The upper lanes are undefined.
INTRINSIC __m512i _mm512_castsi128_si512(__m128i a) {
    RETURN_LANES(__m512i, i < 4 ? a[i] : UINT32_MAX);
}
INTRINSIC __m512i _mm512_inserti32x4(__m512i a, __m128i b, int quarter) {
    RETURN_LANES(__m512i, i / 4 == quarter ? b[i % 4] : a[i]);
}

// In each quarter, takes units of `width` words from a and b in turn, from word `first` on.
INTRINSIC __m512i unpack(__m512i a, __m512i b, int width, int first) {
    RETURN_LANES(__m512i,
                 (i / width % 2 ? b : a)[i / 4 * 4 + first + (width == 1 ? i % 4 / 2 : i % 2)]);
}
#define _mm512_unpacklo_epi32(a, b) unpack(a, b, 1, 0)
#define _mm512_unpackhi_epi32(a, b) unpack(a, b, 1, 2)
#define _mm512_unpacklo_epi64(a, b) unpack(a, b, 2, 0)
#define _mm512_unpackhi_epi64(a, b) unpack(a, b, 2, 2)

static bool has_avx512(void) {
    return true;
}

#define AVX512_EMULATED
#include "backend/cpu/avx512.c" // NOLINT(bugprone-suspicious-include)
