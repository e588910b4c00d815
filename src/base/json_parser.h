// What json.c lends to json_stream.c.
#pragma once

#include "base/json.h"

// Returns NULL, or what is wrong at text[*offset], or json_no_memory.
const char *json_try_parse(const char *text, size_t bytes, json_object **value, size_t *offset);
extern const char json_no_memory[];

static inline bool is_space(int c) {
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

static inline int64_t count_newlines(const char *text, size_t bytes) {
    int64_t count = 0;
    for (size_t i = 0; i < bytes; i++)
        count += text[i] == '\n';
    return count;
}

// A hint for a character that people often put in JSON by mistake, or NULL.
static inline const char *usual_mistake(int c) {
    return c == '/' || c == '#' ? "comments are not allowed"
           : c == '`'           ? "remove the Markdown fence around it"
           : c == '\''          ? "strings need double quotes"
                                : NULL;
}
