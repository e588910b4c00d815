#include "base/buffer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *buffer_extend(buffer *self, size_t bytes) {
    if (self->failed)
        return NULL;
    if (bytes >= self->capacity - self->size) {
        size_t capacity = self->size + bytes + self->size / 2 + 64;
        char *data = bytes < SIZE_MAX / 4 ? realloc(self->data, capacity) : NULL;
        self->failed = !data;
        if (!data)
            return NULL;
        self->data = data;
        self->capacity = capacity;
    }
    self->size += bytes;
    self->data[self->size] = 0;
    return self->data + self->size - bytes;
}

void buffer_append(buffer *self, const void *data, size_t bytes) {
    void *room = buffer_extend(self, bytes);
    if (room && bytes)
        memcpy(room, data, bytes);
}

void buffer_append_text(buffer *self, const char *text) {
    buffer_append(self, text, strlen(text));
}

void buffer_format(buffer *self, const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) {
        self->failed = true;
        return;
    }
    buffer_append(self, text, (size_t)length);
    free(text);
}

void buffer_append_file(buffer *self, FILE *file, size_t limit_bytes) {
    char part[4096];
    for (size_t bytes = sizeof part;
         bytes == sizeof part && !self->failed && self->size <= limit_bytes;) {
        bytes = fread(part, 1, sizeof part, file);
        buffer_append(self, part, bytes);
    }
}

void buffer_truncate(buffer *self, size_t size) {
    assert(size <= self->size);
    self->size = size;
    if (self->data)
        self->data[size] = 0;
}

void buffer_free(buffer *self) {
    free(self->data);
    *self = (buffer){0};
}
