// The types in which numbers are stored. What sets them apart is one table, in dtype.c.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    // The compute types, in which ops work.
    DTYPE_F32,
    DTYPE_BF16,
    DTYPE_F16,
    // Quantized weights.
    DTYPE_INT8, // --quantize makes this and the next, in the panels of base/quantized.h
    DTYPE_INT4,
    // As they are published; base/encodings.h has their layouts.
    DTYPE_FP8,   // E4M3, with an f32 scale for each 128 of a row
    DTYPE_MXFP4, // E2M1, two to a byte, with a U8 exponent for each 32
    // GGUF's, in blocks of 32
    DTYPE_Q8_0,
    DTYPE_Q4_0,
    DTYPE_Q4_1,
    DTYPE_Q5_0,
    DTYPE_Q5_1,
    DTYPE_IQ4_NL,
    DTYPE_GGUF_MXFP4,
    // and of 256.
    DTYPE_Q2_K,
    DTYPE_Q3_K,
    DTYPE_Q4_K,
    DTYPE_Q5_K,
    DTYPE_Q6_K,
    DTYPE_IQ4_XS,
    // Files may hold these too, as plain numbers that no op takes.
    DTYPE_F64,
    DTYPE_F8_E5M2,
    DTYPE_E8M0,
    DTYPE_I8,
    DTYPE_U8,
    DTYPE_I16,
    DTYPE_U16,
    DTYPE_I32,
    DTYPE_U32,
    DTYPE_I64,
    DTYPE_U64,
    DTYPE_BOOL,
    DTYPE_UNKNOWN, // any other that a file names; its size counts as 0
    DTYPES
} dtype;

struct matrix;
struct weight_view;

// The kinds of file that name a type, each in its own way.
typedef enum {
    NAMED_IN_SAFETENSORS,
    NAMED_IN_PICKLE, // of torch.save: a storage class or, for newer types, a dtype
    NAMED_IN_CONFIG, // the "dtype" of config.json
    NAMED_IN_GGUF,   // ggml's number for the type, in decimal
    DTYPE_NAMINGS
} dtype_naming;

typedef struct {
    const char *name;                    // in flags and reports
    const char *in_files[DTYPE_NAMINGS]; // NULL where such a file cannot name it
    // The least that can be stored: one number, or a block of codes with any scales among them.
    int block_rows, block_columns, block_bytes;
    int alignment_bytes;
    // Scales that lie beside the codes, in a tensor of their own: one for so many rows and columns.
    struct {
        int rows, columns; // 0 without them
        dtype type;
    } scales;
    // Gives a weight's values as f32. NULL but for the types of base/encodings.h.
    void (*decode)(struct matrix to, struct weight_view from);
} dtype_entry;

extern const dtype_entry dtypes[DTYPES];

const char *dtype_name(dtype type);
// DTYPE_UNKNOWN if no type has that name there.
dtype dtype_named(dtype_naming where, const char *name);
// For messages about weight files: as safetensors spells it, where it can.
const char *dtype_stored_name(dtype type);
bool dtype_is_quantized(dtype type);
// A row's share of the blocks that hold it.
int64_t dtype_row_bytes(dtype type, int64_t columns);
// A weight can be cut only at multiples of so many rows.
int64_t dtype_row_unit(dtype type);

static inline bool dtype_is_compute_type(dtype type) {
    return type <= DTYPE_F16;
}

// Rows of blocks that hold their own scales, and need no alignment.
static inline bool dtype_is_gguf_block(dtype type) {
    return type >= DTYPE_Q8_0 && type <= DTYPE_IQ4_XS;
}

// Of one number of a compute type. The kernels need it at compile time.
static inline int64_t dtype_bytes(dtype type) {
    return type == DTYPE_F32 ? 4 : 2;
}
