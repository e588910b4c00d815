// Between the index of weights and the readers of each file format.
#pragma once

#include "base/buffer.h"
#include "formats/tensor.h"

#include <stdio.h>

typedef struct {
    FILE *stream;
    const char *path;
    int64_t bytes;
} weight_file;

// What the readers fill. `names` has each tensor's name, and then its layout if it has one.
typedef struct {
    buffer tensors; // stored_tensor, with no name and no file yet
    buffer names;   // each ended by a NUL
} tensor_list;

// Refuses more tensors than a model may have.
bool tensor_count_check(const char *path, int64_t count, osp_error *error);
// Refuses a tensor that lies past the end of the file, and a list that grows past its limits.
bool tensor_list_add(tensor_list *list, const weight_file *file, const char *name,
                     size_t name_bytes, stored_tensor tensor, osp_error *error);
// Fails unless the file has `needed_bytes`.
bool weight_file_holds(const weight_file *file, int64_t needed_bytes, osp_error *error);
// Whether that is how reading the file at `path` failed.
bool weight_file_ran_out(const char *path, const osp_error *error);
bool weight_file_seek(const weight_file *file, int64_t offset, osp_error *error);
bool weight_file_read(const weight_file *file, int64_t offset, void *data, size_t bytes,
                      osp_error *error);

bool safetensors_read(const weight_file *file, tensor_list *list, osp_error *error);
bool torch_file_read(const weight_file *file, tensor_list *list, osp_error *error);

static inline uint64_t little_endian(const uint8_t *data, int bytes) {
    uint64_t value = 0;
    while (bytes--)
        value = value << 8 | data[bytes];
    return value;
}
