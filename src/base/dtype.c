#include "base/encodings.h"
#include "base/quantized.h"

static void decode(matrix to, weight_view from) {
    for (int64_t row = 0; row < to.rows; row++) {
        float *values = matrix_row(to, row);
        for (int64_t column = 0; column < to.columns; column++)
            values[column] = encoded_weight(&from, row, column);
    }
}

#define NUMBER(bytes) 1, 1, (bytes), .alignment_bytes = (bytes)
#define PANEL(bits)                                                                                \
    QUANTIZED_PANEL, QUANTIZED_BLOCK, QUANTIZED_BLOCK_BYTES(bits), .alignment_bytes = 2
#define GGUF(number, columns, bytes)                                                               \
    {[NAMED_IN_GGUF] = #number}, 1, (columns), (bytes), .alignment_bytes = 1, .decode = decode

const dtype_entry dtypes[DTYPES] = {
    [DTYPE_F32] = {"f32", {"F32", "torch.FloatStorage", "float32", "0"}, NUMBER(4)},
    [DTYPE_BF16] = {"bf16", {"BF16", "torch.BFloat16Storage", "bfloat16", "30"}, NUMBER(2)},
    [DTYPE_F16] = {"f16", {"F16", "torch.HalfStorage", "float16", "1"}, NUMBER(2)},
    [DTYPE_INT8] = {"int8", {NULL}, PANEL(8)},
    [DTYPE_INT4] = {"int4", {NULL}, PANEL(4)},
    [DTYPE_FP8] = {"fp8",
                   {"F8_E4M3", "torch.float8_e4m3fn"},
                   NUMBER(1),
                   .scales = {1, FP8_BLOCK, DTYPE_F32},
                   .decode = decode},
    [DTYPE_MXFP4] = {"mxfp4",
                     {NULL},
                     1,
                     MXFP4_BLOCK,
                     MXFP4_BLOCK / 2,
                     .alignment_bytes = 1,
                     .scales = {1, MXFP4_BLOCK, DTYPE_U8},
                     .decode = decode},
    [DTYPE_Q8_0] = {"Q8_0", GGUF(8, SMALL_BLOCK, Q8_0_BYTES)},
    [DTYPE_Q4_0] = {"Q4_0", GGUF(2, SMALL_BLOCK, Q4_0_BYTES)},
    [DTYPE_Q4_1] = {"Q4_1", GGUF(3, SMALL_BLOCK, Q4_1_BYTES)},
    [DTYPE_Q5_0] = {"Q5_0", GGUF(6, SMALL_BLOCK, Q5_0_BYTES)},
    [DTYPE_Q5_1] = {"Q5_1", GGUF(7, SMALL_BLOCK, Q5_1_BYTES)},
    [DTYPE_IQ4_NL] = {"IQ4_NL", GGUF(20, SMALL_BLOCK, Q4_0_BYTES)},
    [DTYPE_GGUF_MXFP4] = {"MXFP4", GGUF(39, SMALL_BLOCK, GGUF_MXFP4_BYTES)},
    [DTYPE_Q2_K] = {"Q2_K", GGUF(10, SUPER_BLOCK, Q2_K_BYTES)},
    [DTYPE_Q3_K] = {"Q3_K", GGUF(11, SUPER_BLOCK, Q3_K_BYTES)},
    [DTYPE_Q4_K] = {"Q4_K", GGUF(12, SUPER_BLOCK, Q4_K_BYTES)},
    [DTYPE_Q5_K] = {"Q5_K", GGUF(13, SUPER_BLOCK, Q5_K_BYTES)},
    [DTYPE_Q6_K] = {"Q6_K", GGUF(14, SUPER_BLOCK, Q6_K_BYTES)},
    [DTYPE_IQ4_XS] = {"IQ4_XS", GGUF(23, SUPER_BLOCK, IQ4_XS_BYTES)},
    [DTYPE_F64] = {"f64", {"F64", "torch.DoubleStorage", NULL, "28"}, NUMBER(8)},
    [DTYPE_F8_E5M2] = {"f8_e5m2", {"F8_E5M2", "torch.float8_e5m2"}, NUMBER(1)},
    [DTYPE_E8M0] = {"f8_e8m0", {"F8_E8M0", "torch.float8_e8m0fnu"}, NUMBER(1)},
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
