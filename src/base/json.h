// JSON through json-c. A small file is read whole; a large one is walked, and json-c sees one
// value at a time. Errors name the file and the line. A byte order mark is skipped.
#pragma once

#include "base/buffer.h"

#include <json.h>
#include <stdio.h>

enum {
    JSON_DEPTH_LIMIT = 64,
    JSON_VALUE_LIMIT_BYTES = 1 << 20, // of the text of a string, or of a file that is read whole
    JSON_TREE_LIMIT_BYTES = 2 << 20,  // json_tree_bytes of a value that a stream parses
};

#define JSON_LAST_COMMA "a comma follows the last item"

// Upper bounds on what json-c takes, with malloc's overhead and a table's old copy as it grows.
enum {
    JSON_OBJECT_BYTES = 1024,
    JSON_ARRAY_BYTES = 448,
    JSON_ITEM_BYTES = 128,
    JSON_KEY_BYTES = 256
};

// An upper bound on the tree of a text, its strings aside. It can be 400 times the text's length.
int64_t json_tree_bytes(const char *text, size_t bytes);
// Strict JSON in valid UTF-8; NaN and Infinity pass, as in Python. A null gives *value = NULL.
bool json_parse(const char *text, size_t bytes, json_object **value, osp_error *error);
// The same, but every number prints again as it is written. An integer that json-c would change,
// such as -0 or one of 30 digits, becomes a double that keeps its text.
bool json_parse_exactly(const char *text, size_t bytes, json_object **value, osp_error *error);
// Whether the value is a number that was written as an integer.
bool json_is_integer(json_object *value);
bool json_is_nan(json_object *value);
// A file that holds one object, such as config.json.
bool json_read_file(const char *path, json_object **object, osp_error *error);

// Each takes over `value`, for which NULL is a JSON null. False when memory ran out, now or in
// making the container, which is then NULL.
bool json_put(json_object *object, const char *key, json_object *value);
bool json_push(json_object *array, json_object *value);
// For a value that was just made, for which NULL too means that memory ran out.
bool json_put_new(json_object *object, const char *key, json_object *value);
bool json_put_text(json_object *object, const char *key, const char *text, size_t bytes);

// The style of the files that transformers and PEFT write.
#define JSON_INDENTED                                                                              \
    (JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE)
// In a JSON_C_TO_STRING_ style. As value or as result, NULL means that memory ran out.
const char *json_text(json_object *value, int style); // owned by the value
void json_append(buffer *text, json_object *value, int style);

typedef struct {
    FILE *file;       // borrowed
    const char *path; // borrowed, for messages
    int64_t line;
    buffer text; // of the latest value
    buffer key;  // the latest, unescaped
} json_stream;

json_stream json_stream_begin(FILE *file, const char *path);
void json_stream_end(json_stream *stream);
// The next character after white space, or EOF; it is not consumed.
int json_stream_peek(json_stream *stream);
// Checks that nothing but white space is left.
bool json_stream_finish(json_stream *stream, osp_error *error);

// A walk over an array or an object:
//
//     json_walk walk = {.bracket = '{'};
//     while (json_stream_item(stream, &walk, error) && read_one_value(stream, error))
//         continue;
//     return walk.done;
typedef struct {
    char bracket;
    bool begun, done;
} json_walk;

// Moves to the next value, past its key if it has one. False after the last, and on a failure.
bool json_stream_item(json_stream *stream, json_walk *walk, osp_error *error);
bool json_stream_key_is(const json_stream *stream, const char *name);

// Skips a value of any length, in little memory.
bool json_stream_skip(json_stream *stream, osp_error *error);
// Replaces `string` with the next string, unescaped.
bool json_stream_string(json_stream *stream, buffer *string, osp_error *error);
// Reads a value whose text is at most `limit_bytes` long into stream->text, and parses it unless
// `value` is NULL.
bool json_stream_value(json_stream *stream, int64_t limit_bytes, json_object **value,
                       osp_error *error);
