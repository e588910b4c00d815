// JSON through json-c. A small file is read whole; a large one is walked, and json-c sees one
// value at a time. Errors name the file and the line. A byte order mark is skipped.
#pragma once

#include "base/buffer.h"

#include <json.h>
#include <stdio.h>

enum { JSON_DEPTH_LIMIT = 64, JSON_STRING_LIMIT_BYTES = 8 << 20 };

// Strict JSON in valid UTF-8; NaN and Infinity pass, as in Python. A null gives *value = NULL.
bool json_parse(const char *text, size_t bytes, json_object **value, osp_error *error);
// A file that holds one object, such as config.json.
bool json_read_file(const char *path, int64_t limit_bytes, json_object **object, osp_error *error);
// In a JSON_C_TO_STRING_ style. As value or as result, NULL means that memory ran out.
const char *json_text(json_object *value, int style); // owned by the value
void json_append(buffer *text, json_object *value, int style);

typedef struct {
    FILE *file;       // borrowed
    const char *path; // borrowed, for messages
    int64_t line;
    bool fresh;  // a bracket was just opened, so no comma comes before the next item
    buffer text; // of the latest value or key
} json_stream;

json_stream json_stream_begin(FILE *file, const char *path);
void json_stream_end(json_stream *stream);
// The next character after white space, or EOF; it is not consumed.
int json_stream_peek(json_stream *stream);
// Consumes '{' or '['.
bool json_stream_enter(json_stream *stream, char bracket, osp_error *error);
// Moves to the next item, or consumes the `closing` bracket and sets *more to false.
bool json_stream_next(json_stream *stream, char closing, bool *more, osp_error *error);
// Replaces `string` with the next string, unescaped; json_stream_key also consumes the colon.
bool json_stream_string(json_stream *stream, buffer *string, osp_error *error);
bool json_stream_key(json_stream *stream, buffer *key, osp_error *error);
// Reads a value whose text is at most `limit_bytes` long into stream->text, and parses it unless
// `value` is NULL.
bool json_stream_value(json_stream *stream, int64_t limit_bytes, json_object **value,
                       osp_error *error);
