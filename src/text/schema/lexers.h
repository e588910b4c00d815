// Strings and numbers, a byte at a time. None takes a byte after which its value could not be
// ended.
#pragma once

#include "text/schema/nodes.h"

// Zero at the start of a value.
typedef struct {
    int64_t count; // a string's characters, a number's digits, or a date's so far
    int32_t detail;
    uint8_t stage;
} lexer;

typedef enum { BYTE_REFUSED, BYTE_TAKEN, BYTE_ENDS } lexing;

// From after the opening quote, to the closing one. It has `least` to `most` characters.
lexing lex_string(lexer *self, int64_t least, int64_t most, uint8_t byte);
static inline bool lexer_is_between_characters(const lexer *self) {
    return !self->stage;
}

// With both quotes.
lexing lex_shaped(lexer *self, const char *shape, uint8_t byte);

// A number does not end by itself.
bool lex_number(lexer *self, const schema_node *node, uint8_t byte);
bool number_may_end(const lexer *self, const schema_node *node);
