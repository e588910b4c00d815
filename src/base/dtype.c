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
    [DTYPE_F32] = {"f32", {"F32", "torch.FloatStorage", "float32", "0"}, NUMBER(4)},
    [DTYPE_BF16] = {"bf16", {"BF16", "torch.BFloat16Storage", "bfloat16", "30"}, NUMBER(2)},
    [DTYPE_F16] = {"f16", {"F16", "torch.HalfStorage", "float16", "1"}, NUMBER(2)},
    [DTYPE_INT8] = {"int8", {NULL}, PANEL(8)},
    [DTYPE_INT4] = {"int4", {NULL}, PANEL(4)},
    [DTYPE_FP8] = {"fp8",
                   {"F8_E4M3", "torch.float8_e4m3fn"},
                   NUMBER(1),
                   .scales = {FP8_BLOCK, FP8_BLOCK, DTYPE_F32},
                   .decode = decode_fp8},
    [DTYPE_F64] = {"f64", {"F64", "torch.DoubleStorage", NULL, "28"}, NUMBER(8)},
    [DTYPE_F8_E5M2] = {"f8_e5m2", {"F8_E5M2", "torch.float8_e5m2"}, NUMBER(1)},
    [DTYPE_I8] = {"i8", {"I8", "torch.CharStorage", NULL, "24"}, NUMBER(1)},
    [DTYPE_U8] = {"u8", {"U8", "torch.ByteStorage"}, NUMBER(1)},
    [DTYPE_I16] = {"i16", {"I16", "torch.ShortStorage", NULL, "25"}, NUMBER(2)},
    [DTYPE_U16] = {"u16", {"U16", "torch.uint16"}, NUMBER(2)},
    [DTYPE_I32] = {"i32", {"I32", "torch.IntStorage", NULL, "26"}, NUMBER(4)},
    [DTYPE_U32] = {"u32", {"U32", "torch.uint32"}, NUMBER(4)},
    [DTYPE_I64] = {"i64", {"I64", "torch.LongStorage", NULL, "27"}, NUMBER(8)},
    [DTYPE_U64] = {"u64", {"U64", "torch.uint64"}, NUMBER(8)},
    [DTYPE_BOOL] = {"bool", {"BOOL", "torch.BoolStorage"}, NUMBER(1)},
    [DTYPE_UNKNOWN] = {"an unknown type", {NULL}, NUMBER(0)},
};

const char *dtype_name(dtype type) {
    return dtypes[type].name;
}

dtype dtype_named(dtype_naming where, const char *name) {
    for (dtype type = 0; type < DTYPES; type++)
        if (dtypes[type].in_files[where] && !strcmp(name, dtypes[type].in_files[where]))
            return type;
    return DTYPE_UNKNOWN;
}

const char *dtype_stored_name(dtype type) {
    const char *name = dtypes[type].in_files[NAMED_IN_SAFETENSORS];
    return name ? name : dtype_name(type);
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
