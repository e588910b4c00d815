// Standard input, a character at a time, gathered into messages of bounded size.
#pragma once

#include "characters.h"

enum { INPUT_ENDED = -2, INPUT_INTERRUPTED = -3 };

// Start from zero.
typedef struct {
    char data[4096];
    size_t start, end;
    bool ended;
} input;

// Waits for a character. Gives NOT_UTF8 for a stray byte, and INPUT_INTERRUPTED after a signal.
int32_t input_next(input *self);
// Returns the next byte without consuming it, or -1 if none comes within so many milliseconds.
int input_peek(input *self, int milliseconds);
// Consumes `text` if it comes next, with no pause longer than `milliseconds`.
bool input_accept(input *self, const char *text, int milliseconds);

typedef struct {
    char *text; // room for most_bytes and a final NUL; the text may hold NULs too
    size_t bytes, most_bytes;
    bool too_long; // so its end is missing
    bool mended;   // what was not text has become REPLACEMENT_CHARACTER
} message;

void message_clear(message *self);
void message_append(message *self, const char *text, size_t bytes);

// Reads a line of a pipe or a file. False at the end.
bool input_read_line(input *self, message *line);
