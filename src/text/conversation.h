// Messages as chat templates expect them, from the ways in which datasets spell them.
#pragma once

#include "text/jinja/jinja.h"

typedef enum {
    SPEAKER_SYSTEM,
    SPEAKER_USER,
    SPEAKER_ASSISTANT,
    SPEAKER_TOOL,
    SPEAKER_COUNT
} speaker;

// Zero it first, and free it whatever the outcome.
typedef struct {
    json_object *messages;    // shares values with the row
    json_object *tools;       // borrowed; may be NULL
    buffer speakers, origins; // for each message, a speaker and a text_origin, as uint8_t
    int64_t count;
    int64_t first_target; // earlier messages belong to the prompt, whoever speaks
} conversation;

// An upper bound on what adding the list takes.
int64_t conversation_bytes(json_object *list);
// Takes {"role", "content"} and ShareGPT's {"from", "value"}. `name` is the list's, for errors.
bool conversation_add_list(conversation *self, json_object *list, const char *name,
                           osp_error *error);
bool conversation_add_text(conversation *self, const char *role, const char *text, size_t bytes,
                           osp_error *error);
void conversation_drop_last(conversation *self);
void conversation_free(conversation *self);
