#include "base/json.h"

#include "base/json_parser.h"
#include "base/sizes.h"
#include "base/utf8.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { PAIR_BYTES = 12 }; // of two \u escapes

// ---- Whole texts

// Where the string that starts at text[i] has its last quote. Anything else ends where it starts.
static size_t skip_string(const char *text, size_t bytes, size_t i) {
    const char quote = text[i];
    if (quote == '"' || quote == '\'') // json-c takes keys in single quotes
        for (i++; i < bytes && text[i] != quote; i++)
            i += text[i] == '\\';
    return i;
}

int64_t json_tree_bytes(const char *text, size_t bytes) {
    int64_t cost = JSON_ITEM_BYTES;
    for (size_t i = 0; i < bytes; i++) {
        char c = text[i];
        i = skip_string(text, bytes, i);
        cost += c == ',' ? JSON_ITEM_BYTES : c == ':' ? JSON_KEY_BYTES : 0;
        cost += c == '{'   ? JSON_OBJECT_BYTES + JSON_ITEM_BYTES
                : c == '[' ? JSON_ARRAY_BYTES + JSON_ITEM_BYTES
                           : 0;
    }
    return cost;
}

const char json_no_memory[] = "out of memory";

// The character that an escaped surrogate pair at `text` stands for, or 0.
static int32_t escaped_pair(const char *text, size_t bytes) {
    char digits[2][5] = {{0}};
    if (bytes < PAIR_BYTES || text[1] != 'u' || text[6] != '\\' || text[7] != 'u')
        return 0;
    long high = strtol(memcpy(digits[0], text + 2, 4), NULL, 16) - 0xd800;
    long low = strtol(memcpy(digits[1], text + 8, 4), NULL, 16) - 0xdc00;
    return (high | low) >> 10 ? 0 : (int32_t)(0x10000 + (high << 10 | low));
}

// json-c 0.16 turns some surrogate pairs, such as those of U+1D800 to U+1DFFF, into U+FFFD. So it
// is handed each pair's character as UTF-8 instead.
static json_object *feed(json_tokener *tokener, const char *text, size_t bytes, size_t *offset) {
    const char *start = text, *end = text + bytes;
    for (const char *at = text; at < end && (at = memchr(at, '\\', (size_t)(end - at))); at += 2) {
        int32_t character = escaped_pair(at, (size_t)(end - at));
        if (!character)
            continue;
        json_object *value = json_tokener_parse_ex(tokener, start, (int)(at - start));
        *offset = (size_t)(start - text) + json_tokener_get_parse_end(tokener);
        if (json_tokener_get_error(tokener) != json_tokener_continue)
            return value;
        utf8proc_uint8_t encoded[4];
        json_tokener_parse_ex(tokener, (char *)encoded,
                              (int)utf8proc_encode_char(character, encoded));
        if (json_tokener_get_error(tokener) != json_tokener_continue)
            return NULL;
        start = at + PAIR_BYTES;
        at = start - 2;
    }
    json_object *value = json_tokener_parse_ex(tokener, start, (int)(end - start));
    *offset = (size_t)(start - text) + json_tokener_get_parse_end(tokener);
    return value;
}

static const char *explain_unexpected(const char *text, size_t bytes, size_t offset) {
    int c = offset < bytes ? text[offset] : 0;
    while (offset && is_space(text[offset - 1]))
        offset--;
    int before = offset ? text[offset - 1] : 0;
    if ((before == ',' && (c == '}' || c == ']')) || (before == '}' && c == ','))
        return JSON_LAST_COMMA;
    return usual_mistake(c) ? usual_mistake(c) : "unexpected character";
}

static const char *parse_once(const char *text, size_t bytes, json_object **value, size_t *offset) {
    *value = NULL;
    *offset = utf8_valid_bytes(text, bytes); // json-c lets overlong forms and surrogates through
    if (*offset < bytes)
        return "the text is not UTF-8";
    if (bytes > INT_MAX)
        return "the text is too long";
    json_tokener *tokener = json_tokener_new_ex(JSON_DEPTH_LIMIT);
    if (!tokener)
        return json_no_memory;
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    *value = feed(tokener, text, bytes, offset);
    if (json_tokener_get_error(tokener) == json_tokener_continue)
        *value = json_tokener_parse_ex(tokener, " ", 1); // ends a bare number or word
    enum json_tokener_error outcome = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (outcome == json_tokener_success && *offset == bytes)
        return NULL;
    json_object_put(*value);
    *value = NULL;
    if (outcome == json_tokener_continue)
        return "the text ends too soon";
    bool unexpected = !outcome || outcome == json_tokener_error_parse_unexpected ||
                      (*offset < bytes && usual_mistake(text[*offset]));
    return unexpected ? explain_unexpected(text, bytes, *offset) : json_tokener_error_desc(outcome);
}

static int64_t members_written(const char *text, size_t bytes) {
    int64_t count = 0;
    for (size_t i = 0; i < bytes; i = skip_string(text, bytes, i) + 1)
        count += text[i] == ':';
    return count;
}

static int64_t members_held(json_object *value) {
    int64_t count = 0;
    json_object_iter member;
    if (json_object_is_type(value, json_type_object))
        json_object_object_foreachC(value, member) count += 1 + members_held(member.val);
    if (json_object_is_type(value, json_type_array))
        for (size_t i = 0; i < json_object_array_length(value); i++)
            count += members_held(json_object_array_get_idx(value, i));
    return count;
}

// Returns NULL, or what is wrong at text[*offset]. When json-c 0.16 runs out of memory, only errno
// says so. A malloc that succeeds by a second means sets that too, but not twice running. And
// reading a number clears it, so members are counted as well: only repeated keys make them fall
// short in the same way twice.
const char *json_try_parse(const char *text, size_t bytes, json_object **value, size_t *offset) {
    int64_t held_before = -1;
    for (int tries = 0; tries < 3; tries++) {
        errno = 0;
        const char *fault = parse_once(text, bytes, value, offset);
        const int64_t held = errno == ENOMEM ? -1 : members_held(*value);
        if (held >= 0 && (fault || held == held_before || held == members_written(text, bytes)))
            return fault;
        held_before = held;
        json_object_put(*value);
        *value = NULL;
    }
    return json_no_memory;
}

bool json_parse(const char *text, size_t bytes, json_object **value, osp_error *error) {
    size_t offset, skipped = utf8_mark_bytes(text, bytes);
    const char *fault = json_try_parse(text + skipped, bytes - skipped, value, &offset);
    if (!fault)
        return true;
    if (fault == json_no_memory)
        return FAIL_MEMORY(error);
    int64_t line = 1 + count_newlines(text + skipped, offset);
    if (line == 1)
        return FAIL(error, OSP_ERROR_INPUT, "invalid JSON: %s", fault);
    return FAIL(error, OSP_ERROR_INPUT, "line %" PRId64 ": invalid JSON: %s", line, fault);
}

// ---- Building and writing

bool json_put(json_object *object, const char *key, json_object *value) {
    if (object && !json_object_object_add(object, key, value))
        return true;
    json_object_put(value);
    return false;
}

bool json_push(json_object *array, json_object *value) {
    if (array && !json_object_array_add(array, value))
        return true;
    json_object_put(value);
    return false;
}

bool json_put_new(json_object *object, const char *key, json_object *value) {
    return value && json_put(object, key, value);
}

bool json_put_text(json_object *object, const char *key, const char *text, size_t bytes) {
    return json_put_new(object, key, json_object_new_string_len(text, (int)bytes));
}

// As in json_try_parse, errno alone tells that pieces have gone missing.
const char *json_text(json_object *value, int style) {
    for (int tries = 0; value && tries < 2; tries++) {
        errno = 0;
        const char *json = json_object_to_json_string_ext(value, style);
        if (json && errno != ENOMEM)
            return json;
    }
    return NULL;
}

void json_append(buffer *text, json_object *value, int style) {
    const char *json = json_text(value, style);
    text->failed |= !json;
    if (json)
        buffer_append_text(text, json);
}
