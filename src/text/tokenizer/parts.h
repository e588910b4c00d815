// What a loaded tokenizer consists of.
#pragma once

#include "text/tokenizer/added.h"
#include "text/tokenizer/bpe.h"

// The decoders of all supported files come down to these steps, in this order.
typedef struct {
    bool join_with_spaces;     // there is no decoder
    const char *marker;        // becomes a space; or NULL
    bool drop_leading_markers; // those of the first token become nothing
    bool byte_tokens;          // <0x0A> becomes its byte
    bool byte_level;
    bool drop_leading_space; // one, of the whole text
} decoding_rules;

struct tokenizer {
    tokenizer_facts facts;
    vocabulary tokens; // also owns every string that the other parts borrow
    added_set added_raw, added_normalized;
    pipeline components;
    bpe_model model;
    decoding_rules decoding;
    buffer before, after; // int32_t
    buffer named;         // named_token
};
