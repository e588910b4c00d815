// One tile seldom has work for many cores. So products wait here, with the tiles that they hold,
// until the threads can share many at once. No result may be read before tile_queue_finish.
#pragma once

#include "model/pass.h"

typedef struct tile_queue {
    weight_product products[GROUP_LIMIT];
    parameter *weights[GROUP_LIMIT];
    int64_t tiles[GROUP_LIMIT];
    int count;
    int streamed; // of those, the tiles that the disk has to work for
    bool is_full; // with the next product
} tile_queue;

static inline void tile_queue_begin(tile_queue *self) {
    self->count = self->streamed = 0;
}

// The share of y = x W' that falls to a tile's first rows, which `span` places in W. It is added to
// y if `accumulate`.
void tile_queue_add(pass *p, tile_queue *self, parameter *weight, int64_t tile, portion span,
                    matrix y, bool accumulate, matrix x);
// A tile's share of dx = dy W, which is added to dx if `accumulate`. A weight's tiles come in
// order.
void tile_queue_add_backward(pass *p, tile_queue *self, parameter *weight, int64_t tile, matrix dx,
                             bool accumulate, matrix dy);
void tile_queue_finish(pass *p, tile_queue *self);

// Those two products, for a tile that starts at `row` of its weight or expert.
weight_product output_product(const parameter *weight, weight_view w, int64_t row, matrix y,
                              bool accumulate, matrix x);
weight_product input_gradient_product(const parameter *weight, weight_view w, int64_t row,
                                      matrix dx, bool accumulate, matrix dy);
