// Tensors that no pass uses, and that an export copies from their files: the towers of a multimodal
// model, draft layers, and what an adapter has for those towers.
#pragma once

#include "base/buffer.h"
#include "formats/tensor.h"
#include "model/model.h"

typedef struct kept_tensor {
    stored_tensor stored; // its name and layout are in `text`
    io_file *file;
    char *text;
    const stored_scales
        *scales; // borrowed. With them, an export holds its values and not its codes
    // Of a model's tensor, after kept_pair: the adapter's value for it, and its LoRA factors.
    const struct kept_tensor *whole, *down, *up;
} kept_tensor;

// A list is a buffer of kept_tensor.
#define FOR_EACH_KEPT(each, list)                                                                  \
    for (kept_tensor * (each) = BUFFER_ITEMS(list, kept_tensor);                                   \
         (each) && (char *)(each) < (list)->data + (list)->size; (each)++)

// `name` is the tensor's in an export. Adds what the entry takes to *held_bytes. NULL on failure.
kept_tensor *kept_add(buffer *list, const stored_tensor *stored, io_file *file, const char *name,
                      int64_t *held_bytes, osp_error *error);
void kept_free(buffer *list);

// Fails unless a safetensors file can hold the tensor's bytes as they are.
bool kept_check_copyable(const kept_tensor *self, osp_error *error);
// Gives each of an adapter's tensors to the model's tensor that a merge folds it into. Fails on one
// that fits none.
bool kept_pair(buffer *of_model, const buffer *of_adapter, int rank, osp_error *error);

static inline const kept_tensor *kept_value(const kept_tensor *self) {
    return self->whole ? self->whole : self;
}

static inline int64_t kept_elements(const kept_tensor *self) {
    return self->stored.form.rows * self->stored.form.columns;
}
