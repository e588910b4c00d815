// A borrowed view of rows of numbers. It may point into a device's memory.
#pragma once

#include "base/number.h"

typedef struct matrix {
    void *data;
    dtype type;
    int64_t rows, columns; // an absent optional operand has no columns
    int64_t stride_bytes;  // from one row to the next
} matrix;

#define NO_MATRIX ((matrix){0})

// This and matrix_columns are for floating-point types; base/weight_view.h has the others.
static inline matrix matrix_dense(void *data, dtype type, int64_t rows, int64_t columns) {
    return (matrix){data, type, rows, columns, columns * dtype_bytes(type)};
}

static inline void *matrix_row(matrix whole, int64_t row) {
    return (char *)whole.data + row * whole.stride_bytes;
}

// In integers: while a job is being sized its matrices have no memory, and C allows no offset from
// a null pointer.
static inline void *matrix_part_at(matrix whole, int64_t offset_bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return (void *)((uintptr_t)whole.data + (uintptr_t)offset_bytes);
}

static inline matrix matrix_rows(matrix whole, int64_t first, int64_t count) {
    return (matrix){matrix_part_at(whole, first * whole.stride_bytes), whole.type, count,
                    whole.columns, whole.stride_bytes};
}

// The rows first, first + step and so on, where first is less than step.
static inline matrix matrix_every(matrix whole, int64_t first, int64_t step) {
    matrix part = matrix_rows(whole, first, (whole.rows - first + step - 1) / step);
    part.stride_bytes *= step;
    return part;
}

static inline matrix matrix_columns(matrix whole, int64_t first, int64_t count) {
    return (matrix){matrix_part_at(whole, first * dtype_bytes(whole.type)), whole.type, whole.rows,
                    count, whole.stride_bytes};
}
