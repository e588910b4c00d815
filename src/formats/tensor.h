// A tensor as a weight file describes it.
#pragma once

#include "base/number.h"

// The first three are the dtypes, and convert by a cast.
typedef enum {
    STORED_F32 = DTYPE_F32,
    STORED_BF16 = DTYPE_BF16,
    STORED_F16 = DTYPE_F16,
    STORED_F64,
    STORED_I8,
    STORED_U8,
    STORED_I16,
    STORED_U16,
    STORED_I32,
    STORED_U32,
    STORED_I64,
    STORED_U64,
    STORED_BOOL,
    STORED_F8_E4M3,
    STORED_F8_E5M2,
    STORED_OTHER, // of unknown size
} stored_type;

const char *stored_type_name(stored_type type); // as safetensors spells it
stored_type stored_type_named(const char *name);
int64_t stored_type_bytes(stored_type type); // 0 for STORED_OTHER

typedef struct {
    const char *name;
    stored_type type;
    int dimensions;
    int64_t rows, columns; // columns is the last dimension, and rows the product of the others
} tensor_form;

// Grows a form that began as SCALAR_FORM. False if the size is negative or absurd.
bool tensor_add_dimension(tensor_form *form, int64_t size);
#define SCALAR_FORM(stored) ((tensor_form){.type = (stored), .rows = 1, .columns = 1})

static inline int64_t tensor_bytes(const tensor_form *form) {
    return form->rows * form->columns * stored_type_bytes(form->type);
}

typedef struct {
    tensor_form form;
    int file;       // index among the model's weight files
    int64_t offset; // in the file; it can be odd, whatever the type
    bool strided;   // its rows do not simply follow one another
    bool used;      // see weights_mark_used
} stored_tensor;
