// One GGUF file. It begins with "GGUF", a version, and the counts of its tensors and its keys. Each
// key with its value follows, then each tensor's description, then padding, then the data.
#pragma once

#include "formats/gguf.h"
#include "formats/weight_file.h"

#include <sys/stat.h>

// In place of "GGUF", so that no other program takes a header for a model. It is our version 1.
#define HEADER_MAGIC "OSH1"

enum {
    GGUF_HEADER_LIMIT_BYTES = 128 << 20, // all that precedes the data
    GGUF_WORD_LIMIT_BYTES = 64 << 10,    // a key, a tensor's name, or a text in a list
};

struct gguf_file {
    path_text path;
    weight_file file;
    struct stat status; // before anything was read
    bool is_header;
    json_object *metadata;
    json_object *list_offsets; // by key
    int64_t memory_bytes, alignment_bytes;
    int64_t tensor_count, tensors_offset;
    int part, parts; // from 1
    int64_t tensors_in_all_parts;
};

// ---- cursor.c: reads the header through a window, which leaves nothing in the page cache.

typedef struct {
    const weight_file *file;
    int64_t position;
    uint8_t *window;
    int64_t window_offset, window_bytes;
} gguf_cursor;

void cursor_close(gguf_cursor *self);
bool cursor_skip(gguf_cursor *self, uint64_t bytes, osp_error *error);
// Lends the next bytes, at most GGUF_WORD_LIMIT_BYTES, until the next call.
bool cursor_take(gguf_cursor *self, int64_t bytes, const uint8_t **data, osp_error *error);
bool cursor_number(gguf_cursor *self, int bytes, uint64_t *value, osp_error *error);
// A length, and so many bytes. `what` is for the message if they are too many.
bool cursor_word(gguf_cursor *self, const char *what, const char **text, size_t *bytes,
                 osp_error *error);

// Sets "PATH is damaged: CAUSE".
PRINTF_LIKE(3) void gguf_set_damaged(const char *path, osp_error *error, const char *cause, ...);
#define FAIL_DAMAGED(...) (gguf_set_damaged(__VA_ARGS__), false)

// ---- metadata.c

// This file alone, whichever part it is. Messages call it `name`.
gguf_file *gguf_open_alone(const char *path, const char *name, osp_error *error);

// ---- parts.c

// Part `number` of the set that `known` belongs to.
gguf_file *gguf_open_part(const gguf_file *known, int number, osp_error *error);

// ---- tensors.c

bool gguf_read_tensors(const gguf_file *self, tensor_list *list, osp_error *error);
