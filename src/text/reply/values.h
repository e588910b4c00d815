// The text between two marks as a value, by the content parsers of a response template.
#pragma once

#include "text/reply/reply.h"
#include "text/reply/search.h"

typedef struct {
    const char *text;
    size_t bytes;
} text_span;

// One call's share of work and memory.
typedef struct {
    searcher *searcher;
    int64_t room_bytes;
    int nesting;
    bool failed; // memory ran out
} value_reader;

text_span span_of(json_object *string); // empty for anything else
text_span span_strip(text_span text);

// Each is false if the text is malformed or too large. Otherwise *value is the caller's.
bool value_parse(value_reader *self, text_span text, const char *parser, json_object *arguments,
                 json_object **value);
bool value_parse_json(value_reader *self, text_span text, json_object **value);
// Takes over `value`.
bool value_put(value_reader *self, json_object *object, const char *key, json_object *value);
// Puts the named groups of the latest mark found in `text` into `object`.
bool value_put_groups(value_reader *self, const pcre2_code *mark, const char *text,
                      json_object *object);

// ---- dialects.c: each appends the same value in JSON, and leaves most checks to its reader.

// With the "string_delims" and "unquoted_keys" of `arguments`.
void dialect_from_lax_json(text_span text, json_object *arguments, buffer *json);
// [f(a=1)] becomes [{"name": "f", "arguments": {"a": 1}}]. With `lines`, the calls have no
// brackets around them, and need no commas.
void dialect_from_python(text_span text, bool lines, buffer *json);

// ---- calls.c

// Adds the calls in `body` to `result`, all or none. `spec` is the field of a response template,
// and `groups` has what its marks captured.
bool calls_parse(value_reader *self, text_span body, json_object *spec, json_object *groups,
                 json_object *tools, reply *result);
