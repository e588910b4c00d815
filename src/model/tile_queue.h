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
} tile_queue;

static inline void tile_queue_begin(tile_queue *self) {
    self->count = self->streamed = 0;
}

// The share of y = x W' that falls to a tile's first rows, which `span` places in W. It is added to
// y if `accumulate`.
void tile_queue_add(pass *p, tile_queue *self, parameter *weight, int64_t tile, portion span,
                    matrix y, bool accumulate, matrix x);
void tile_queue_finish(pass *p, tile_queue *self);
