// What a template left out of a conversation. Rendering records which bytes of the input it copied,
// so text that was trimmed, escaped or turned into JSON counts as written.
#pragma once

#include "text/chat/turns.h"

typedef struct {
    int64_t count;    // of the texts, calls and reasonings that are missing
    const char *part; // the first of them, such as "the tool calls",
    int64_t message;  // and its message; -1 for the row's tools or documents
    // These two are not in `count`.
    int64_t past_reasonings; // of turns before the reply
    int64_t blemishes;       // written, but in a way that shows the template expected another form
    size_t reply_thought_bytes; // how much of the reply's text was cut as reasoning
} omissions;

// `given` is the conversation before it was put in a form.
bool find_omissions(const rendered_chat *chat, const conversation *given, omissions *found,
                    osp_error *error);
// Names the first one, and returns false.
bool report_omission(const rendered_chat *chat, const omissions *found, osp_error *error);
