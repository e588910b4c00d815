// Writes a new file front to back, behind the caller and past the page cache.
#pragma once

#include "io/io.h"

typedef struct io_writer io_writer;

// Reserves `file_bytes`, which finds a full disk early and lets the writes overlap on more file
// systems. Maps `memory_bytes` of buffers, 16 KiB at least; 8 MiB keep a fast disk busy.
io_writer *io_writer_open(io_queue *queue, const char *path, int64_t file_bytes,
                          int64_t memory_bytes, osp_error *error);
// Any length, from any address. After a failure the writer can only be closed.
bool io_writer_append(io_writer *writer, const void *data, int64_t bytes, osp_error *error);
// Returns once the disk holds everything.
bool io_writer_finish(io_writer *writer, osp_error *error);
// Removes the file unless it was finished.
void io_writer_close(io_writer *writer);
