// AdamW's state for tensors that the caller holds.
//
// A flat tensor is cut into rows. Its state is one tensor of the store, whose row holds that row's
// first moments, second moments and master weights side by side, so one transfer moves them all.
#pragma once

#include "base/buffer.h"
#include "io/files.h"
#include "store/store.h"

// Long enough to stream from RAM. Such a row is whole disk blocks, so a tile may start at any row.
enum { ROW_ELEMENTS = 4096 };
enum { FIRST_MOMENT, SECOND_MOMENT, MASTER_WEIGHTS, STATE_PARTS };

typedef struct {
    int64_t elements, columns; // the last row may be short
    dtype type;
    tensor state;
} flat_tensor;

struct osp_optimizer {
    io_queue *io;
    backend *device;
    store *store;
    path_text folder;
    int64_t budget_bytes, standing_bytes;
    buffer tensors; // of flat_tensor
    plan plan;
    arena window;      // STATE_PARTS runs of f32, each as long as a tile
    osp_error failure; // once the state is torn or lost
};

// An f32 tensor is its own master.
static inline int state_parts(dtype type) {
    return type == DTYPE_F32 ? MASTER_WEIGHTS : STATE_PARTS;
}

static inline dtype dtype_of(osp_type type) {
    return type == OSP_F32 ? DTYPE_F32 : type == OSP_BF16 ? DTYPE_BF16 : DTYPE_F16;
}

static inline int64_t tensor_count(const osp_optimizer *self) {
    return BUFFER_COUNT(&self->tensors, flat_tensor);
}

static inline flat_tensor *tensor_at(const osp_optimizer *self, size_t index) {
    return &BUFFER_ITEMS(&self->tensors, flat_tensor)[index];
}

// Zero, or "", for a default.
typedef struct {
    int64_t budget_bytes, threads;
    const char *folder;
    int ranks_on_host;
} optimizer_settings;

osp_optimizer *optimizer_open(optimizer_settings given, const osp_observer *observer,
                              const io_calls *calls, osp_error *error);
bool optimizer_is_usable(const osp_optimizer *self, osp_error *error);
