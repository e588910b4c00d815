#include "text/reply/values.h"

#include "base/bytes.h"
#include "text/row/fields.h"

#include <ctype.h>
#include <string.h>

static bool is_word_byte(char byte) {
    return byte & 0x80 || byte == '_' || isalnum((unsigned char)byte);
}

static const char *skip_blanks(const char *at, const char *end) {
    while (at < end && *at && strchr(" \t\n\r", *at))
        at++;
    return at;
}

void append_json_string(buffer *json, const char *text, size_t bytes) {
    json_object *string = json_object_new_string_len(text, (int)bytes);
    json_append(json, string, JSON_C_TO_STRING_NOSLASHESCAPE);
    json_object_put(string);
}

// A string in either kind of quotes becomes one in double quotes. Returns its end.
static const char *copy_string(const char *at, const char *end, buffer *json) {
    const char quote = *at++;
    buffer_append_byte(json, '"');
    for (; at < end && *at != quote; at++) {
        const bool escaped = *at == '\\' && at + 1 < end;
        at += escaped;
        if (escaped ? *at != '\'' : *at == '"')
            buffer_append_byte(json, '\\');
        buffer_append_byte(json, *at);
    }
    buffer_append_text(json, at < end ? "\"" : "");
    return at + (at < end);
}

// Returns its end, or NULL if no such string begins here.
static const char *copy_delimited(const char *at, const char *end, json_object *pairs,
                                  buffer *json) {
    for (size_t i = 0; i < list_length(pairs); i++) {
        json_object *pair = list_item(pairs, i);
        json_object *open = list_length(pair) == 2 ? list_item(pair, 0) : NULL;
        if (!text_bytes(open) || !text_bytes(list_item(pair, 1)) ||
            text_bytes(open) > (size_t)(end - at) ||
            memcmp(at, json_object_get_string(open), text_bytes(open)))
            continue;
        json_object *close = list_item(pair, 1);
        const char *begin = at + text_bytes(open);
        const char *found = bytes_find(begin, (size_t)(end - begin), json_object_get_string(close),
                                       text_bytes(close));
        if (!found) {
            buffer_append_text(json, "\""); // which nothing closes
            return end;
        }
        append_json_string(json, begin, (size_t)(found - begin));
        return found + text_bytes(close);
    }
    return NULL;
}

static const char *word_end(const char *at, const char *end) {
    while (at < end && (is_word_byte(*at) || *at == '-' || *at == '.' || *at == '+'))
        at++;
    return at;
}

static bool is_followed_by(const char *at, const char *end, char byte) {
    at = skip_blanks(at, end);
    return at < end && *at == byte;
}

void dialect_from_lax_json(text_span text, json_object *arguments, buffer *json) {
    json_object *pairs = json_object_object_get(arguments, "string_delims");
    const bool bare_keys =
        json_object_get_boolean(json_object_object_get(arguments, "unquoted_keys"));
    const char *end = text.text + text.bytes;
    for (const char *at = text.text, *next; at < end; at = next) {
        if ((next = copy_delimited(at, end, pairs, json)))
            continue;
        next = *at == '"' ? copy_string(at, end, json) : word_end(at, end);
        if (*at == '"')
            continue;
        if (next > at && bare_keys && is_followed_by(next, end, ':'))
            append_json_string(json, at, (size_t)(next - at));
        else
            buffer_append(json, at, (size_t)((next += next == at) - at));
    }
}

// Returns where to go on. `is_first` is false after the first call of some that need no commas.
static const char *copy_python_word(const char *at, const char *end, bool *is_first, buffer *json) {
    static const char *const constants[][2] = {
        {"True", "true"}, {"False", "false"}, {"None", "null"}};
    const char *next = word_end(at, end);
    const size_t bytes = (size_t)(next - at);
    const bool calls = is_followed_by(next, end, '(');
    if (calls || is_followed_by(next, end, '=')) {
        buffer_append_text(json, !calls                   ? ""
                                 : !is_first || *is_first ? "{\"name\":"
                                                          : ",{\"name\":");
        append_json_string(json, at, bytes);
        buffer_append_text(json, calls ? ",\"arguments\":{" : ":");
        if (is_first)
            *is_first = false;
        return skip_blanks(next, end) + 1;
    }
    for (int i = 0; i < COUNT_OF(constants); i++) {
        if (strlen(constants[i][0]) == bytes && !memcmp(at, constants[i][0], bytes)) {
            buffer_append_text(json, constants[i][1]);
            return next;
        }
    }
    buffer_append(json, at, bytes);
    return next;
}

void dialect_from_python(text_span text, bool lines, buffer *json) {
    const char *end = text.text + text.bytes;
    bool is_first = true;
    buffer_append_text(json, lines ? "[" : "");
    for (const char *at = text.text; at < end;) {
        if (*at == '"' || *at == '\'')
            at = copy_string(at, end, json);
        else if (word_end(at, end) > at)
            at = copy_python_word(at, end, lines ? &is_first : NULL, json);
        else if (*at++ == ')')
            buffer_append_text(json, "}}");
        else
            buffer_append_byte(json, at[-1]);
    }
    buffer_append_text(json, lines ? "]" : "");
}
