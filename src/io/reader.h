// Reads a range of a file front to back, ahead of the caller and past the page cache.
#pragma once

#include "io/io.h"

typedef struct io_reader io_reader;

// The range need not be aligned. Maps `memory_bytes` of buffers, 16 KiB at least.
io_reader *io_reader_open(io_queue *queue, const char *path, int64_t offset, int64_t bytes,
                          int64_t memory_bytes, osp_error *error);
// The same over a file that is open already, and is borrowed.
io_reader *io_reader_over(io_queue *queue, io_file *file, int64_t offset, int64_t bytes,
                          int64_t memory_bytes, osp_error *error);
// Lends the next bytes, at most `limit_bytes`, until the next call. *bytes is 0 at the end.
// After a failure the reader can only be closed.
bool io_reader_borrow(io_reader *reader, int64_t limit_bytes, const void **data, int64_t *bytes,
                      osp_error *error);
// Copies the next `bytes`, which must lie in the range.
bool io_reader_read(io_reader *reader, void *data, int64_t bytes, osp_error *error);
void io_reader_close(io_reader *reader);
