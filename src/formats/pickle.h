// Reads the pickles of torch.save as data. Nothing is imported or called: the few constructors that
// a state dict uses are recognized by name, and any other is refused.
#pragma once

#include "formats/weight_file.h"

typedef enum {
    PICKLE_OTHER, // a value that no weight depends on: None, a float, a large integer
    PICKLE_INTEGER,
    PICKLE_STRING,
    PICKLE_SEQUENCE, // a tuple or a list
    PICKLE_DICT,     // keys and values take turns among its items
    PICKLE_TYPE,     // torch's storage class or dtype; `number` is our dtype
    PICKLE_FUNCTION,
    PICKLE_TENSOR, // `number` is its index among the tensors
} pickle_kind;

// Values name each other by index. Index 0 is a PICKLE_OTHER that also stands for "absent".
typedef struct {
    pickle_kind kind;
    int count;       // of items, or of a string's bytes
    int first, last; // links of the items
    int64_t number;  // for a string, where it starts in `text`
} pickle_value;

typedef struct {
    int value, next;
} pickle_link;

typedef struct {
    stored_tensor tensor; // its offset counts from the start of the storage
    int64_t storage_key;  // where it starts in `text`
    dtype storage_type;
    int64_t storage_bytes;
    int sizes; // the link to the first
} pickle_tensor;

typedef struct {
    buffer values, links, text, tensors;
    buffer stack, marks, memo; // of int
    int64_t read_bytes;
} pickle;

// Reads one pickle from the file's position, and leaves the position after it. A zeroed `self` is
// ready, and keeps the values of earlier pickles.
bool pickle_read(pickle *self, const weight_file *file, int *root, osp_error *error);
void pickle_free(pickle *self);

static inline pickle_value *pickle_at(const pickle *self, int value) {
    return BUFFER_ITEMS(&self->values, pickle_value) + value;
}

// The item at *link, which then moves to the next one. Gives 0 past the last.
int pickle_next(const pickle *self, int *link);
// NULL unless the value is a string.
const char *pickle_string(const pickle *self, int value);
