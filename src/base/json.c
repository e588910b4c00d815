#include "base/json.h"

#include "base/model_file.h"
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

int64_t json_tree_bytes(const char *text, size_t bytes) {
    int64_t cost = JSON_ITEM_BYTES;
    for (size_t i = 0; i < bytes; i++) {
        char c = text[i];
        if (c == '"' || c == '\'') // json-c takes keys in single quotes
            for (i++; i < bytes && text[i] != c; i++)
                i += text[i] == '\\';
        cost += c == ',' ? JSON_ITEM_BYTES : c == ':' ? JSON_KEY_BYTES : 0;
        cost += c == '{'   ? JSON_OBJECT_BYTES + JSON_ITEM_BYTES
                : c == '[' ? JSON_ARRAY_BYTES + JSON_ITEM_BYTES
                           : 0;
    }
    return cost;
}

static const char no_memory[] = "out of memory";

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

static bool is_space(int c) {
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

// What people mean by a character that is out of place, or NULL.
static const char *usual_mistake(int c) {
    return c == '/' || c == '#' ? "comments are not allowed"
           : c == '`'           ? "remove the Markdown fence around it"
           : c == '\''          ? "strings need double quotes"
                                : NULL;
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
        return no_memory;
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

// Returns NULL, or what is wrong at text[*offset]. When json-c 0.16 runs out of memory, only errno
// says so. A malloc that succeeds by a second means sets that too, but not twice running.
static const char *parse(const char *text, size_t bytes, json_object **value, size_t *offset) {
    for (int tries = 0; tries < 2; tries++) {
        errno = 0;
        const char *fault = parse_once(text, bytes, value, offset);
        if (errno != ENOMEM)
            return fault;
        json_object_put(*value);
        *value = NULL;
    }
    return no_memory;
}

static int64_t count_newlines(const char *text, size_t bytes) {
    int64_t count = 0;
    for (size_t i = 0; i < bytes; i++)
        count += text[i] == '\n';
    return count;
}

bool json_parse(const char *text, size_t bytes, json_object **value, osp_error *error) {
    size_t offset, skipped = utf8_mark_bytes(text, bytes);
    const char *fault = parse(text + skipped, bytes - skipped, value, &offset);
    if (!fault)
        return true;
    if (fault == no_memory)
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

bool json_put_text(json_object *object, const char *key, const char *text, size_t bytes) {
    json_object *string = json_object_new_string_len(text, (int)bytes);
    return string && json_put(object, key, string);
}

// As in `parse`, errno alone tells that pieces have gone missing.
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

// ---- Streams

static bool fail_at(const json_stream *stream, int64_t line, const char *fault, osp_error *error) {
    if (fault == no_memory)
        return FAIL_MEMORY(error);
    if (ferror(stream->file))
        return FAIL_SYSTEM(error, "cannot read %s", stream->path);
    return FAIL(error, OSP_ERROR_INPUT, "%s: line %" PRId64 ": invalid JSON: %s", stream->path,
                line, fault);
}

static bool fail_expecting(json_stream *stream, const char *wanted, osp_error *error) {
    char fault[80];
    int c = json_stream_peek(stream);
    snprintf(fault, sizeof fault, "expected %s%s", wanted, c == EOF ? ", but the file ends" : "");
    return fail_at(stream, stream->line, usual_mistake(c) ? usual_mistake(c) : fault, error);
}

json_stream json_stream_begin(FILE *file, const char *path) {
    int first = getc_unlocked(file);
    // Nothing else in JSON starts with this byte, so what follows it need not be put back.
    if (first != 0xef || getc_unlocked(file) != 0xbb || getc_unlocked(file) != 0xbf)
        ungetc(first, file);
    return (json_stream){.file = file, .path = path, .line = 1};
}

void json_stream_end(json_stream *stream) {
    buffer_free(&stream->text);
    buffer_free(&stream->key);
}

static int take_after_space(json_stream *stream) {
    int c;
    while (is_space(c = getc_unlocked(stream->file)))
        stream->line += c == '\n';
    return c;
}

int json_stream_peek(json_stream *stream) {
    return ungetc(take_after_space(stream), stream->file);
}

static bool accept(json_stream *stream, char wanted) {
    int c = take_after_space(stream);
    if (c != wanted)
        ungetc(c, stream->file);
    return c == wanted;
}

bool json_stream_finish(json_stream *stream, osp_error *error) {
    return json_stream_peek(stream) == EOF || fail_expecting(stream, "the end of the file", error);
}

bool json_stream_item(json_stream *stream, json_walk *walk, osp_error *error) {
    bool object = walk->bracket == '{', first = !walk->begun;
    walk->begun = true;
    if (first && !accept(stream, walk->bracket))
        return fail_expecting(stream, object ? "an object" : "an array", error);
    if ((walk->done = accept(stream, object ? '}' : ']')))
        return false;
    if (!first && !accept(stream, ','))
        return fail_expecting(stream, object ? "',' or '}'" : "',' or ']'", error);
    if (json_stream_peek(stream) == (object ? '}' : ']'))
        return fail_at(stream, stream->line, JSON_LAST_COMMA, error);
    return !object || (json_stream_string(stream, &stream->key, error) &&
                       (accept(stream, ':') || fail_expecting(stream, "':'", error)));
}

bool json_stream_key_is(const json_stream *stream, const char *name) {
    return !strcmp(buffer_text(&stream->key), name);
}

// Copies up to the closing quote, a raw line break, the end of the file or the limit, and says
// whether it was the quote.
static bool copy_string(json_stream *stream, size_t limit_bytes) {
    bool escaped = false;
    while (stream->text.size <= limit_bytes) {
        int c = getc_unlocked(stream->file);
        if (c == EOF || c == '\n')
            break;
        buffer_append_byte(&stream->text, (char)c);
        if (c == '"' && !escaped)
            return true;
        escaped = c == '\\' && !escaped;
    }
    return false;
}

// Finds the end of a value by its brackets and quotes. Returns NULL, or what is wrong.
static const char *copy_value(json_stream *stream, size_t limit_bytes) {
    int depth = 0;
    for (int c = take_after_space(stream);; c = getc_unlocked(stream->file)) {
        if (!depth && (c == EOF || c == ',' || c == ']' || c == '}' || is_space(c))) {
            ungetc(c, stream->file);
            return stream->text.size ? NULL : "expected a value";
        }
        if (c == EOF)
            return "the file ends inside a value";
        buffer_append_byte(&stream->text, (char)c);
        stream->line += c == '\n';
        depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        if (depth > JSON_DEPTH_LIMIT)
            return "nesting too deep";
        if (c == '"' && !copy_string(stream, limit_bytes))
            return "a string is not closed";
        if (stream->text.size > limit_bytes || (!depth && (c == '"' || c == ']' || c == '}')))
            return NULL;
    }
}

static bool parse_text(json_stream *stream, json_object **value, osp_error *error) {
    const buffer *text = &stream->text;
    if (json_tree_bytes(text->data, text->size) > JSON_TREE_LIMIT_BYTES)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "%s: line %" PRId64
                    ": a value has so many parts that it would take more than %s",
                    stream->path, stream->line, size_format(JSON_TREE_LIMIT_BYTES).text);
    size_t offset;
    const char *fault = parse(text->data, text->size, value, &offset);
    if (!fault)
        return true;
    int64_t line = stream->line - count_newlines(text->data + offset, text->size - offset);
    return fail_at(stream, line, fault, error);
}

bool json_stream_value(json_stream *stream, int64_t limit_bytes, json_object **value,
                       osp_error *error) {
    buffer_truncate(&stream->text, 0);
    const char *fault = copy_value(stream, (size_t)limit_bytes);
    if (!buffer_check(&stream->text, error))
        return false;
    if (stream->text.size > (size_t)limit_bytes)
        return FAIL(error, OSP_ERROR_INPUT, "%s: line %" PRId64 ": a value is longer than %s",
                    stream->path, stream->line, size_format(limit_bytes).text);
    // The parser finds a missing quote or bracket nearer to where it is missing.
    if (value && stream->text.size && !parse_text(stream, value, error))
        return false;
    return !fault || fail_at(stream, stream->line, fault, error);
}

bool json_stream_string(json_stream *stream, buffer *string, osp_error *error) {
    if (json_stream_peek(stream) != '"')
        return fail_expecting(stream, "a string", error);
    if (!json_stream_value(stream, JSON_VALUE_LIMIT_BYTES, NULL, error))
        return false;
    const char *inside = stream->text.data + 1;
    size_t bytes = stream->text.size - 2;
    json_object *value = NULL;
    if (memchr(inside, '\\', bytes) || utf8_valid_bytes(inside, bytes) < bytes) {
        if (!parse_text(stream, &value, error))
            return false;
        inside = json_object_get_string(value);
        bytes = (size_t)json_object_get_string_len(value);
    }
    buffer_truncate(string, 0);
    buffer_append(string, inside, bytes);
    json_object_put(value);
    return buffer_check(string, error);
}

static bool skip(json_stream *stream, int depth, osp_error *error) {
    json_walk walk = {.bracket = (char)json_stream_peek(stream)};
    if (walk.bracket != '{' && walk.bracket != '[')
        return json_stream_value(stream, JSON_VALUE_LIMIT_BYTES, NULL, error);
    if (depth == JSON_DEPTH_LIMIT)
        return fail_at(stream, stream->line, "nesting too deep", error);
    while (json_stream_item(stream, &walk, error) && skip(stream, depth + 1, error))
        continue;
    return walk.done;
}

bool json_stream_skip(json_stream *stream, osp_error *error) {
    return skip(stream, 0, error);
}

bool json_read_file(const char *path, json_object **object, osp_error *error) {
    *object = NULL;
    FILE *file = model_file_open(path, NULL, error);
    if (!file)
        return false;
    json_stream stream = json_stream_begin(file, path);
    bool ok = (json_stream_peek(&stream) == '{' || fail_expecting(&stream, "an object", error)) &&
              json_stream_value(&stream, JSON_VALUE_LIMIT_BYTES, object, error) &&
              json_stream_finish(&stream, error);
    json_stream_end(&stream);
    fclose(file);
    if (!ok) {
        json_object_put(*object);
        *object = NULL;
    }
    return ok;
}
