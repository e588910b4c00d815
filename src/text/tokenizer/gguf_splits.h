// A GGUF file does not say how its text is split into words. It names one of llama.cpp's ways.
#pragma once

enum {
    SPLITS_WHOLE_WORDS = 1 << 0,  // a word that is itself a token is not merged
    SPLITS_ADD_BOS = 1 << 1,      // unless the file says otherwise
    SPLITS_CHARACTERS = 1 << 2,   // not byte-level: spaces are spelled as in SentencePiece
    SPLITS_GEMMA = 1 << 3,        // always a BOS, and a run of line breaks is a whole word
    SPLITS_FIRST_TRAILS = 1 << 4, // the first pattern's match stays with what precedes it
    SPLITS_LAST_LEADS = 1 << 5,   // the last pattern's match stays with what follows it
};

enum { SPLIT_PATTERN_LIMIT = 6 };

typedef struct {
    const char *names; // between spaces
    int traits;
    const char *patterns[SPLIT_PATTERN_LIMIT]; // each splits what the one before it left
} gguf_splits;

// NULL for an unknown name.
const gguf_splits *gguf_splits_named(const char *name);
