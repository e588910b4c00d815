// Tokens by id and by spelling.
#pragma once

#include "text/tokenizer.h"
#include "text/tokenizer/table.h"

enum {
    VOCABULARY_LIMIT = 1 << 21,
    VOCABULARY_TEXT_LIMIT_BYTES = 64 << 20,
    TOKEN_LIMIT_BYTES = 4096,
};

enum {
    TOKEN_ADDED = 1 << 0, // found whole in a text, before the model sees it
    TOKEN_SPECIAL = 1 << 1,
    TOKEN_NORMALIZED = 1 << 2,   // found after normalizing both it and the text
    TOKEN_STRIP_LEFT = 1 << 3,   // takes the white space before it
    TOKEN_STRIP_RIGHT = 1 << 4,  // takes the white space after it
    TOKEN_SINGLE_WORD = 1 << 5,  // not found inside a word
    TOKEN_USER_SYMBOL = 1 << 6,  // SentencePiece's: found as it is spelled, in normalized text
    TOKEN_BYTE = 1 << 7,         // stands for one byte
    TOKEN_FLAGS_STATED = 1 << 8, // a file has said how it is found
    TOKEN_RESPELLED = 1 << 9,    // see vocabulary_respell
    TOKEN_VERBATIM = 1 << 10,    // decoded as it is spelled
    TOKEN_SILENT = 1 << 11,      // decoded as nothing
};

typedef struct {
    uint32_t offset; // in the vocabulary's text
    uint16_t bytes;  // 0 for an id that has no token
    uint16_t flags;
} token_entry;

typedef struct {
    arena entries; // token_entry, by id
    arena text;
    arena index;   // open addressing: an id plus one, or 0
    uint64_t seed; // of the hashes; random, so that no file can be made of collisions
} vocabulary;

bool vocabulary_create(vocabulary *self, osp_error *error);
void vocabulary_free(vocabulary *self);
int64_t vocabulary_resident_bytes(const vocabulary *self);
// What it will hold once it is indexed.
int64_t vocabulary_indexed_bytes(const vocabulary *self);

// A copy, followed by a NUL, that lives as long as the vocabulary.
bool vocabulary_keep(vocabulary *self, const char *text, size_t bytes, const char **kept,
                     osp_error *error);
bool vocabulary_set(vocabulary *self, int64_t id, const char *text, size_t bytes, osp_error *error);
// Makes the tokens set so far findable, and leaves room to append `spare` more.
bool vocabulary_index(vocabulary *self, int64_t spare, osp_error *error);
int32_t vocabulary_find(const vocabulary *self, const char *text, size_t bytes);
// Finds the token, or gives it the next id.
bool vocabulary_intern(vocabulary *self, const char *text, size_t bytes, int32_t *id,
                       osp_error *error);
// Gives a token a second spelling, for decoding, and returns the copy of it.
bool vocabulary_respell(vocabulary *self, int32_t id, const char *text, size_t bytes,
                        const char **kept, osp_error *error);
// The second spelling if there is one, else the first.
const char *vocabulary_decoded_text(const vocabulary *self, int32_t id, size_t *bytes);

static inline int32_t vocabulary_size(const vocabulary *self) {
    return (int32_t)TABLE_COUNT(&self->entries, token_entry);
}

static inline token_entry *vocabulary_entry(const vocabulary *self, int32_t id) {
    return &TABLE_ITEMS(&self->entries, token_entry)[id];
}

static inline const char *vocabulary_text(const vocabulary *self, int32_t id) {
    return self->text.base + vocabulary_entry(self, id)->offset;
}
