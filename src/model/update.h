// The optimizer's deferred update.
//
// Clipping needs every gradient before any update. So a step only stores its gradients, and each
// tile is updated when it is next used, while the disk's work on it hides behind that pass.
#pragma once

#include "model/pass.h"

static inline bool awaits_update(const model *owner, const parameter *self) {
    return owner->update_pending && self->trainable;
}

// Does nothing to a tile that has had it. A parameter's tiles come in order.
void apply_update(pass *p, parameter *self, int64_t index);
// Whether that would read from the disk.
bool update_uses_disk(const pass *p, const parameter *self, int64_t index);
// Once every tile has had it.
void finish_update(model *self);
// The current value of some rows of a table, listed in rising order, in the table buffers.
matrix current_rows(pass *p, parameter *self, const int32_t *rows, int64_t count);

// The pass, on the device that has a tile's optimizer state, until store_leave_host. That state is
// six times the size of the weights, so it is they that travel.
pass enter_state(const pass *p, const parameter *self, int64_t index);
// A tile of the parameter's own value, in fp32.
master master_acquire(pass *p, parameter *self, int64_t index, tile_access access);
void master_release(pass *p, parameter *self, int64_t index);
