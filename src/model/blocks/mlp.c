#include "model/blocks/mlp.h"

mlp add_mlp(builder *parts, const mlp_design *design) {
    const int64_t width = parts->shape->width, inner = design->inner_width;
    mlp self = {.design = *design};
    self.inputs =
        add_joined_projection(parts, design->names.inputs, width, (int64_t[]){inner, inner},
                              design->gated ? 2 : 1, design->biased);
    self.down = add_projection(parts, design->names.down, inner, width, design->biased);
    return self;
}

mlp_buffers mlp_carve(const mlp *self, block_room *room) {
    const int64_t inner = self->design.inner_width;
    mlp_buffers own;
    own.projected = room_saved(room, room->compute, self->inputs.outputs);
    own.activated = room_scratch(room, room->compute, inner);
    own.sums = room_scratch(
        room, DTYPE_F32,
        max64(joined_sum_columns(room->model, &self->inputs), room->training ? inner : 0));
    return own;
}

void mlp_forward(pass *p, const mlp *self, mlp_buffers own, matrix y, matrix x) {
    project_joined(p, &self->inputs, own.projected, x, own.sums.data);
    if (!y.columns)
        return;
    OP(p, activate, self->design.function, own.activated, own.projected);
    project(p, self->down, y, own.activated);
}

// The gradient of `projected` takes its place.
void mlp_backward_from(pass *p, const mlp *self, mlp_buffers own, matrix dy) {
    matrix d_activated = per_token(p, own.sums.data, DTYPE_F32, own.activated.columns);
    OP(p, activate, self->design.function, own.activated, own.projected);
    project_backward(p, self->down, d_activated, false, dy, own.activated);
    OP(p, activate_backward, self->design.function, own.projected, d_activated, own.projected);
}

void mlp_backward_to(pass *p, const mlp *self, mlp_buffers own, matrix dx, matrix x) {
    project_joined_backward(p, &self->inputs, dx, own.projected, x);
}

// ---- As a block of its own

typedef struct {
    block base;
    mlp mlp;
} mlp_block;

static const mlp *mlp_of(const block *base) {
    return &((const mlp_block *)base)->mlp;
}

static void declare(block *base, builder *parts, const void *design) {
    ((mlp_block *)base)->mlp = add_mlp(parts, design);
}

static void carve(const block *base, block_room *room) {
    mlp_carve(mlp_of(base), room);
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    mlp_forward(p, mlp_of(base), mlp_carve(mlp_of(base), &room), y, x);
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const mlp_buffers own = mlp_carve(mlp_of(base), &room);
    const matrix x = dy; // which is used up first
    mlp_backward_from(p, mlp_of(base), own, dy);
    block_input(p, base, &room, x);
    mlp_backward_to(p, mlp_of(base), own, dx, x);
}

const block_kind mlp_kind = {.bytes = sizeof(mlp_block),
                             .declare = declare,
                             .carve = carve,
                             .token_weights = all_block_weights,
                             .forward = forward,
                             .backward = backward};
