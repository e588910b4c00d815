// f(x) = down(activation(gate(x)) * up(x)), or without a gate, down(activation(up(x)))
#pragma once

#include "model/blocks/block.h"

typedef struct {
    const char *inputs[2]; // gate and up; or one that gives both, or only up
    const char *down;
} mlp_names;

typedef struct {
    mlp_names names;
    int64_t inner_width;
    activation function;
    bool gated, biased;
} mlp_design;

extern const block_kind mlp_kind;

// ---- The same as a part of another kind of block ----

typedef struct {
    mlp_design design;
    joined_projection inputs;
    projection down;
} mlp;

typedef struct {
    matrix projected; // saved: [gate | up]
    matrix activated; // which is cheaper to compute again than to save
    matrix sums;      // f32: of the input projections, and then the gradient of `activated`
} mlp_buffers;

mlp add_mlp(builder *parts, const mlp_design *design);
mlp_buffers mlp_carve(const mlp *self, block_room *room);
// y is f32. Without one, it only fills in what it saves.
void mlp_forward(pass *p, const mlp *self, mlp_buffers own, matrix y, matrix x);
// The backward pass has two halves, so that x can take the place of dy in between.
void mlp_backward_from(pass *p, const mlp *self, mlp_buffers own, matrix dy);
void mlp_backward_to(pass *p, const mlp *self, mlp_buffers own, matrix dx, matrix x);
