// Templates disagree on how a message spells its parts, calls and roles. A form is a set of changes
// to that spelling, none of which loses a word.
#pragma once

#include "text/chat/conversation.h"

// Arguments that are JSON in a string become objects in every form without FORM_ARGUMENTS_AS_TEXT.
typedef enum {
    FORM_PARTS_AS_TEXT = 1 << 0,
    FORM_COMMON_ROLES = 1 << 1,  // system and tool, whatever the row calls them
    FORM_DATA_AS_TEXT = 1 << 2,  // a tool's answer that is a JSON object or list
    FORM_NULL_AS_EMPTY = 1 << 3, // the content beside tool calls
    FORM_EMPTY_AS_NULL = 1 << 4,
    FORM_WRAPPED = 1 << 5, // tools and calls in {"type": "function", "function": ...}
    FORM_ARGUMENTS_AS_TEXT = 1 << 6,
    FORM_REASONING_IN_TEXT = 1 << 7, // the reply's, between <think> and </think>
    FORM_TEXT_AS_PARTS = 1 << 8,     // made last, so that several parts can become one
} form_change;

// The changes that would make a difference to this conversation.
unsigned forms_that_apply(const conversation *talk, const jinja_template *template);

// `formed` borrows from `talk`, but its messages and tools are the caller's to json_object_put,
// whatever the outcome.
bool form_apply(const conversation *talk, unsigned form, conversation *formed, osp_error *error);
