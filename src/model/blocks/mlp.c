#include "model/blocks/mlp.h"

typedef struct {
    block base;
    mlp_design design;
    joined_projection inputs;
    projection down;
} mlp;

static void declare(block *base, builder *parts, const void *given) {
    mlp *self = (mlp *)base;
    const mlp_design *design = given;
    const int64_t width = parts->shape->width, inner = design->inner_width;
    self->design = *design;
    self->inputs =
        add_joined_projection(parts, design->names.inputs, width, (int64_t[]){inner, inner},
                              design->gated ? 2 : 1, design->biased);
    self->down = add_projection(parts, design->names.down, inner, width, design->biased);
}

typedef struct {
    matrix projected; // saved: [gate | up]
    matrix activated; // which is cheaper to compute again than to save
    matrix sums;      // f32: of the input projections, and then the gradient of `activated`
} buffers;

static buffers take_buffers(const mlp *self, block_room *room) {
    const int64_t inner = self->design.inner_width;
    buffers own;
    own.projected = room_saved(room, room->compute, self->inputs.outputs);
    own.activated = room_scratch(room, room->compute, inner);
    own.sums = room_scratch(
        room, DTYPE_F32,
        max64(joined_sum_columns(room->model, &self->inputs), room->training ? inner : 0));
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const mlp *)base, room);
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const mlp *self = (const mlp *)base;
    buffers own = take_buffers(self, &room);
    project_joined(p, &self->inputs, own.projected, x, own.sums.data);
    if (!y.columns)
        return;
    OP(p, activate, self->design.function, own.activated, own.projected);
    project(p, self->down, y, own.activated);
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const mlp *self = (const mlp *)base;
    buffers own = take_buffers(self, &room);
    matrix d_activated = per_token(p, own.sums.data, DTYPE_F32, own.activated.columns);
    OP(p, activate, self->design.function, own.activated, own.projected);
    project_backward(p, self->down, d_activated, false, dy, own.activated);

    matrix d_projected = own.projected, x = dy; // each takes the place of what is used up
    OP(p, activate_backward, self->design.function, d_projected, d_activated, own.projected);
    block_input(p, base, &room, x);
    project_joined_backward(p, &self->inputs, dx, d_projected, x);
}

const block_kind mlp_kind = {.bytes = sizeof(mlp),
                             .declare = declare,
                             .carve = carve,
                             .token_weights = all_block_weights,
                             .forward = forward,
                             .backward = backward};
