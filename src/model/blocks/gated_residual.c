#include "model/blocks/gated_residual.h"

typedef struct {
    block base;
    stream_set streams;
    int rank, norm;
    joined_projection down; // and `inject`
    joined_projection up;
} gated_residual;

static bool injects(const gated_residual *self) {
    return self->down.count > 1;
}

static void declare(block *base, builder *parts, const void *given) {
    gated_residual *self = (gated_residual *)base;
    const gated_residual_design *design = given;
    const gated_residual_names *names = &design->names;
    architecture *shape = parts->shape;
    const int64_t count = design->streams.count, columns = count * shape->width;
    self->streams = design->streams;
    self->rank = design->rank;
    self->norm = add_norm(parts, names->norm, columns).weight;
    self->down =
        add_joined_projection(parts, (const char *[]){names->down, names->inject}, columns,
                              (int64_t[]){design->rank, count}, names->inject ? 2 : 1, false);
    if (injects(self))
        keep_exact(parts, self->down.parts[1]);
    self->up = add_joined_projection(parts, &names->up, design->rank, &columns, 1, false);
    shape->passed_columns =
        max64(shape->passed_columns, stream_set_columns(design->streams.count, shape->width));
    shape->cpu_only = "the gated residual";
}

typedef struct {
    stream_buffers streams;
    // Saved.
    matrix both, gates, normalized; // [gates | normalized], and its halves
    matrix low;                     // f32: [down(n) | inject(n)] / count
    // Scratch.
    matrix activated;
    matrix d_both, d_low; // f32
    matrix d_projected;   // of `low`, before its scale
} buffers;

static buffers take_buffers(const gated_residual *self, block_room *room) {
    const int64_t columns = self->up.outputs, low = self->down.outputs;
    buffers own = {.streams = streams_carve(self->streams, room)};
    own.both = room_saved(room, room->compute, 2 * columns);
    own.gates = matrix_columns(own.both, 0, columns);
    own.normalized = matrix_columns(own.both, columns, columns);
    own.low = room_saved(room, DTYPE_F32, low);
    own.activated = room_scratch(room, room->compute, self->rank);
    if (room->training) {
        own.d_both = room_scratch(room, DTYPE_F32, 2 * columns);
        own.d_low = room_scratch(room, DTYPE_F32, low);
        own.d_projected = room_scratch(room, room->compute, low);
    }
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const gated_residual *)base, room);
}

static matrix mixing_part(const gated_residual *self, matrix low) {
    return matrix_columns(low, 0, self->rank);
}

static matrix injecting_part(const gated_residual *self, matrix low) {
    return matrix_columns(low, self->rank, self->streams.count);
}

static float share(const gated_residual *self) {
    return 1 / (float)self->streams.count;
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const gated_residual *self = (const gated_residual *)base;
    const buffers own = take_buffers(self, &room);
    const matrix wide = own.streams.wide, weights = own.streams.passed_weights;
    (void)x; // the streams take it in f32
    if (!room.again)
        streams_join(p, self->streams, &own.streams, &room);
    normalize_streams(p, self->norm, own.normalized, own.streams.joined);
    project_joined(p, &self->down, own.low, own.normalized, NULL);
    OP(p, scale, own.low, own.low, share(self));
    OP(p, activate, ACTIVATION_SILU, own.activated, mixing_part(self, own.low));
    project_joined(p, &self->up, own.gates, own.activated, wide.data);
    if (room.again)
        return;
    OP(p, activate, ACTIVATION_SIGMOID, wide, own.both);
    sum_runs(p, y, wide);
    OP(p, scale, y, y, share(self));
    if (injects(self)) {
        OP(p, activate, ACTIVATION_SIGMOID, weights, injecting_part(self, own.low));
        OP(p, scale, weights, weights, 2);
    }
}

// From the gradient of the gates, and that of the weights, to d_projected.
static void low_backward(pass *p, const gated_residual *self, const buffers *own, matrix d_gates) {
    const matrix low = mixing_part(self, own->low), d_low = mixing_part(self, own->d_low);
    OP(p, convert, own->gates, d_gates);
    OP(p, activate, ACTIVATION_SILU, own->activated, low);
    project_joined_backward(p, &self->up, d_low, own->gates, own->activated);
    OP(p, activate_backward, ACTIVATION_SILU, low, d_low, low);
    if (injects(self)) {
        const matrix logits = injecting_part(self, own->low);
        OP(p, activate_backward, ACTIVATION_SIGMOID, logits, own->streams.passed_weights, logits);
        OP(p, scale, logits, logits, 2);
    }
    OP(p, scale, own->d_projected, own->low, share(self));
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const gated_residual *self = (const gated_residual *)base;
    const buffers own = take_buffers(self, &room);
    const matrix wide = own.streams.wide;
    OP(p, scale, dx, dy, share(self));
    repeat_in_runs(p, wide, dx);
    OP(p, activate_backward, ACTIVATION_SIGMOID, own.d_both, wide, own.both);
    low_backward(p, self, &own, matrix_columns(own.d_both, 0, wide.columns));
    project_joined_backward(p, &self->down, wide, own.d_projected, own.normalized);
    OP(p, add, wide, wide, matrix_columns(own.d_both, wide.columns, wide.columns));
    normalize_streams_backward(p, self->norm, wide, own.streams.joined);
    OP(p, add, own.streams.passed, own.streams.passed, wide);
    streams_join_backward(p, &own.streams, &room, dx);
}

const block_kind gated_residual_kind = {.bytes = sizeof(gated_residual),
                                        .declare = declare,
                                        .carve = carve,
                                        .token_weights = all_block_weights,
                                        .forward = forward,
                                        .backward = backward};
