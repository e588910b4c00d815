#include "model/tile_queue.h"

#include "model/parallelism.h"
#include "model/update.h"
#include "model/weights.h"

enum { MANY_ROWS = 16 }; // for each thread: they take longer to multiply than a tile to read

void tile_queue_finish(pass *p, tile_queue *self) {
    if (self->count)
        OP(p, matmul_group, self->products, self->count);
    for (int i = 0; i < self->count; i++)
        weight_release(p, self->weights[i], self->tiles[i]);
    tile_queue_begin(self);
}

// One tile is enough for a GPU.
static bool may_wait(const pass *p) {
    return is_running(p) && !p->model->device->gpu && !p->space->parallelism->lends_one_tile;
}

// While a streamed tile waits, nothing is read into its slot. So where the disk is the bound, only
// as many wait as the threads need.
static void count_streamed(const pass *p, tile_queue *self, const tensor *value, bool disk_bound) {
    const int64_t needed = disk_bound ? divide_up(p->model->device->threads, 2) : GROUP_LIMIT;
    if (++self->streamed >= min64(store_hold_limit(p->store, value->kind), needed))
        self->is_full = true;
}

// Trained state moves beside the products, which must not be put off until that is over.
static weight_view acquire(pass *p, tile_queue *self, parameter *weight, int64_t tile, int64_t rows,
                           bool moves_state) {
    const tensor *value = multiplied_tensor(p->model, weight);
    if (!may_wait(p) || !store_has_arrived(p->store, value, tile))
        tile_queue_finish(p, self);
    self->is_full = !may_wait(p) || self->count + 1 == GROUP_LIMIT;
    if (may_wait(p) && (moves_state || store_tier(p->store, value, tile) == TIER_DISK))
        count_streamed(p, self, value, moves_state || rows / p->model->device->threads < MANY_ROWS);
    self->weights[self->count] = weight;
    self->tiles[self->count] = tile;
    return weight_acquire(p, weight, tile);
}

static void push(pass *p, tile_queue *self, weight_product product) {
    self->products[self->count++] = product;
    if (self->is_full)
        tile_queue_finish(p, self);
}

void tile_queue_add(pass *p, tile_queue *self, parameter *weight, int64_t tile, portion span,
                    matrix y, bool accumulate, matrix x) {
    const bool updates = may_wait(p) && update_uses_disk(p, weight, tile);
    weight_view w = acquire(p, self, weight, tile, x.rows, updates);
    w.codes.rows = span.count;
    push(p, self, output_product(weight, w, span.first, y, accumulate, x));
}

void tile_queue_add_backward(pass *p, tile_queue *self, parameter *weight, int64_t tile, matrix dx,
                             bool accumulate, matrix dy) {
    const bool spills = may_wait(p) && weight->trainable &&
                        store_tier(p->store, gradient_sums(p, weight), tile) == TIER_DISK;
    const weight_view w = acquire(p, self, weight, tile, dy.rows, spills);
    const int64_t row = weight_tile_span(p->model, weight, tile).first;
    push(p, self, input_gradient_product(weight, w, row, dx, accumulate, dy));
}

static unsigned accumulating(bool accumulate) {
    return accumulate ? MATMUL_ACCUMULATE : 0;
}

weight_product output_product(const parameter *weight, weight_view w, int64_t row, matrix y,
                              bool accumulate, matrix x) {
    if (rows_are_inputs(weight))
        return (weight_product){y, matrix_columns(x, row, w.codes.rows), w,
                                accumulating(accumulate)};
    return (weight_product){matrix_columns(y, row, w.codes.rows), x, w,
                            MATMUL_TRANSPOSE_B | accumulating(accumulate)};
}

weight_product input_gradient_product(const parameter *weight, weight_view w, int64_t row,
                                      matrix dx, bool accumulate, matrix dy) {
    if (rows_are_inputs(weight))
        return (weight_product){matrix_columns(dx, row, w.codes.rows), dy, w,
                                MATMUL_TRANSPOSE_B | accumulating(accumulate)};
    return (weight_product){dx, matrix_columns(dy, row, w.codes.rows), w,
                            accumulating(accumulate || row)};
}
