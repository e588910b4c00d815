// Writes one safetensors file as a stream.
#pragma once

#include "formats/checksum.h"
#include "formats/tensor.h"
#include "io/io.h"

typedef struct safetensors_writer safetensors_writer;

// Writes straight to `path`, through `memory_bytes` of buffers. The forms are not kept.
safetensors_writer *safetensors_writer_open(io_queue *queue, const char *path,
                                            const tensor_form *tensors, int tensor_count,
                                            int64_t memory_bytes, osp_error *error);
// The tensors' bytes in the order declared, in pieces of any length.
bool safetensors_writer_append(safetensors_writer *writer, const void *data, int64_t bytes,
                               osp_error *error);
// Returns once the disk holds the file. `sum` may be NULL.
bool safetensors_writer_finish(safetensors_writer *writer, checksum *sum, osp_error *error);
// Removes the file unless it was finished.
void safetensors_writer_close(safetensors_writer *writer);
