// A JSON schema, compiled. docs/replies.md lists its keywords. It never changes, so threads share
// it.
#pragma once

#include "base/json.h"

typedef struct json_schema json_schema;

enum {
    SCHEMA_LIMIT_BYTES = 256 * 1024, // of its text
    SCHEMA_NODE_LIMIT = 16384,       // types and alternatives, with references written out once
    SCHEMA_DEPTH_LIMIT = 32,         // arrays and objects within each other, in the output
    SCHEMA_CHOICE_LIMIT = 128,       // alternatives for one value, constants aside
};

// An error names the keyword and its place. A schema that no value satisfies is one too.
json_schema *schema_compile(json_object *source, osp_error *error);
// That of {"name": NAME, "arguments": {...}} for any of OpenAI's `tools`, or only for `name`.
// Unless a tool is "strict", keywords that cannot be enforced are left to the model.
json_schema *schema_compile_calls(json_object *tools, const char *name, osp_error *error);
// Whether the tool of that name is "strict", or with NULL whether any is.
bool schema_is_strict(json_object *tools, const char *name);
// These two allow NULL.
void schema_free(json_schema *self);
int64_t schema_held_bytes(const json_schema *self);
