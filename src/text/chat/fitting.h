// Renders a conversation so that nothing of it is lost, or names what the template leaves out.
#pragma once

#include "text/chat/turns.h"

// Each takes a `chat` whose first three fields are set, and fills in its text and the ranges that
// users and tools wrote.

// Also finds the turns.
bool fit_example(rendered_chat *chat, const conversation *talk, osp_error *error);
// Ends with the generation prompt.
bool fit_prompt(rendered_chat *chat, const conversation *talk, osp_error *error);
// Ends with the last message's text, which the model is to continue. Changes that message.
bool fit_unfinished(rendered_chat *chat, conversation *talk, osp_error *error);
