#include "model/weights.h"

#include "model/parallelism.h"
#include "model/update.h"

// ---- Values

tensor *current_value(const model *owner, const parameter *self) {
    parameter *same = &owner->parameters[self - owner->parameters];
    bool own =
        self->has_value || self->is_decoded || !self->source.rows || awaits_update(owner, self);
    return own ? &same->weight : &same->source;
}

tensor *multiplied_tensor(const model *owner, const parameter *self) {
    return self->is_quantized ? &owner->parameters[self - owner->parameters].quantized
                              : current_value(owner, self);
}

weight_view own_value_acquire(pass *p, parameter *self, int64_t index) {
    apply_update(p, self, index);
    return store_acquire_weight(p->store, multiplied_tensor(p->model, self), index);
}

void own_value_release(pass *p, parameter *self, int64_t index) {
    store_release(p->store, multiplied_tensor(p->model, self), index);
}

portion weight_tile_span(const model *owner, const parameter *self, int64_t index) {
    const tensor *value = multiplied_tensor(owner, self);
    const int64_t section = index / tensor_section_tiles(value);
    const int64_t first = tensor_row_in_section(value, index);
    const int64_t rows =
        self->is_quantized ? parameter_section_outputs(self) : tensor_section_rows(value);
    return (portion){section % max64(self->shape.expert_sections, 1) * rows + first,
                     min64(value->tile_rows, rows - first)};
}

portion weight_held_span(const model *owner, const parameter *self, int64_t index) {
    const portion whole = weight_tile_span(owner, self, index);
    const portion held = tensor_held(multiplied_tensor(owner, self), index);
    const int64_t first = min64(held.first, whole.count);
    return (portion){whole.first + first, min64(held.count, whole.count - first)};
}

weight_view weight_acquire(pass *p, parameter *self, int64_t index) {
    weight_view w = p->space->parallelism->value_acquire(p, self, index);
    w.codes.rows = weight_tile_span(p->model, self, index).count;
    return w;
}

void weight_release(pass *p, parameter *self, int64_t index) {
    p->space->parallelism->value_release(p, self, index);
}

// ---- Gradients

square_sums *squares_of(const pass *p, const parameter *self) {
    return &p->space->squares[self - p->model->parameters];
}

tensor *gradient_sums(const pass *p, parameter *self) {
    return self->accumulator && !(p->first && p->last) ? self->accumulator : &self->gradient;
}

matrix own_gradient_acquire(pass *p, parameter *self, int64_t index) {
    tensor *sums = gradient_sums(p, self);
    tile_access access = p->first                             ? ACCESS_REPLACE
                         : p->last && sums != &self->gradient ? ACCESS_CONSUME
                                                              : ACCESS_UPDATE;
    return store_acquire(p->store, sums, index, access);
}

void own_gradient_release(pass *p, parameter *self, int64_t index, matrix sums) {
    tensor *summed_in = gradient_sums(p, self);
    if (p->last && summed_in == &self->gradient) {
        OP(p, sum_squares, &squares_of(p, self)->counted, sums, 1);
    } else if (p->last) {
        matrix rounded = store_acquire(p->store, &self->gradient, index, ACCESS_REPLACE);
        OP(p, convert, rounded, sums);
        OP(p, sum_squares, &squares_of(p, self)->counted, rounded, 1);
        store_release(p->store, &self->gradient, index);
    }
    store_release(p->store, summed_in, index);
}

matrix gradient_acquire(pass *p, parameter *self, int64_t index) {
    return p->space->parallelism->gradient_acquire(p, self, index);
}

void gradient_release(pass *p, parameter *self, int64_t index, matrix sums) {
    p->space->parallelism->gradient_release(p, self, index, sums);
}

matrix vector_gradient_acquire(pass *p, parameter *self) {
    if (!self || !self->trainable)
        return NO_MATRIX;
    matrix sums = gradient_acquire(p, self, 0);
    if (p->first)
        OP(p, zero, sums);
    return sums;
}

void vector_gradient_release(pass *p, parameter *self, matrix sums) {
    if (sums.columns)
        gradient_release(p, self, 0, sums);
}

// ---- Copies of vectors

static matrix as_one_row(matrix dense) {
    return matrix_dense(dense.data, dense.type, 1, dense.rows * dense.columns);
}

void vector_fetch(pass *p, int index, matrix to) {
    OP(p, convert, as_one_row(to), weight_acquire(p, parameter_at(p, index), 0).codes);
    weight_release(p, parameter_at(p, index), 0);
}

void vector_gradient_fetch(pass *p, int index, matrix to) {
    parameter *vector = parameter_at(p, index);
    if (!vector->trainable || p->first) {
        OP(p, zero, to);
        return;
    }
    OP(p, convert, as_one_row(to), store_acquire(p->store, &vector->gradient, 0, ACCESS_READ));
    store_release(p->store, &vector->gradient, 0);
}

void vector_gradient_store(pass *p, int index, matrix from) {
    const matrix sums = vector_gradient_acquire(p, parameter_at(p, index));
    if (sums.columns)
        OP(p, convert, sums, as_one_row(from));
    vector_gradient_release(p, parameter_at(p, index), sums);
}
