// Working memory of one encoding. Every array draws on one allowance, which is how the bound in
// tokenizer.h holds whatever a tokenizer's components do to a text.
#pragma once

#include "base/buffer.h"

typedef struct {
    buffer items;
    size_t charged_bytes; // the largest size since the text began
} scratch;

// Returns the added bytes, or NULL when memory or the allowance ran out.
static inline void *scratch_extend(scratch *self, size_t bytes, int64_t *allowance_bytes) {
    size_t size = self->items.size + bytes;
    if (size > self->charged_bytes) {
        *allowance_bytes -= (int64_t)(size - self->charged_bytes);
        self->charged_bytes = size;
        if (*allowance_bytes < 0)
            return NULL;
    }
    if (size >= self->items.capacity)
        return buffer_extend(&self->items, bytes);
    self->items.size = size;
    return self->items.data + size - bytes;
}

static inline void scratch_clear(scratch *self) {
    self->items.size = 0;
}

// Between texts: keeps the memory only if `keep`.
static inline void scratch_release(scratch *self, bool keep) {
    if (!keep)
        buffer_free(&self->items);
    self->charged_bytes = 0;
}
