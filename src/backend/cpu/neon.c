// Every aarch64 CPU.
#include "backend/cpu/cpu.h"
#include "base/processor.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define LANES 4
#define REGISTERS 32
#define TILE_ROWS 6
#define TILE_VECTORS 4
#define HAS_PAIRS 0
#define UNSIGNED_CODES 0
#define HALF_SUMS 0
#define OPTIONAL_DOT 1
#include "backend/cpu/level.h"

INLINE vec vec_splat(float value) {
    return vdupq_n_f32(value);
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

INLINE vec vec_accumulate(vec sum, vec a, vec b) {
    return vec_fma(a, b, sum);
}

INLINE vec vec_max(vec a, vec b) {
    return vmaxq_f32(a, b);
}

INLINE float vec_largest(vec value) {
    return vmaxvq_f32(value);
}

INLINE float vec_sum(vec value) {
    return vaddvq_f32(value);
}

INLINE vec vec_sqrt(vec value) {
    return vsqrtq_f32(value);
}

INLINE vec_bits vec_load_u16(const void *from) {
    return vmovl_u16(vld1_u16(from));
}

INLINE void vec_store_u16(void *to, vec_bits value) {
    vst1_u16(to, vmovn_u32(value));
}

INLINE vec vec_load_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE void vec_store_f16(void *to, vec value) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

INLINE void vec_load_columns(vec columns[4], const char *rows, int64_t stride_bytes) {
    uint32x4_t row[4];
    UNROLLED_FOR (int i = 0; i < 4; i++)
        row[i] = vreinterpretq_u32_u8(vld1q_u8((const uint8_t *)rows + i * stride_bytes));
    uint32x4_t low02 = vzip1q_u32(row[0], row[2]), high02 = vzip2q_u32(row[0], row[2]);
    uint32x4_t low13 = vzip1q_u32(row[1], row[3]), high13 = vzip2q_u32(row[1], row[3]);
    columns[0] = (vec)vzip1q_u32(low02, low13);
    columns[1] = (vec)vzip2q_u32(low02, low13);
    columns[2] = (vec)vzip1q_u32(high02, high13);
    columns[3] = (vec)vzip2q_u32(high02, high13);
}

INLINE vec_ints vec_load_codes(const void *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
}

INLINE vec_bits vec_lookup(byte_table table, vec_bits nibbles) {
    return (vec_bits)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)nibbles);
}

#ifdef __ARM_FEATURE_DOTPROD
#define ALLOW_SDOT
#else
#define ALLOW_SDOT ".arch armv8.2-a+dotprod\n"
#endif

// In assembly, so that the code around it still runs on CPUs that lack the instruction.
INLINE vec_ints dot_bytes(vec_ints sums, vec_bits codes, int32_t inputs, bool wide, bool extended) {
    (void)wide;
    const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)vdupq_n_s32(inputs);
    if (!extended)
        return vpadalq_s16(
            sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
    __asm__(ALLOW_SDOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}

typedef struct {
    int32x4_t low, high; // of two lanes each; for int4, in 16 bits
} dot_sums;

INLINE dot_sums dot_add(dot_sums sums, vec_bits codes, int32_t inputs, dtype type) {
    if (type == DTYPE_INT4) {
        int8x16_t a = (int8x16_t)codes, b = (int8x16_t)vdupq_n_s32(inputs);
        return (dot_sums){(int32x4_t)vmlal_s8((int16x8_t)sums.low, vget_low_s8(a), vget_low_s8(b)),
                          (int32x4_t)vmlal_high_s8((int16x8_t)sums.high, a, b)};
    }
    int16x8_t a = (int16x8_t)codes, b = (int16x8_t)vdupq_n_s32(inputs);
    return (dot_sums){vmlal_s16(sums.low, vget_low_s16(a), vget_low_s16(b)),
                      vmlal_high_s16(sums.high, a, b)};
}

INLINE vec dot_total(dot_sums sums, dtype type) {
    return vcvtq_f32_s32(type == DTYPE_INT4
                             ? vpaddlq_s16(vpaddq_s16((int16x8_t)sums.low, (int16x8_t)sums.high))
                             : vpaddq_s32(sums.low, sums.high));
}

#include "backend/cpu/ops/table.h"

static bool has_neon(void) {
    return true;
}

const cpu_level cpu_level_neon = {
    "neon", "cpu neon", has_neon, &OPS, {40e9, 40e9, 40e9, 35e9, 60e9}, processor_has_dot_product};
#else
const cpu_level cpu_level_neon = {.name = "neon"};
#endif
