// Whether a text has been through a chat template already.
#pragma once

#include "text/chat/template.h"

// The marks are what the template writes between turns: <|im_end|>, [/INST], ### Response:.
bool text_holds_marks(const chat_template *template, const char *text, time_t now, bool *holds,
                      osp_error *error);
