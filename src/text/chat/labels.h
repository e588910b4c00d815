// From the bytes of assistant turns to the tokens that are targets.
#pragma once

#include "text/chat/turn_ends.h"
#include "text/chat/turns.h"

typedef struct {
    const tokenizer *words;
    const int32_t *ids, *offsets;
    int32_t *labels; // all NO_TARGET so far
    int64_t count;
    size_t text_bytes; // that the tokens cover: all of the chat, or its beginning
    turn_ends *ends;   // where the turns' special tokens are noted
} chat_tokens;

// Labels each turn and its end token. Returns whether the chat ends in a turn that has none.
bool label_turns(const rendered_chat *chat, const chat_tokens *tokens);
