// The types in which numbers are stored. What sets them apart is one table, in dtype.c.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    // Ops compute in these three.
    DTYPE_F32,
    DTYPE_BF16,
    DTYPE_F16,
    // Quantized weights.
    DTYPE_INT8, // --quantize makes this and the next, in the panels of base/quantized.h
    DTYPE_INT4,
    DTYPE_FP8, // E4M3, with an f32 scale for each block of 128 by 128
    DTYPES
} dtype;

struct matrix;
struct weight_view;

typedef struct {
    const char *name;
    // The least that can be stored: one number, or a block of codes with any scales among them.
    int block_rows, block_columns, block_bytes;
    int alignment_bytes;
    // Scales that lie beside the codes, in a tensor of their own: one for so many rows and columns.
    struct {
        int rows, columns; // 0 without them
        dtype type;
    } scales;
    // Gives a weight's values as f32. With it, the CPU multiplies by a type that has no kernel.
    void (*decode)(struct matrix to, struct weight_view from);
} dtype_entry;

extern const dtype_entry dtypes[DTYPES];

const char *dtype_name(dtype type);
bool dtype_is_quantized(dtype type);
// A row's share of the blocks that hold it.
int64_t dtype_row_bytes(dtype type, int64_t columns);
// A weight can be cut only at multiples of so many rows.
int64_t dtype_row_unit(dtype type);

// Of a number that ops compute in. The kernels need it at compile time.
static inline int64_t dtype_bytes(dtype type) {
    return type == DTYPE_F32 ? 4 : 2;
}
