// Walking a JSON file that is too large to parse whole.
#include "base/json_parser.h"
#include "base/model_file.h"
#include "base/sizes.h"
#include "base/utf8.h"

#include <inttypes.h>
#include <string.h>

static bool fail_at(const json_stream *stream, int64_t line, const char *fault, osp_error *error) {
    if (fault == json_no_memory)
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
    const char *fault = json_try_parse(text->data, text->size, value, &offset);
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
