// Some templates drop the system prompt, or the reply's reasoning, once the reply is there. The
// text to train on is then what generation is prompted with, followed by the reply.
#pragma once

#include "text/chat/turns.h"

// Appends the reply in `whole` to `prompt`, a rendering of the messages before it, which then
// stands for the whole conversation and has its turns. The first `thought_bytes` of the reply's
// text are put back. Leaves `prompt` as it is, with *done false, where that would make no sense.
bool splice_reply(rendered_chat *prompt, rendered_chat *whole, size_t thought_bytes, bool *done,
                  osp_error *error);
