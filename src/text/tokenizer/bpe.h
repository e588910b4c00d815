// Byte-pair encoding: a word starts as one symbol a character, and the neighbours with the lowest
// rank merge, leftmost first, until no pair has a rank.
#pragma once

#include "text/tokenizer/scratch.h"
#include "text/tokenizer/vocabulary.h"

enum { MERGE_LIMIT = 1 << 22 };

typedef struct {
    int32_t left, right, result;
    uint32_t rank; // from 1; 0 marks an empty slot
} merge_rule;

typedef struct {
    // Set by the reader.
    bool byte_level;        // the characters are the word's bytes
    bool byte_fallback;     // a character without a token becomes byte tokens
    bool fuse_unknown;      // unknown characters in a row make one token
    bool whole_words;       // a word that is itself a token is not merged
    bool whole_line_breaks; // the same for a word of nothing but line breaks
    bool first_rule_wins;   // of two for the same pair
    bool unknown_separates; // no merge reaches across a character that is dropped
    int32_t unknown;        // TOKEN_NONE drops unknown characters
    arena listed;           // merge_rule, until bpe_finish

    // Set by bpe_finish.
    const vocabulary *tokens;
    int32_t token_count;     // later ids are added tokens, which the model does not know
    arena rules;             // merge_rule, open addressing by the pair
    int32_t single_ids[256]; // of the characters that are one byte long
    int32_t fallback_ids[256];
    bool cuts_at_markers;
    bool joins_marker[256]; // some rule joins a token that ends in this byte to a space marker
} bpe_model;

bool bpe_create(bpe_model *self, osp_error *error);
void bpe_free(bpe_model *self);
bool bpe_add_rule(bpe_model *self, merge_rule rule, osp_error *error);
// Once all rules are listed, and before any token is added. Marks the byte tokens.
bool bpe_finish(bpe_model *self, vocabulary *tokens, osp_error *error);
// What that will take, with the rules listed so far.
int64_t bpe_finishing_bytes(const bpe_model *self);

// The length of the text's first part that no merge can join to the rest. SentencePiece models
// have no pre-tokenizer; this finds their words all the same, so that they can be cached.
size_t bpe_independent_bytes(const bpe_model *self, const char *text, size_t bytes);

typedef struct {
    int32_t id;
    uint32_t begin;         // a byte of the word
    int32_t previous, next; // only while merging
} bpe_symbol;

typedef struct {
    scratch symbols, ranks, tree;
} bpe_work;

// Leaves the word's tokens in work->symbols. False when memory or the allowance ran out.
bool bpe_encode(const bpe_model *self, const char *word, size_t bytes, bpe_work *work,
                int64_t *allowance_bytes);
