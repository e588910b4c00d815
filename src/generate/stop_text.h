// Stop strings over text that arrives in pieces.
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

enum { STOP_STRING_LIMIT = 16, STOP_STRING_BYTES = 256 };

typedef struct {
    int count;
    char strings[STOP_STRING_LIMIT][STOP_STRING_BYTES]; // none is empty
} stop_strings;

#define STOP_STRINGS_RULE "at most 16 strings of 1 to 255 bytes"
// From a string or a list of them. False if they break that rule.
bool stop_strings_read(stop_strings *self, json_object *listed);

typedef struct {
    size_t clear_bytes; // so much of the text can be shown
    bool stopped;       // a stop string follows; otherwise the rest may be the start of one
} stop_scan;

// `text` is all that earlier scans did not clear, then the new piece. If the row ends for another
// reason, what was held back is ordinary text.
stop_scan stop_text_scan(const stop_strings *stops, const char *text, size_t bytes);

// Whether a stop string ends within the last of a row's ids. This is transformers' rule, by which
// the prompt's text and that of special tokens count too. The caller checks `scratch` for lack of
// memory.
bool stop_text_ends_row(const stop_strings *stops, const tokenizer *words, const int32_t *ids,
                        int64_t count, buffer *scratch);
