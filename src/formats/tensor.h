// A tensor as a weight file describes it.
#pragma once

#include "base/number.h"

typedef struct {
    const char *name;
    dtype type;
    int dimensions;
    int64_t rows, columns; // columns is the last dimension, and rows the product of the others
    int64_t leading;       // the first of three dimensions; otherwise 0
    // Where the above does not tell the type or the shape: both, as a safetensors header has them.
    const char *layout;
    int64_t unknown_bytes; // the size of a stored tensor of DTYPE_UNKNOWN
} tensor_form;

// Grows a form that began as SCALAR_FORM. False if the size is negative or absurd.
bool tensor_add_dimension(tensor_form *form, int64_t size);
#define SCALAR_FORM(stored) ((tensor_form){.type = (stored), .rows = 1, .columns = 1})

static inline bool tensor_needs_layout(const tensor_form *form) {
    return form->type == DTYPE_UNKNOWN ||
           !(form->dimensions == 1 || form->dimensions == 2 || form->leading);
}

static inline int64_t tensor_bytes(const tensor_form *form) {
    if (form->type == DTYPE_UNKNOWN)
        return form->unknown_bytes;
    // With no rows, a file may claim so many columns that a row's size overflows.
    return form->rows ? form->rows * dtype_row_bytes(form->type, form->columns) : 0;
}

typedef struct {
    tensor_form form;
    int file;       // index among the model's weight files
    int64_t offset; // in the file; it can be odd, whatever the type
    bool strided;   // its rows do not simply follow one another
    bool used;      // see weights_mark_used
} stored_tensor;
