#include "model/blocks/mixture.h"

typedef struct {
    block base;
    projection router, shared_gate;
    experts experts;
    mlp shared;
} mixture;

static bool has_shared(const mixture *self) {
    return self->shared.design.inner_width;
}

static bool has_gate(const mixture *self) {
    return self->shared_gate.weight != NO_PARAMETER;
}

static void declare(block *base, builder *parts, const void *given) {
    mixture *self = (mixture *)base;
    const mixture_design *design = given;
    const mixture_names *names = &design->names;
    const int64_t width = parts->shape->width, count = design->router.experts;
    self->router.weight = add_parameter(parts, names->router,
                                        (parameter_shape){.rows = count,
                                                          .columns = width,
                                                          .decayed = true,
                                                          .bare = true,
                                                          .in_f32 = design->router.sigmoid});
    self->router.bias = add_parameter(
        parts, names->router_bias, (parameter_shape){.rows = 1, .columns = count, .vector = true});
    self->experts =
        add_experts(parts, &(experts_design){names->experts, design->router, design->expert_width,
                                             design->function, design->transposed, design->swiglu});
    if (design->shared_width)
        self->shared = add_mlp(parts, &(mlp_design){names->shared, design->shared_width,
                                                    design->function, .gated = true});
    self->shared_gate = add_projection(parts, names->shared_gate, width, 1, false);
}

static double token_weights(const block *base, const model *owner) {
    return all_block_weights(base, owner) +
           experts_token_weights(&((const mixture *)base)->experts, owner);
}

typedef struct {
    expert_buffers experts;
    mlp_buffers shared;
    matrix shared_output, gate; // f32; saved if there is a gate, which is before its sigmoid
    matrix opened, d_opened;    // f32: after it
    matrix d_shared;
} buffers;

static buffers take_buffers(const mixture *self, block_room *room) {
    const int64_t width = room->model->shape.width;
    buffers own = {.experts = experts_carve(&self->experts, room)};
    if (!has_shared(self))
        return own;
    own.shared = mlp_carve(&self->shared, room);
    own.shared_output = (has_gate(self) ? room_saved : room_scratch)(room, DTYPE_F32, width);
    if (has_gate(self)) {
        own.gate = room_saved(room, DTYPE_F32, 1);
        own.opened = room_scratch(room, DTYPE_F32, 1);
        own.d_opened = room_scratch(room, DTYPE_F32, 1);
        own.d_shared = room_scratch(room, room->compute, room->training ? width : 0);
    }
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const mixture *)base, room);
}

// A product rounds its weight to the type of its input.
static matrix router_input(pass *p, const mixture *self, const buffers *own, matrix x) {
    if (!parameter_at(p, self->router.weight)->shape.in_f32)
        return x;
    const matrix wide = per_token(p, own->experts.sums, DTYPE_F32, x.columns);
    OP(p, convert, wide, x);
    return wide;
}

static void expect(pass *p, const block *base, block_room room, matrix x, double weights) {
    const mixture *self = (const mixture *)base;
    buffers own = take_buffers(self, &room);
    project(p, self->router, own.experts.logits, router_input(p, self, &own, x));
    experts_expect(p, &self->experts, &own.experts, weights);
}

// The shared expert is computed while the routed ones are being read.
static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const mixture *self = (const mixture *)base;
    buffers own = take_buffers(self, &room);
    project(p, self->router, own.experts.logits, router_input(p, self, &own, x));
    experts_route(p, &self->experts, &own.experts, &room);
    if (has_shared(self))
        mlp_forward(p, &self->shared, own.shared,
                    y.columns || has_gate(self) ? own.shared_output : y, x);
    if (has_gate(self))
        project(p, self->shared_gate, own.gate, x);
    experts_forward(p, &self->experts, &own.experts, y, x);
    if (!y.columns || !has_shared(self))
        return;
    matrix shared = own.shared_output;
    if (has_gate(self)) {
        shared = per_token(p, own.experts.sums, DTYPE_F32, y.columns);
        OP(p, activate, ACTIVATION_SIGMOID, own.opened, own.gate);
        OP(p, scale_runs, shared, own.shared_output, own.opened);
    }
    OP(p, add, y, y, shared);
}

// Returns the gradient of the shared expert's output, and leaves that of the gate in its place.
static matrix gate_backward(pass *p, const buffers *own, matrix dy) {
    OP(p, activate, ACTIVATION_SIGMOID, own->opened, own->gate);
    OP(p, scale_runs, own->d_shared, dy, own->opened);
    OP(p, dot_runs, own->d_opened, dy, own->shared_output);
    OP(p, activate_backward, ACTIVATION_SIGMOID, own->gate, own->d_opened, own->gate);
    return own->d_shared;
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const mixture *self = (const mixture *)base;
    buffers own = take_buffers(self, &room);
    experts_route(p, &self->experts, &own.experts, &room);
    experts_backward_from(p, &self->experts, &own.experts, dy);
    if (has_shared(self))
        mlp_backward_from(p, &self->shared, own.shared,
                          has_gate(self) ? gate_backward(p, &own, dy) : dy);

    const matrix x = dy; // which is used up
    block_input(p, base, &room, x);
    if (has_shared(self))
        mlp_backward_to(p, &self->shared, own.shared, dx, x);
    if (has_gate(self))
        project_backward(p, self->shared_gate, dx, true, own.gate, x);
    project_backward(p, self->router, dx, has_shared(self), own.experts.logits, x);
    experts_backward_to(p, &self->experts, &own.experts, dx, x);
}

const block_kind mixture_kind = {.bytes = sizeof(mixture),
                                 .declare = declare,
                                 .carve = carve,
                                 .token_weights = token_weights,
                                 .forward = forward,
                                 .backward = backward,
                                 .expect = expect};
