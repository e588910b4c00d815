#include "base/quantized.h"
#include "base/weight_view.h"

#include <math.h>

// 4 bits of exponent, biased by 7, and 3 of fraction. It has no infinity.
static float fp8_to_float(uint8_t code) {
    uint32_t sign = (uint32_t)(code & 0x80) << 24, magnitude = (uint32_t)(code & 0x7f) << 20;
    // The product moves the exponent's bias to 127, subnormals included.
    return (code & 0x7f) == 0x7f ? NAN : float_from_bits(sign | magnitude) * 0x1p120f;
}

enum { FP8_BLOCK = 128 };

static void decode_fp8(matrix to, weight_view from) {
    for (int64_t row = 0; row < to.rows; row++) {
        const uint8_t *codes = matrix_row(from.codes, row);
        const float *scales = matrix_row(from.scales, row / FP8_BLOCK);
        float *values = matrix_row(to, row);
        for (int64_t column = 0; column < to.columns; column++)
            values[column] = fp8_to_float(codes[column]) * scales[column / FP8_BLOCK];
    }
}

#define NUMBER(bytes) 1, 1, (bytes), .alignment_bytes = (bytes)
#define PANEL(bits)                                                                                \
    QUANTIZED_PANEL, QUANTIZED_BLOCK, QUANTIZED_BLOCK_BYTES(bits), .alignment_bytes = 2

const dtype_entry dtypes[DTYPES] = {
    [DTYPE_F32] = {"f32", NUMBER(4)},
    [DTYPE_BF16] = {"bf16", NUMBER(2)},
    [DTYPE_F16] = {"f16", NUMBER(2)},
    [DTYPE_INT8] = {"int8", PANEL(8)},
    [DTYPE_INT4] = {"int4", PANEL(4)},
    [DTYPE_FP8] = {"fp8", NUMBER(1), .scales = {FP8_BLOCK, FP8_BLOCK, DTYPE_F32},
                   .decode = decode_fp8},
};

const char *dtype_name(dtype type) {
    return dtypes[type].name;
}

bool dtype_is_quantized(dtype type) {
    return dtypes[type].block_columns > 1 || dtypes[type].scales.rows;
}

int64_t dtype_row_bytes(dtype type, int64_t columns) {
    const dtype_entry *entry = &dtypes[type];
    return divide_up(columns, entry->block_columns) * entry->block_bytes / entry->block_rows;
}

int64_t dtype_row_unit(dtype type) {
    return max64(dtypes[type].block_rows, dtypes[type].scales.rows);
}
