// A row's ids and labels, built from texts that follow one another, within a limit of memory.
#pragma once

#include "text/allowance.h"
#include "text/encoder.h"

enum {
    ID_BYTES = sizeof(int32_t),
    HELD_BYTES_PER_ID = 24, // its id, label and offset, in buffers with room to grow
};

// What a thread keeps from row to row.
typedef struct {
    tokenizer_worker *worker;
    enum { START_UNKNOWN, START_PLAIN, START_MARKED } start; // whether a text gets a leading "▁"
} text_worker;

typedef struct {
    text_worker *tokenizing;
    const tokenizer_facts *facts; // NULL without a tokenizer
    bool for_training;            // or else there are no labels
    int64_t max_length;
    allowance memory;
    encoded_row *row;
    buffer offsets;       // of the tokens of the latest text
    size_t covered_bytes; // of that text
} row_builder;

static inline int64_t id_count(const row_builder *self) {
    return BUFFER_COUNT(&self->row->ids, int32_t);
}

static inline int32_t *ids_of(const row_builder *self) {
    return BUFFER_ITEMS(&self->row->ids, int32_t);
}

// Gives labels to the ids that have none yet.
void label_remaining_ids(row_builder *self, bool targets);
// Each of these two adds nothing if the row already ends so.
void append_closing(row_builder *self, token_list list);
bool append_eos(row_builder *self, osp_error *error);
// Puts first what the tokenizer has before a text, unless that is there. The ids have their labels.
void prepend_opening(row_builder *self);

// Of a long text, only enough to pass max_length is tokenized: a book costs what a page does.
bool append_text(row_builder *self, tokenizer_input whole, bool with_offsets, osp_error *error);
// Puts what the tokenizer puts before a text, such as BOS, unless the text begins with it.
bool append_opening_text(row_builder *self, tokenizer_input text, osp_error *error);
// For text that goes on from other text.
bool append_further_text(row_builder *self, tokenizer_input text, osp_error *error);
