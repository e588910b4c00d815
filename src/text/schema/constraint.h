// Which tokens may come next, so that the text ends as a value of a JSON schema.
#pragma once

#include "text/reply/reply.h"
#include "text/schema/schema.h"

// A vocabulary in the order of its spellings. It never changes, so threads share it.
typedef struct token_index token_index;

// An upper bound, for while it is built too.
int64_t token_index_bytes(const tokenizer *words);
token_index *token_index_open(const tokenizer *words, osp_error *error);
void token_index_close(token_index *self); // NULL is allowed

typedef struct constraint constraint;

enum { CONSTRAINT_BYTES = 128 * 1024 };

// All is borrowed.
typedef struct {
    const json_schema *schema;
    const token_index *index;
    const int32_t *end_ids; // which end the row, and so may only follow a whole value
    int end_count;
    // For the reply to a conversation, which may reason first; else NULL.
    const reply_facts *format;
    reply_stage stage;
    bool may_call; // a tool in place of answering; from then on the reply is free
} constraint_setting;

constraint *constraint_open(const constraint_setting *setting, osp_error *error);
void constraint_close(constraint *self); // NULL is allowed

// These two leave it where it is, and allocate nothing.
bool constraint_allows(constraint *self, int32_t id);
// Sets allowed[id] to 1 or 0 for each id below `count`.
void constraint_mask(constraint *self, uint8_t *allowed, int64_t count);

// Takes a token that it allows.
void constraint_advance(constraint *self, int32_t id);
// Takes the start of the value, which was written without it. After false it can only be closed.
bool constraint_take_text(constraint *self, const char *text, size_t bytes);
// Whether the value is whole, and nothing may follow it.
bool constraint_is_done(const constraint *self);
