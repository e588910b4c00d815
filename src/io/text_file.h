// A user's text file, or standard input, as a stream in which every line ends with '\n' and there
// is no byte order mark. gzip and zstd are unpacked, and other well-known binary formats are
// refused by name. What has been read is dropped from the page cache.
#pragma once

#include "io/decompressor.h"

#include <stdio.h>

enum { TEXT_FILE_HEAD_BYTES = 16 * 1024 };

typedef struct {
    FILE *stream;      // refers to this struct, which must not move
    osp_error failure; // once the stream has one; it does not name the file
    const char *name;
    char head[TEXT_FILE_HEAD_BYTES + 1]; // how the stream begins, with a NUL after it
    int64_t read_bytes;                  // of the file itself
    bool is_table;                       // it was refused as Parquet or Arrow, and can be reopened
    // Private.
    int descriptor;
    size_t head_bytes, head_given_bytes;
    int64_t dropped_bytes;
    bool after_return, is_regular, ended;
    decompressor *unpacker; // or NULL
    char packed[TEXT_FILE_HEAD_BYTES];
    byte_window input; // of `packed`
} text_file;

// "-" is standard input. The path is borrowed. Unpacking may take `limit_bytes` of memory. Close
// the file even if opening it failed.
bool text_file_open(text_file *self, const char *path, int64_t limit_bytes, osp_error *error);
void text_file_close(text_file *self);
// What unpacking has needed, beside this struct.
int64_t text_file_memory_bytes(const text_file *self);
// Damage shows as nonsense before a checksum reveals it. So after nonsense, this reads a compressed
// file some way further, and sets `failure` if it finds damage.
void text_file_seek_damage(text_file *self);
