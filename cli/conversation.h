// The messages of a chat, as the JSON that the library is asked with, in memory of a fixed size.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    char *system, *turns; // a line for each message
    size_t turns_bytes, count;
    size_t most_bytes; // of the turns in one row
    char *row;
} conversation;

// Allocates three times `most_bytes`. `system` may be NULL. Close it even if memory ran out.
bool conversation_open(conversation *self, const char *system, size_t most_bytes);
void conversation_close(conversation *self);

// Adds the user's message, unless it is too long to be asked even alone.
bool conversation_ask(conversation *self, const char *text, size_t bytes);
// Adds the reply to it. Gives false if earlier exchanges, or even this one, had to make room.
bool conversation_answer(conversation *self, const char *text, size_t bytes);
void conversation_forget_oldest(conversation *self, size_t count);
void conversation_forget_latest(conversation *self);

// A row of all but the oldest `left_out` turns, valid until the next call; NULL if it is too long.
const char *conversation_row(conversation *self, size_t left_out);
