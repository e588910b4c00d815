// Growable bytes, for cold paths. A zeroed buffer is empty. Running out of memory sets `failed`
// and drops later appends, so that a run of appends needs one check.
#pragma once

#include "base/error.h"

#include <stdio.h>

typedef struct {
    char *data; // NULL until the first append; then always followed by a NUL
    size_t size, capacity;
    bool failed;
} buffer;

// Adds `bytes` uninitialized bytes and returns them, or NULL.
void *buffer_extend(buffer *self, size_t bytes);
void buffer_append(buffer *self, const void *data, size_t bytes);
void buffer_append_text(buffer *self, const char *text);
PRINTF_LIKE(2) void buffer_format(buffer *self, const char *format, ...);
// Appends the rest of the file, but stops soon after the size passes `limit_bytes`. Check ferror.
void buffer_append_file(buffer *self, FILE *file, size_t limit_bytes);
void buffer_truncate(buffer *self, size_t size);
void buffer_free(buffer *self);

static inline void buffer_append_byte(buffer *self, char byte) {
    if (self->size + 1 < self->capacity) {
        self->data[self->size++] = byte;
        self->data[self->size] = 0;
    } else {
        buffer_append(self, &byte, 1);
    }
}

static inline const char *buffer_text(const buffer *self) {
    return self->data ? self->data : "";
}

static inline bool buffer_check(const buffer *self, osp_error *error) {
    return !self->failed || FAIL_MEMORY(error);
}

// A buffer as an array of `type`.
#define BUFFER_ITEMS(self, type) ((type *)(void *)(self)->data)
#define BUFFER_COUNT(self, type) ((int64_t)((self)->size / sizeof(type)))
#define BUFFER_PUSH(self, type, ...) buffer_append(self, (type[1]){__VA_ARGS__}, sizeof(type))
