// Messages as chat templates expect them, from the ways in which datasets spell them.
#pragma once

#include "text/jinja/jinja.h"
#include "text/row/fields.h"

typedef enum {
    SPEAKER_SYSTEM,
    SPEAKER_USER,
    SPEAKER_ASSISTANT,
    SPEAKER_TOOL,
    SPEAKER_COUNT
} speaker;

typedef struct {
    speaker speaker;
    bool untrained;     // its weight is 0, or it is part of the prompt
    const char *column; // the field of the row that it was made from; NULL if it was listed,
    int64_t number;     // and then it has this number, from 0
} message_facts;

// Set the first two fields, zero the rest, and free it whatever the outcome.
typedef struct {
    allowance *memory;
    bool for_training;
    json_object *messages;                      // shares values with the row
    json_object *tools, *documents, *variables; // may be NULL
    buffer facts, origins;                      // for each message; an origin is a uint8_t
    int64_t count, listed_count;
} conversation;

static inline json_object *message_at(const conversation *self, int64_t index) {
    return list_item(self->messages, (size_t)index);
}

static inline message_facts *facts_at(const conversation *self, int64_t index) {
    return BUFFER_ITEMS(&self->facts, message_facts) + index;
}

static inline bool is_assistant(const conversation *self, int64_t index) {
    return facts_at(self, index)->speaker == SPEAKER_ASSISTANT;
}

// Takes {"role", "content"} and ShareGPT's {"from", "value"}. `column` may be NULL.
bool conversation_add(conversation *self, json_object *given, const char *column, osp_error *error);
// The content is a string or a number, and is borrowed.
bool conversation_add_text(conversation *self, const char *role, json_object *content,
                           const char *column, osp_error *error);
// The messages so far are context, and never targets.
void conversation_end_prompt(conversation *self);
// The last message of the assistant, unless a user speaks after it; or -1.
int64_t conversation_reply(const conversation *self);
void conversation_drop_last(conversation *self);
void conversation_free(conversation *self);

// SPEAKER_COUNT if the message has no known role.
speaker speaker_of(json_object *given);
