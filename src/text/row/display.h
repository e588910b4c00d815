// A tokenized row as text for people, with its targets between ⟦ and ⟧. A label that is not its own
// token follows that token after →. Without a tokenizer, the ids stand for the text.
#pragma once

#include "text/tokenizer.h"

typedef struct {
    const int32_t *ids, *labels;
    int64_t length;
} labelled_row;

int64_t row_count_targets(labelled_row row);
// Each appends to `text`, which the caller checks for lack of memory.
void row_display(const tokenizer *words, labelled_row row, buffer *text);
// On one line, and with … for the middle of a long stretch, and of a long conversation.
void row_display_briefly(const tokenizer *words, labelled_row row, buffer *text);
