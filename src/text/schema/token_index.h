// The layout of a token_index.
#pragma once

#include "base/arena.h"
#include "text/schema/constraint.h"

enum { LONGEST_TOKEN_BYTES = 255 }; // a longer one is never allowed within a value

// Tokens in the order of their bytes, so that those that start alike are tried together.
typedef struct {
    int32_t count;
    int32_t *ids;
    uint8_t *shared; // bytes at its start that each has in common with the one before
    int32_t *later;  // the next token that shares fewer
} token_run;

struct token_index {
    const tokenizer *words;
    int32_t count;
    arena memory;
    uint32_t *offsets; // of each id's bytes in `text`, and of the end. A special token has none
    buffer text;
    // A plain token can end neither a string nor the reasoning, and has no escape. Nearly all are,
    // and within a string they need not be tried one by one.
    uint8_t *plain_characters; // that each id begins; 0 unless it is plain, and fit for a string
    token_run plain, others;
};

static inline const uint8_t *token_bytes(const token_index *self, int32_t id) {
    return (const uint8_t *)self->text.data + self->offsets[id];
}

static inline int token_length(const token_index *self, int32_t id) {
    return (int)(self->offsets[id + 1] - self->offsets[id]);
}
