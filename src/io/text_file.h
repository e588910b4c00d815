// A user's text file, or standard input, as a stream in which every line ends with '\n' and there
// is no byte order mark. Well-known binary formats are refused by name. What has been read is
// dropped from the page cache.
#pragma once

#include "base/error.h"

#include <stdio.h>

enum { TEXT_FILE_HEAD_BYTES = 16 * 1024 };

typedef struct {
    FILE *stream; // refers to this struct, which must not move
    const char *name;
    char head[TEXT_FILE_HEAD_BYTES + 1]; // how the stream begins, with a NUL after it
    int64_t read_bytes, total_bytes;     // the total is 0 when unknown
    // Private.
    int descriptor;
    size_t head_bytes, head_given_bytes;
    int64_t dropped_bytes;
    bool after_return;
} text_file;

// "-" is standard input. The path is borrowed. Close the file even if opening it failed.
bool text_file_open(text_file *self, const char *path, osp_error *error);
void text_file_close(text_file *self);
