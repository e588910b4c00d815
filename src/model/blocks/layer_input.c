#include "model/blocks/layer_input.h"

#include <math.h>

// ---- The block before all layers

typedef struct {
    block base;
    input_mixer_design design;
    projection projection;
    normalizer norm;
} input_mixer;

static int64_t all_columns(const input_mixer *self) {
    return (int64_t)self->design.layers * self->design.columns;
}

static void declare_mixer(block *base, builder *parts, const void *design) {
    input_mixer *self = (input_mixer *)base;
    self->design = *(const input_mixer_design *)design;
    self->projection = add_projection(parts, self->design.projection, parts->shape->width,
                                      all_columns(self), false);
    self->norm = add_norm(parts, self->design.norm, self->design.columns);
}

typedef struct {
    matrix projected;  // saved; f32
    matrix normalized; // f32; or its gradient
    matrix d_projected;
    float *norm_sums;
} mixer_buffers;

static mixer_buffers take_mixer_buffers(const input_mixer *self, block_room *room) {
    mixer_buffers own = {.projected = room_saved(room, DTYPE_F32, all_columns(self))};
    own.normalized = room_scratch(room, DTYPE_F32, all_columns(self));
    if (room->training) {
        own.d_projected = room_scratch(room, room->compute, all_columns(self));
        own.norm_sums = room_scratch(room, DTYPE_F32, (int64_t)2 * self->design.layers).data;
    }
    return own;
}

static void carve_mixer(const block *base, block_room *room) {
    take_mixer_buffers((const input_mixer *)base, room);
}

static float projection_scale(matrix x) {
    return (float)(1 / sqrt((double)x.columns));
}

static void mixer_forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const input_mixer *self = (const input_mixer *)base;
    const mixer_buffers own = take_mixer_buffers(self, &room);
    const matrix inputs = matrix_columns(room.passed, 0, all_columns(self));
    project(p, self->projection, own.projected, x);
    OP(p, scale, own.projected, own.projected, projection_scale(x));
    if (room.again)
        return;
    normalize(p, self->norm, own.normalized, own.projected);
    OP(p, add, inputs, inputs, own.normalized);
    OP(p, scale, inputs, inputs, (float)M_SQRT1_2);
    OP(p, zero, y);
}

static void mixer_backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const input_mixer *self = (const input_mixer *)base;
    const mixer_buffers own = take_mixer_buffers(self, &room);
    const matrix d_inputs = matrix_columns(room.passed, 0, all_columns(self)), x = dy;
    OP(p, scale, d_inputs, d_inputs, (float)M_SQRT1_2);
    OP(p, convert, own.normalized, d_inputs);
    normalize_runs_backward(p, self->norm, own.normalized, own.projected, own.norm_sums);
    OP(p, scale, own.d_projected, own.normalized, projection_scale(x));
    block_input(p, base, &room, x);
    project_backward(p, self->projection, dx, false, own.d_projected, x);
}

const block_kind input_mixer_kind = {.bytes = sizeof(input_mixer),
                                     .declare = declare_mixer,
                                     .carve = carve_mixer,
                                     .token_weights = all_block_weights,
                                     .forward = mixer_forward,
                                     .backward = mixer_backward};

// ---- The block of each layer

typedef struct {
    block base;
    layer_input_design design;
    joined_projection gate;
    projection output;
} layer_input;

static void declare(block *base, builder *parts, const void *design) {
    layer_input *self = (layer_input *)base;
    self->design = *(const layer_input_design *)design;
    const int64_t width = parts->shape->width, columns = self->design.columns;
    self->gate = add_joined_projection(parts, &self->design.gate, width, &columns, 1, false);
    self->output = add_projection(parts, self->design.output, columns, width, false);
}

typedef struct {
    matrix both, gate, input; // kept: [gate | input], and its halves; in the end their gradient
    matrix activated;
    matrix sums; // f32: of the gate, and then the gradient of `activated`
} buffers;

static buffers take_buffers(const layer_input *self, block_room *room) {
    const int64_t columns = self->design.columns;
    buffers own = {.both = room_kept(room, room->compute, 2 * columns)};
    own.gate = matrix_columns(own.both, 0, columns);
    own.input = matrix_columns(own.both, columns, columns);
    own.activated = room_scratch(room, room->compute, columns);
    own.sums = room_scratch(room, DTYPE_F32, columns);
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const layer_input *)base, room);
}

static matrix own_columns(const layer_input *self, const block_room *room) {
    const int64_t columns = self->design.columns;
    return matrix_columns(room->passed, self->design.layer * columns, columns);
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const layer_input *self = (const layer_input *)base;
    const buffers own = take_buffers(self, &room);
    if (!room.again) {
        project_joined(p, &self->gate, own.gate, x, own.sums.data);
        OP(p, convert, own.input, own_columns(self, &room));
    }
    if (!y.columns)
        return;
    OP(p, activate, self->design.function, own.activated, own.both);
    project(p, self->output, y, own.activated);
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const layer_input *self = (const layer_input *)base;
    const buffers own = take_buffers(self, &room);
    OP(p, activate, self->design.function, own.activated, own.both);
    project_backward(p, self->output, own.sums, false, dy, own.activated);
    OP(p, activate_backward, self->design.function, own.both, own.sums, own.both);
    OP(p, convert, own_columns(self, &room), own.input);

    const matrix x = dy; // which is used up
    block_input(p, base, &room, x);
    project_joined_backward(p, &self->gate, dx, own.gate, x);
}

const block_kind layer_input_kind = {.bytes = sizeof(layer_input),
                                     .declare = declare,
                                     .carve = carve,
                                     .token_weights = all_block_weights,
                                     .forward = forward,
                                     .backward = backward};
