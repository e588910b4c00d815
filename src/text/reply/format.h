// What a reply_format consists of.
#pragma once

#include "text/reply/reply.h"
#include "text/reply/search.h"

enum { FIELD_LIMIT = 16, CONTROL_LIMIT = 64 };

typedef enum { ROLE_CONTENT, ROLE_REASONING, ROLE_CALLS, ROLE_OTHER } field_role;

// One kind of stretch in a reply.
typedef struct {
    field_role role;
    json_object *spec;        // as in a response template's "fields"
    pcre2_code *open, *close; // either may be NULL
} reply_field;

struct reply_format {
    reply_facts facts;
    const tokenizer *words;
    json_object *own;   // the folder's response_template, or NULL
    pcre2_code *anchor; // the reply begins after its last match in the prompt
    reply_field fields[FIELD_LIMIT];
    int field_count;
    const reply_field *implicit; // has the text outside of all others, which else is dropped
    control_token controls[CONTROL_LIMIT];
    buffer control_text;
};

// ---- known_formats.c

// The marks of one family, for its reasoning or for its calls.
typedef struct {
    const char *mention; // in the chat template
    const char *token;   // or else, unless NULL, this added token
    const char *unless;  // a mention that rules it out, or NULL
    const char *fields;  // a JSON list of a response template's fields, each with its "name"
    reply_framing framing;
} known_format;

extern const known_format known_formats[];
extern const int known_format_count;
extern const char known_anchors[];
// What is used where none of them has marks for reasoning, and for the rest of the text.
extern const char unannounced_reasoning[], plain_content[], stripped_content[];
