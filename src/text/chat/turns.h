// A conversation through its template, and the bytes of the result that the assistant would write.
#pragma once

#include "text/chat/conversation.h"
#include "text/chat/template.h"

// Zero what is not set, and free it whatever the outcome.
typedef struct {
    const chat_template *template;
    const chat_variant *variant;
    time_t now;
    conversation talk;   // from form_apply
    int64_t spent_steps; // by all renderings so far
    bool prompted;       // it ends with the generation prompt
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
// Whether a failure is the lack of memory or steps, and not the template rejecting its input.
bool chat_must_stop(const rendered_chat *self, const osp_error *fault);
bool chat_find_outside(rendered_chat *self, osp_error *error);
// Finds the turns that are trained on.
bool chat_find_turns(rendered_chat *self, osp_error *error);
// Finds one message's turn, trained on or not.
bool chat_find_turn(rendered_chat *self, int64_t message, osp_error *error);
// Leaves it ready for another conversation.
void rendered_chat_free(rendered_chat *self);

// Where the template's own text before `end` begins.
size_t tail_start(const jinja_output *output, size_t end);
