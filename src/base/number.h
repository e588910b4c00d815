// Conversions between the floating-point types. They round to nearest, ties to even.
#pragma once

#include "base/dtype.h"

#include <string.h>

static inline uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float bf16_to_float(uint16_t half) {
    return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t bf16_from_float(float value) {
    uint32_t bits = float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)(bits >> 16 | 0x40); // rounding would turn some NaNs into infinity
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = (uint32_t)(half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00)
        return float_from_bits(sign | 0x7f800000 | magnitude);
    // The product moves the exponent's bias from 15 to 127, subnormals included.
    return float_from_bits(sign | float_bits(float_from_bits(magnitude) * 0x1p112f));
}

static inline uint16_t f16_from_float(float value) {
    uint32_t sign = float_bits(value) >> 16 & 0x8000, magnitude = float_bits(value) & 0x7fffffff;
    if (magnitude >= float_bits(0x1p16f))
        return (uint16_t)(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (magnitude < float_bits(0x1p-14f)) // adding 0.5 rounds to a multiple of 2^-24
        return (uint16_t)(sign |
                          (float_bits(float_from_bits(magnitude) + 0.5f) - float_bits(0.5f)));
    magnitude += 0xfff + (magnitude >> 13 & 1) - (112u << 23);
    return (uint16_t)(sign | magnitude >> 13);
}

// One number of a compute type, at any alignment. Whole matrices go through a back end's convert.
static inline float number_load(const void *from, dtype type) {
    float value;
    uint16_t half;
    if (type == DTYPE_F32) {
        memcpy(&value, from, sizeof value);
        return value;
    }
    memcpy(&half, from, sizeof half);
    return type == DTYPE_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

static inline void number_store(void *to, dtype type, float value) {
    if (type == DTYPE_F32) {
        memcpy(to, &value, sizeof value);
        return;
    }
    uint16_t half = type == DTYPE_BF16 ? bf16_from_float(value) : f16_from_float(value);
    memcpy(to, &half, sizeof half);
}
