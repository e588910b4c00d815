// The tensors in which a trained parameter keeps its value and its moments.
#include "exchange/exchange.h"
#include "sizing/layout.h"

// Vectors and factors are too small for 16 bits to save anything.
bool model_splits_master(const model *self, const parameter *which) {
    return self->split_masters && which->trainable && !which->shape.vector && !which->is_factor &&
           !which->shape.in_f32;
}

// Gathering a vector would cost more than keeping it, and gathering rounds to the compute type.
bool is_divisible(const parameter *which) {
    return !which->shape.vector && !which->shape.in_f32;
}

bool model_shards(const model *self, const parameter *which) {
    return self->shards_state && which->trainable && is_divisible(which);
}

tensor new_state(model *self, const parameter *owner, state_kind kind, dtype type,
                 int64_t columns) {
    const parameter_shape *shape = &owner->shape;
    tensor form = {kind, type, shape->rows, columns, .section_rows = shape_section_rows(shape)};
    if (model_shards(self, owner)) {
        form.tile_rows = shared_tile_rows(self, tensor_section_rows(&form), shape->columns);
        form.shard = (shard){.rank = comm_rank(self->comm), .ranks = comm_ranks(self->comm)};
    }
    return store_new_like(self->store, form);
}

int model_moment_tensors(const model *self, const parameter *which) {
    bool small = which->shape.vector || which->is_factor || which->shape.columns < PACKED_BLOCK;
    return self->packs_moments && !small ? 1 : 2;
}

// f16 is no half of an fp32, so beside it the whole value is kept.
static dtype low_half_type(const model *self) {
    return self->split_type == DTYPE_F16 ? DTYPE_F32 : DTYPE_BF16;
}

void model_make_room(model *self, parameter *target, bool moments) {
    int64_t columns = target->shape.columns;
    int count = model_moment_tensors(self, target);
    for (int i = 0; i < count && moments && !target->moments[i].rows; i++)
        target->moments[i] =
            new_state(self, target, STATE_MOMENTS, count == 1 ? DTYPE_BF16 : DTYPE_F32,
                      round_up(columns, count == 1 ? PACKED_BLOCK : 1));
    if (target->weight.rows)
        return;
    bool split = model_splits_master(self, target);
    target->weight =
        new_state(self, target, STATE_WEIGHTS, split ? self->split_type : DTYPE_F32, columns);
    if (split)
        target->low_half = new_state(self, target, STATE_MASTER, low_half_type(self), columns);
}

void model_forget_moments(model *self) {
    store_forget(self->store, STATE_MOMENTS);
    for (int i = 0; i < self->parameter_count; i++) {
        parameter *each = &self->parameters[i];
        each->moments[0] = each->moments[1] = (tensor){0};
        each->has_moments = false;
    }
}
