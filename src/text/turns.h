// A conversation through its template, and the bytes of the result that the assistant would write.
#pragma once

#include "text/allowance.h"
#include "text/chat_template.h"
#include "text/conversation.h"

// Fill the first five fields, zero the rest, and free it whatever the outcome.
typedef struct {
    const chat_template *template;
    const chat_variant *variant;
    const conversation *talk;
    time_t now;
    allowance *memory;
    int64_t spent_steps; // by all renderings so far
    jinja_output whole;
    buffer outside; // byte_range: what users and tools wrote
    buffer turns;   // turn
} rendered_chat;

// From after the header that generation would be prompted with, to the end of what the template
// wrote for the message. Which token ends the turn is for the caller to say.
typedef struct {
    size_t begin, end;
    size_t content_end; // of the message's own text; `begin` if it has none
    bool is_reply;      // the last message, or a tool call
} turn;

bool chat_render(rendered_chat *self, bool add_generation_prompt, osp_error *error);
// Ends with the last message's text, which the model is to continue.
bool chat_render_unfinished(rendered_chat *self, osp_error *error);
bool chat_find_turns(rendered_chat *self, osp_error *error);
void rendered_chat_free(rendered_chat *self);
