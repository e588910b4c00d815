// gzip and zstd streams, of any number of members or frames. The caller moves the bytes.
#pragma once

#include "base/error.h"

typedef enum { COMPRESSION_NONE, COMPRESSION_GZIP, COMPRESSION_ZSTD } compression;

enum { COMPRESSION_MAGIC_BYTES = 4 };

compression compression_of(const char *start, size_t bytes);
// The length of the name's last suffix if that is one of theirs, such as ".gz"; otherwise 0.
size_t compression_suffix_bytes(const char *path);

typedef struct decompressor decompressor;

typedef struct {
    char *data;
    size_t bytes, used_bytes;
} byte_window;

// A stream that needs more than `limit_bytes` of memory is an OSP_ERROR_BUDGET.
decompressor *decompressor_open(compression kind, int64_t limit_bytes, osp_error *error);
void decompressor_close(decompressor *self); // NULL is allowed

// Advances one window or both, unless it needs more input.
bool decompressor_run(decompressor *self, byte_window *input, byte_window *output,
                      osp_error *error);
// Once there is no more input or output: fails if a member has begun and not ended.
bool decompressor_finish(const decompressor *self, osp_error *error);
// The most that it has needed, which a stream chooses; also after that was refused.
int64_t decompressor_memory_bytes(const decompressor *self);
