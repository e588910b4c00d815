// An assistant's reply, taken apart into its reasoning, its content and its tool calls while it is
// being written. The marks between them are given by one of transformers' response templates.
#pragma once

#include "text/chat/template.h"

typedef struct reply_format reply_format;
typedef struct reply_parser reply_parser;

enum {
    REPLY_PARSER_BYTES = 48 * 1024, // beside REPLY_COPIES times the text of the reply
    REPLY_COPIES = 3,
    REPLY_WORKING_BYTES = 768 * 1024, // for a moment: to read the prompt's end, or one call
};

// ---- A model's format. It never changes, so threads share it.

// Text that leads up to an answer, for output that has to be valid. Any may be NULL.
typedef struct {
    const char *reasoning_open, *reasoning_close;
    const char *next_message; // follows the reasoning
    const char *answer_open, *call_open;
} reply_framing;

// An added token that a mark is made of. The same text in ordinary tokens is no mark.
typedef struct {
    int32_t id;
    const char *text;
    size_t bytes;
} control_token;

typedef struct {
    bool is_known;    // the model's files name marks of reasoning or of calls
    bool hides_marks; // those of the reasoning are special tokens, which leave no text
    reply_framing framing;
    const control_token *controls;
    int control_count;
    osp_error ignored; // why the folder's own response_template is not used; else OSP_OK
} reply_facts;

// The response_template in the folder's tokenizer_config.json, or else what the chat template
// suggests. The tokenizer is borrowed.
reply_format *reply_format_open(const char *folder, const chat_template *template,
                                const tokenizer *words, osp_error *error);
void reply_format_close(reply_format *self); // NULL is allowed
const reply_facts *reply_format_describe(const reply_format *self);
// Whether the token goes to reply_add_control: a special one, or one of the controls.
bool reply_format_is_control(const reply_format *self, int32_t id);

// ---- One reply

typedef struct {
    const char *name;
    const char *arguments; // the text of a JSON object
} tool_call;

// Zero it first. Nothing that it holds is ever taken back.
typedef struct {
    buffer content, reasoning;
    buffer calls, call_starts; // each is added whole
    int64_t call_count;
    bool is_marked; // the format is known, or a mark was met
    bool failed;    // memory ran out
} reply;

// Valid until the parser is next used.
tool_call reply_call(const reply *self, int64_t index);
// Appends it as a message in transformers' shape.
void reply_append_json(const reply *self, buffer *json);
void reply_free(reply *self);

// In quotes, and escaped.
void append_json_string(buffer *json, const char *text, size_t bytes);

typedef enum {
    CALLS_ALLOWED,
    CALLS_NONE,     // what looks like one is content
    CALLS_REQUIRED, // the answer is one call as plain JSON, whatever the model's own syntax
} call_policy;

typedef struct {
    const int32_t *prompt; // which may have opened the reasoning, or begun the answer
    int64_t prompt_tokens;
    json_object *tools; // borrowed, and may be NULL; arguments get the types that they declare
    call_policy calls;
    bool answer_is_json; // so that no mark is looked for within it
} reply_setting;

// Where the prompt has left the reply.
typedef enum { REPLY_AT_START, REPLY_IN_REASONING, REPLY_PAST_REASONING } reply_stage;

// `result` gets what is parsed, and must not move.
reply_parser *reply_parser_open(const reply_format *format, const reply_setting *setting,
                                reply *result, osp_error *error);
void reply_parser_close(reply_parser *self);          // NULL is allowed
int64_t reply_parser_bytes(const reply_parser *self); // that it holds by now
reply_stage reply_first_stage(const reply_parser *self);

// Whole UTF-8 characters, from ordinary tokens. How the text is cut up makes no difference.
void reply_add_text(reply_parser *self, const char *text, size_t bytes);
void reply_add_control(reply_parser *self, int32_t id);
// A call that is malformed, or was `cut_short`, stays content.
void reply_finish(reply_parser *self, bool cut_short);

// ---- A call that the model opens in its own way, and is then made to write as plain JSON

typedef struct {
    const char *name; // NULL unless its opening mark has it
    const char *body; // so far
    size_t body_bytes;
} open_call;

// False unless a call is open that has not been taken over. Valid until the parser is next used.
bool reply_open_call(const reply_parser *self, open_call *call);
// That call is now {"name": ..., "arguments": ...}, of which `start` precedes the text to come.
void reply_take_over_call(reply_parser *self, const buffer *start);
// Once that JSON is whole. Returns whether the model writes calls so itself, and thus can go on.
bool reply_hand_back_call(reply_parser *self);
