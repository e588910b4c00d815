// Takes the place of the back end's file of this name, by the layouts in the manual of PTX.
#pragma once

#include "double.h"

inline float widen_f16(uint16_t half) {
    return f16_to_float(half);
}

inline uint16_t round_to_f16(float value) {
    return f16_from_float(value);
}

inline uint32_t round_to_bf16_pair(float low, float high) {
    return bf16_from_float(low) | (uint32_t)bf16_from_float(high) << 16;
}

inline void copy_to_shared(void *to, const void *from, bool zeros) {
    cuda_double::copy_later(to, from, zeros);
}

inline void await_shared_copies() {
    cuda_double::finish_copies();
}

template <bool TRANSPOSED> void load_squares(uint32_t (&to)[4], const uint16_t *row) {
    cuda_double::load_matrices(to, row, TRANSPOSED);
}

template <dtype TYPE>
void multiply_squares(float (&c)[4], const uint32_t (&a)[4], uint32_t b_front, uint32_t b_back) {
    cuda_double::multiply_m16n8k16(c, a, b_front, b_back, TYPE == DTYPE_BF16);
}
