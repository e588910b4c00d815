// Finds added tokens in a text: the leftmost, and of those the longest.
#pragma once

#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/vocabulary.h"

typedef struct {
    const char *text; // borrowed; as it is sought, which may be normalized
    uint16_t bytes, flags;
    int32_t id;
} added_token;

typedef struct {
    buffer tokens; // added_token, in the order of their text once finished
    bool first_bytes[256];
    // Of two that overlap, the longer is found, and only ASCII's white space is stripped.
    bool as_llama_cpp;
} added_set;

bool added_set_finish(added_set *self, osp_error *error);

// A search along one piece. Zero the rest to begin.
typedef struct {
    const added_set *set;
    const piece *text;
    const tokenizer_input *input; // for its plain ranges
    matcher *matching;            // counts the search's steps against their limit
    size_t position;              // where the search goes on
    int32_t id;                   // the latest token found
    byte_range taken;             // its text, with the white space that it strips
} added_search;

bool added_search_next(added_search *self);
