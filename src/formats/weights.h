// Where each tensor of a model lies on disk. Only the files' headers are read.
#pragma once

#include "base/buffer.h"
#include "formats/gguf.h"
#include "formats/tensor.h"

#include <sys/stat.h>

typedef struct weights weights;

// Takes model.safetensors, its shards, pytorch_model.bin or its shards, in that order. A folder
// that holds no weights of any kind gives an index of no files.
weights *weights_open_folder(const char *folder, osp_error *error);
// The same for one file of the folder, which may be an index of shards.
weights *weights_open_named(const char *folder, const char *name, osp_error *error);
// One safetensors file, or a torch.save file if its name ends in ".bin".
weights *weights_open_file(const char *path, osp_error *error);
// All parts of a GGUF model. Tensors keep llama.cpp's names, and have PyTorch's order of
// dimensions. A type that is not in `dtypes` is refused here, by its name.
weights *weights_open_gguf(const gguf_file *first, osp_error *error);
void weights_close(weights *index);
int64_t weights_memory_bytes(const weights *index);

int weights_file_count(const weights *index);
const char *weights_file_path(const weights *index, int file);
const struct stat *weights_file_status(const weights *index,
                                       int file); // before its header was read

// All tensors, in no useful order.
int64_t weights_count(const weights *index);
const stored_tensor *weights_at(const weights *index, int64_t position);

// Lookups take transformers' name. Without an exact match they ignore leading wrappers on both
// sides, such as "model.", "transformer.", "module." and "base_model.", but never choose between
// two.
bool weights_has(const weights *index, const char *name);
const stored_tensor *weights_first(const weights *index, const char *name); // unchecked; or NULL
// A contiguous tensor of exactly this form. A type of DTYPE_UNKNOWN stands for any compute type.
const stored_tensor *weights_find_form(const weights *index, const tensor_form *form,
                                       osp_error *error);

void weights_mark_used(weights *index, const stored_tensor *tensor);
// Marks the tensors whose names fit an fnmatch pattern, and returns how many they are.
int64_t weights_mark_matching(weights *index, const char *pattern);

typedef struct {
    char text[640];
} tensor_names;

// "a, b and 7 more" for the tensors that were not marked; empty if there are none.
tensor_names weights_unused(const weights *index);
