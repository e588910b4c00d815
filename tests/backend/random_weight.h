// Random weights in the types of base/encodings.h, for the checks of both back ends.
#pragma once

#include "base/encodings.h"
#include "base/random.h"

#include <stdlib.h>

static inline int64_t stored_bytes(matrix whole) {
    return (whole.rows - 1) * whole.stride_bytes + dtype_row_bytes(whole.type, whole.columns);
}

// Rows start at odd places, and nothing follows the last, so that the sanitizer sees an overrun.
// Rows 1 to 4 repeat a byte, which gives each type its most extreme codes.
static inline matrix random_bytes(dtype type, int64_t rows, int64_t columns, uint64_t key) {
    static const uint8_t extremes[] = {0xff, 0x80, 0x00, 0x77};
    matrix whole = {NULL, type, rows, columns,
                    dtype_row_bytes(type, columns) + 3 * dtypes[type].alignment_bytes};
    uint8_t *bytes = whole.data = calloc((size_t)stored_bytes(whole), 1);
    if (!bytes)
        abort();
    for (int64_t i = 0; i < stored_bytes(whole); i++) {
        const int64_t row = i / whole.stride_bytes;
        bytes[i] = row >= 1 && row <= 4 ? extremes[row - 1] : (uint8_t)random_derive(key, i);
        bytes[i] -= type == DTYPE_FP8 && (bytes[i] & 0x7f) == 0x7f; // no NaN
    }
    return whole;
}

// Any codes, with scales of either sign, some of them subnormal, that keep all weights below 100.
static inline void tame_block(uint8_t *block, dtype type) {
    static const int upper_bytes[DTYPES][2] = {
        [DTYPE_Q8_0] = {1},   [DTYPE_Q4_0] = {1},    [DTYPE_Q4_1] = {1, 3},
        [DTYPE_Q5_0] = {1},   [DTYPE_Q5_1] = {1, 3}, [DTYPE_Q2_K] = {81, 83},
        [DTYPE_Q3_K] = {109}, [DTYPE_Q4_K] = {1, 3}, [DTYPE_Q5_K] = {1, 3},
        [DTYPE_Q6_K] = {209}, [DTYPE_IQ4_NL] = {1},  [DTYPE_IQ4_XS] = {1}};
    if (type == DTYPE_U8 || type == DTYPE_GGUF_MXFP4)
        block[0] = (uint8_t)(120 + block[0] % 8);
    else if (type == DTYPE_F32)
        number_store(block, type, (float)(1 + block[0]) / 7777);
    for (int i = 0; i < 2 && upper_bytes[type][i]; i++)
        block[upper_bytes[type][i]] &= 0x9f;
}

// The caller frees the data of both matrices.
static inline weight_view random_weight(dtype type, int64_t rows, int64_t columns, uint64_t key) {
    const dtype_entry *entry = &dtypes[type];
    weight_view b = {.codes = random_bytes(type, rows, columns, key)};
    if (entry->scales.rows)
        b.scales =
            random_bytes(entry->scales.type, rows, divide_up(columns, entry->scales.columns), ~key);
    const matrix scaled = entry->scales.rows ? b.scales : b.codes;
    for (int64_t row = 0; row < scaled.rows; row++)
        for (int64_t at = 0; at < dtype_row_bytes(scaled.type, scaled.columns);
             at += dtypes[scaled.type].block_bytes)
            tame_block((uint8_t *)matrix_row(scaled, row) + at, scaled.type);
    return b;
}
