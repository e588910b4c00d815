// What the bytes of published quantized weights mean, one weight at a time. This is the
// specification: the GPU runs it as it is, and the CPU's vector kernels are tested against it.
//
// A row of a GGUF type is a run of blocks, each of which starts or ends with its scales, in f16
// unless noted. A weight is scale * code, less a minimum in some types. The blocks of 256 have
// small integers too, which multiply the scale, and the minimum, of every 16 or 32 weights.
#pragma once

#include "base/weight_view.h"

enum { FP8_BLOCK = 128, MXFP4_BLOCK = 32, SMALL_BLOCK = 32, SUPER_BLOCK = 256 };

// As `dtypes` has it, for kernels that need it at compile time.
static inline int gguf_block_columns(dtype type) {
    return type >= DTYPE_Q2_K ? SUPER_BLOCK : SMALL_BLOCK;
}

enum {
    Q8_0_BYTES = 34,       // scale, 32 codes
    Q4_0_BYTES = 18,       // scale, 16 bytes of nibbles; and IQ4_NL
    Q4_1_BYTES = 20,       // scale, offset, nibbles
    Q5_0_BYTES = 22,       // scale, 4 bytes of fifth bits, nibbles
    Q5_1_BYTES = 24,       // scale, offset, fifth bits, nibbles
    GGUF_MXFP4_BYTES = 17, // a byte of exponent, nibbles
    Q2_K_BYTES = 84,       // 16 bytes of factors, 64 of codes, scale, minimum
    Q3_K_BYTES = 110,      // 32 of third bits, 64 of codes, 12 of factors, scale
    Q4_K_BYTES = 144,      // scale, minimum, 12 of factors, 128 of nibbles
    Q5_K_BYTES = 176,      // scale, minimum, 12 of factors, 32 of fifth bits, 128 of nibbles
    Q6_K_BYTES = 210,      // 128 of nibbles, 64 of upper bits, 16 of factors, scale
    IQ4_XS_BYTES = 136,    // scale, 6 of factors, 128 of nibbles
};

// The integers that the nibbles of IQ4_NL and IQ4_XS stand for, and twice the values of E2M1.
#define IQ4_LEVELS                                                                                 \
    { -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113 }
#define DOUBLED_FP4                                                                                \
    { 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12 }

// Scales are often subnormal, and some CPUs take a hundred cycles for those in f16_to_float.
static inline float f16_at(const uint8_t *bytes) {
    const int half = bytes[0] | bytes[1] << 8;
    return half & 0x7c00 ? f16_to_float((uint16_t)half)
                         : (float)(half & 0x3ff) * (half & 0x8000 ? -0x1p-24f : 0x1p-24f);
}

// Number i of a run of numbers of `bits` bits. The first `width` lie in the lowest bits of as many
// bytes, the next above them, and so on until those bytes are full.
static inline int field_at(const uint8_t *bytes, int bits, int width, int i) {
    const int layers = 8 / bits, layer = i / width;
    return bytes[layer / layers * width + i % width] >> layer % layers * bits & ((1 << bits) - 1);
}

static inline float iq4_level(int nibble) {
    const int8_t levels[] = IQ4_LEVELS;
    return levels[nibble];
}

static inline float doubled_fp4(int nibble) {
    const int8_t doubled[] = DOUBLED_FP4;
    return doubled[nibble];
}

// Half of 2^(exponent - 127), which is finite for all 256.
static inline float halved_e8m0(uint8_t exponent) {
    return float_from_bits(exponent < 2 ? 0x200000u << exponent : (exponent - 1u) << 23);
}

// 4 bits of exponent, biased by 7, and 3 of fraction. It has no infinity.
static inline float fp8_to_float(uint8_t code) {
    const uint32_t sign = (uint32_t)(code & 0x80) << 24, magnitude = (uint32_t)(code & 0x7f) << 20;
    // The product moves the exponent's bias to 127, subnormals included.
    return (code & 0x7f) == 0x7f ? float_from_bits(0x7fc00000)
                                 : float_from_bits(sign | magnitude) * 0x1p120f;
}

// Q4_K and Q5_K have 6 bits for each of 8 scales and 8 minimums. The first four of each lie in the
// low bits of a byte. The others have a nibble in the last four bytes, and their rest on top.
static inline float k_weight(const uint8_t *block, int i, int code) {
    const uint8_t *own = block + 4 + i / 32 % 4;
    const int scale = i < 128 ? own[0] & 63 : (own[8] & 15) | own[0] >> 6 << 4;
    const int minimum = i < 128 ? own[4] & 63 : own[8] >> 4 | own[4] >> 6 << 4;
    return f16_at(block) * (float)scale * (float)code - f16_at(block + 2) * (float)minimum;
}

static inline float small_block_weight(dtype type, const uint8_t *row, int64_t index, int i) {
    const uint8_t *block;
    switch (type) {
    case DTYPE_Q8_0:
        block = row + index * Q8_0_BYTES;
        return f16_at(block) * (float)(int8_t)block[2 + i];
    case DTYPE_Q4_0:
        block = row + index * Q4_0_BYTES;
        return f16_at(block) * (float)(field_at(block + 2, 4, 16, i) - 8);
    case DTYPE_Q4_1:
        block = row + index * Q4_1_BYTES;
        return f16_at(block) * (float)field_at(block + 4, 4, 16, i) + f16_at(block + 2);
    case DTYPE_Q5_0:
        block = row + index * Q5_0_BYTES;
        return f16_at(block) *
               (float)(field_at(block + 6, 4, 16, i) + 16 * field_at(block + 2, 1, 1, i) - 16);
    case DTYPE_Q5_1:
        block = row + index * Q5_1_BYTES;
        return f16_at(block) *
                   (float)(field_at(block + 8, 4, 16, i) + 16 * field_at(block + 4, 1, 1, i)) +
               f16_at(block + 2);
    case DTYPE_IQ4_NL:
        block = row + index * Q4_0_BYTES;
        return f16_at(block) * iq4_level(field_at(block + 2, 4, 16, i));
    default:
        block = row + index * GGUF_MXFP4_BYTES;
        return halved_e8m0(block[0]) * doubled_fp4(field_at(block + 1, 4, 16, i));
    }
}

static inline float super_block_weight(dtype type, const uint8_t *row, int64_t index, int i) {
    const uint8_t *block;
    int factor;
    switch (type) {
    case DTYPE_Q2_K:
        block = row + index * Q2_K_BYTES;
        factor = block[i / 16];
        return f16_at(block + 80) * (float)(factor & 15) * (float)field_at(block + 16, 2, 32, i) -
               f16_at(block + 82) * (float)(factor >> 4);
    case DTYPE_Q3_K:
        block = row + index * Q3_K_BYTES;
        factor = field_at(block + 96, 4, 8, i / 16) + 16 * field_at(block + 104, 2, 4, i / 16);
        return f16_at(block + 108) * (float)(factor - 32) *
               (float)(field_at(block + 32, 2, 32, i) + 4 * field_at(block, 1, 32, i) - 4);
    case DTYPE_Q4_K:
        block = row + index * Q4_K_BYTES;
        return k_weight(block, i, field_at(block + 16, 4, 32, i));
    case DTYPE_Q5_K:
        block = row + index * Q5_K_BYTES;
        return k_weight(block, i,
                        field_at(block + 48, 4, 32, i) + 16 * field_at(block + 16, 1, 32, i));
    case DTYPE_Q6_K:
        block = row + index * Q6_K_BYTES;
        return f16_at(block + 208) * (float)(int8_t)block[192 + i / 16] *
               (float)(field_at(block, 4, 64, i) + 16 * field_at(block + 128, 2, 32, i) - 32);
    default:
        block = row + index * IQ4_XS_BYTES;
        factor = field_at(block + 4, 4, 1, i / 32) + 16 * field_at(block + 2, 2, 1, i / 32);
        return f16_at(block) * (float)(factor - 32) * iq4_level(field_at(block + 8, 4, 16, i));
    }
}

// Of any type that has a `decode`.
static inline float encoded_weight(const weight_view *from, int64_t row, int64_t column) {
    const dtype type = from->codes.type;
    const uint8_t *codes = (const uint8_t *)matrix_row(from->codes, row);
    if (type == DTYPE_FP8)
        return fp8_to_float(codes[column]) *
               ((const float *)matrix_row(from->scales, row))[column / FP8_BLOCK];
    if (type == DTYPE_MXFP4) {
        const int nibble = codes[column / 2] >> column % 2 * 4 & 15;
        const float magnitude =
            doubled_fp4(nibble & 7) *
            halved_e8m0(((const uint8_t *)matrix_row(from->scales, row))[column / MXFP4_BLOCK]);
        return nibble & 8 ? -magnitude : magnitude; // unlike GGUF's, it has a negative zero
    }
    return gguf_block_columns(type) == SUPER_BLOCK
               ? super_block_weight(type, codes, column / SUPER_BLOCK, (int)(column % SUPER_BLOCK))
               : small_block_weight(type, codes, column / SMALL_BLOCK, (int)(column % SMALL_BLOCK));
}
