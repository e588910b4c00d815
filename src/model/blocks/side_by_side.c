#include "model/blocks/side_by_side.h"

#include <math.h>

typedef struct {
    block base;
    normalizer before_router, before_mlp, after_mlp, before_experts, after_experts;
    projection router;
    float router_scale;
    mlp mlp;
    experts experts;
} side_by_side;

static void declare(block *base, builder *parts, const void *given) {
    side_by_side *self = (side_by_side *)base;
    const side_by_side_design *design = given;
    const side_by_side_names *names = &design->names;
    const int64_t width = parts->shape->width;
    const parameter_shape scale = {.rows = 1, .columns = width, .vector = true, .decayed = true};
    const parameter_shape router = {
        .rows = design->experts.router.experts, .columns = width, .decayed = true, .exact = true};
    self->before_router =
        (normalizer){add_parameter(parts, names->router_scale, scale), NO_PARAMETER};
    self->router = (projection){add_parameter(parts, names->router, router), NO_PARAMETER};
    self->router_scale = (float)(1 / sqrt((double)width));
    self->before_mlp = add_norm(parts, names->before_mlp, width);
    self->mlp = add_mlp(parts, &design->mlp);
    self->after_mlp = add_norm(parts, names->after_mlp, width);
    self->before_experts = add_norm(parts, names->before_experts, width);
    self->experts = add_experts(parts, &design->experts);
    self->after_experts = add_norm(parts, names->after_experts, width);
}

static double token_weights(const block *base, const model *owner) {
    return all_block_weights(base, owner) +
           experts_token_weights(&((const side_by_side *)base)->experts, owner);
}

typedef struct {
    expert_buffers experts;
    mlp_buffers mlp;
    matrix of_mlp, of_experts; // saved; f32: their outputs before the norms
    matrix term;               // f32: one part's share of y, or of dx
    matrix d_output;           // of one part
} buffers;

static buffers take_buffers(const side_by_side *self, block_room *room) {
    const int64_t width = room->model->shape.width;
    buffers own = {.experts = experts_carve(&self->experts, room)};
    own.mlp = mlp_carve(&self->mlp, room);
    own.of_mlp = room_saved(room, DTYPE_F32, width);
    own.of_experts = room_saved(room, DTYPE_F32, width);
    own.term = room_scratch(room, DTYPE_F32, width);
    own.d_output = room_scratch(room, room->compute, room->training ? width : 0);
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const side_by_side *)base, room);
}

static void score_experts(pass *p, const side_by_side *self, matrix logits, matrix x,
                          matrix input) {
    normalize(p, self->before_router, x, input);
    project(p, self->router, logits, x);
    OP(p, scale, logits, logits, self->router_scale);
}

static void expect(pass *p, const block *base, block_room room, matrix x, double weights) {
    const side_by_side *self = (const side_by_side *)base;
    buffers own = take_buffers(self, &room);
    score_experts(p, self, own.experts.logits, x, room.input);
    experts_expect(p, &self->experts, &own.experts, weights);
}

// The MLP is computed while the experts are being read. Each part's input takes the place of x.
static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const side_by_side *self = (const side_by_side *)base;
    buffers own = take_buffers(self, &room);
    score_experts(p, self, own.experts.logits, x, room.input);
    experts_route(p, &self->experts, &own.experts, &room);
    normalize(p, self->before_mlp, x, room.input);
    mlp_forward(p, &self->mlp, own.mlp, own.of_mlp, x);
    normalize(p, self->before_experts, x, room.input);
    experts_forward(p, &self->experts, &own.experts, own.of_experts, x);
    if (!y.columns)
        return;
    normalize(p, self->after_mlp, y, own.of_mlp);
    normalize(p, self->after_experts, own.term, own.of_experts);
    OP(p, add, y, y, own.term);
}

static matrix output_gradient(pass *p, const buffers *own, normalizer after, matrix output,
                              matrix dy) {
    OP(p, convert, own->term, dy);
    normalize_backward(p, after, own->term, output);
    OP(p, convert, own->d_output, own->term);
    return own->d_output;
}

static void add_term(pass *p, normalizer before, matrix dx, matrix term, matrix input) {
    normalize_backward(p, before, term, input);
    OP(p, add, dx, dx, term);
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const side_by_side *self = (const side_by_side *)base;
    buffers own = take_buffers(self, &room);
    experts_route(p, &self->experts, &own.experts, &room);
    experts_backward_from(p, &self->experts, &own.experts,
                          output_gradient(p, &own, self->after_experts, own.of_experts, dy));
    mlp_backward_from(p, &self->mlp, own.mlp,
                      output_gradient(p, &own, self->after_mlp, own.of_mlp, dy));

    const matrix x = dy; // which is used up
    normalize(p, self->before_mlp, x, room.input);
    mlp_backward_to(p, &self->mlp, own.mlp, dx, x);
    normalize_backward(p, self->before_mlp, dx, room.input);

    normalize(p, self->before_router, x, room.input);
    OP(p, scale, own.experts.logits, own.experts.logits, self->router_scale);
    project_backward(p, self->router, own.term, false, own.experts.logits, x);
    add_term(p, self->before_router, dx, own.term, room.input);

    normalize(p, self->before_experts, x, room.input);
    OP(p, zero, own.term);
    experts_backward_to(p, &self->experts, &own.experts, own.term, x);
    add_term(p, self->before_experts, dx, own.term, room.input);
}

const block_kind side_by_side_kind = {.bytes = sizeof(side_by_side),
                                      .declare = declare,
                                      .carve = carve,
                                      .token_weights = token_weights,
                                      .forward = forward,
                                      .backward = backward,
                                      .expect = expect};
