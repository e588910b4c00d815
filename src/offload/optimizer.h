// AdamW's state, as flat f32 arrays of a heap: two or three for each tensor.
#pragma once

#include "base/buffer.h"
#include "offload/heap.h"

typedef struct {
    int64_t elements;
    dtype type;
    bool started; // by a first step or a load
    osp_array *state[STATE_PARTS];
} flat_tensor;

struct osp_optimizer {
    osp_heap *heap;
    buffer tensors;    // of flat_tensor
    osp_error failure; // once the state is torn
};

static inline int64_t tensor_count(const osp_optimizer *self) {
    return BUFFER_COUNT(&self->tensors, flat_tensor);
}

static inline flat_tensor *tensor_at(const osp_optimizer *self, size_t index) {
    return &BUFFER_ITEMS(&self->tensors, flat_tensor)[index];
}

bool optimizer_is_usable(const osp_optimizer *self, osp_error *error);
