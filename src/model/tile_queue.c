#include "model/tile_queue.h"

#include "model/parallelism.h"
#include "model/update.h"
#include "model/weights.h"

void tile_queue_finish(pass *p, tile_queue *self) {
    if (self->count)
        OP(p, matmul_group, self->products, self->count);
    for (int i = 0; i < self->count; i++)
        weight_release(p, self->weights[i], self->tiles[i]);
    tile_queue_begin(self);
}

// Tiles that add to the same outputs have to take turns, and one tile is enough for a GPU.
static bool may_wait(const pass *p, const parameter *weight) {
    return !rows_are_inputs(weight) && !p->model->device->gpu &&
           !p->space->parallelism->lends_one_tile;
}

// While a streamed tile waits, nothing is read into its slot.
static int64_t most_streamed(const pass *p, const tensor *value) {
    return min64(store_hold_limit(p->store, value->kind), divide_up(p->model->device->threads, 2));
}

void tile_queue_add(pass *p, tile_queue *self, parameter *weight, int64_t tile, portion span,
                    matrix y, bool accumulate, matrix x) {
    const tensor *value = multiplied_tensor(p->model, weight);
    const bool waits = is_running(p) && may_wait(p, weight);
    if (!waits || !store_has_arrived(p->store, value, tile))
        tile_queue_finish(p, self);
    const bool streamed = waits && (store_tier(p->store, value, tile) == TIER_DISK ||
                                    update_uses_disk(p, weight, tile));
    weight_view w = weight_acquire(p, weight, tile);
    w.codes.rows = span.count;
    const unsigned adding = accumulate ? MATMUL_ACCUMULATE : 0;
    self->products[self->count] =
        rows_are_inputs(weight)
            ? (weight_product){y, matrix_columns(x, span.first, span.count), w, adding}
            : (weight_product){matrix_columns(y, span.first, span.count), x, w,
                               MATMUL_TRANSPOSE_B | adding};
    self->weights[self->count] = weight;
    self->tiles[self->count++] = tile;
    if (!waits || self->count == GROUP_LIMIT ||
        (streamed && ++self->streamed >= most_streamed(p, value)))
        tile_queue_finish(p, self);
}
