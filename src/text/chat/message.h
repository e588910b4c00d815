// One message's content, reasoning and tool calls, under the names that templates read.
#pragma once

#include "text/row/fields.h"

// An upper bound on a message and the keys that are read here.
enum { MESSAGE_BYTES = JSON_OBJECT_BYTES + 5 * JSON_KEY_BYTES };

typedef enum {
    CONTENT_TEXT,  // or a list of parts
    CONTENT_DATA,  // the same, or any JSON
    CONTENT_CALLS, // tool calls, as JSON
} content_kind;

// Afterwards, parts are {"type": "text", "text": ...}, and "tool_calls" lists at least one object.
bool message_fill(json_object *message, json_object *given, content_kind kind, allowance *memory,
                  osp_error *error);
json_object *given_content(json_object *given);

// Appends a bare function or call to a list, in the {"type": "function", "function": ...} that
// tools and tool calls have around them.
bool push_wrapped(json_object *list, json_object *function, allowance *memory, osp_error *error);
// Appends {"type": "text", "text": text}. The text is borrowed.
bool push_text_part(json_object *parts, json_object *text, allowance *memory, osp_error *error);

// For filled messages:

bool has_parts(json_object *message);
// The object of a tool call that holds its "name" and "arguments".
json_object *function_of(json_object *call);
// Also found under "parameters", as Llama spells them. NULL if there are none.
json_object *arguments_of(json_object *function);
bool message_is_empty(json_object *message);

enum { REASONING_FIELDS = 3 };
extern const char *const reasoning_fields[REASONING_FIELDS];

// How much of a text is reasoning: up to the end of its last </think> or the like, or 0.
size_t reasoning_bytes(const char *text, size_t bytes);
