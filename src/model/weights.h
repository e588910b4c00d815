// The tiles of a parameter's value and of its gradient, as a pass uses them.
#pragma once

#include "model/pass.h"

// Whether products take a coded source as it lies. It is not cut up as the parameter's state is.
static inline bool multiplies_by_codes(const parameter *self) {
    return tensor_is_coded(&self->source) && !self->is_quantized && !self->has_value &&
           !self->is_decoded;
}

// A tensor that is cut up as the parameter's own value and state are.
static inline const tensor *state_layout(const parameter *self) {
    return self->source.rows && !tensor_is_coded(&self->source) ? &self->source : &self->weight;
}

static inline int64_t parameter_tiles(const parameter *self) {
    return tensor_tiles(self->is_quantized          ? &self->quantized
                        : multiplies_by_codes(self) ? &self->source
                                                    : state_layout(self));
}

// Of a bank, those of each expert.
static inline int64_t expert_tiles(const parameter *self) {
    return parameter_tiles(self) / max64(self->shape.experts, 1);
}

// Whether a tile of the weight is a run of its inputs, and not of its outputs.
static inline bool rows_are_inputs(const parameter *weight) {
    return weight->shape.transposed && !weight->is_quantized &&
           !(weight->source.turned && multiplies_by_codes(weight));
}

// The tensor that has the parameter's value once the pending update is applied.
tensor *current_value(const model *owner, const parameter *self);
// The same, or its quantized copy if products use that.
tensor *multiplied_tensor(const model *owner, const parameter *self);

// The outputs that a tile's rows give, or the inputs that they take; in a bank, of their expert. A
// quantized copy's padding is left out. The second is of the rows that this process holds.
portion weight_tile_span(const model *owner, const parameter *self, int64_t index);
portion weight_held_span(const model *owner, const parameter *self, int64_t index);

// A tile's current value. Within a pass, a parameter's tiles are first asked for in order.
weight_view weight_acquire(pass *p, parameter *self, int64_t index);
void weight_release(pass *p, parameter *self, int64_t index);

// Where this stage's share of a gradient tile goes. If p->first it holds nothing yet; it is f32
// unless this is the only stage. Releasing it in the last stage rounds it and counts its squares.
matrix gradient_acquire(pass *p, parameter *self, int64_t index);
void gradient_release(pass *p, parameter *self, int64_t index, matrix sums);
// The same for a vector, to be added to in every stage. Absent for one that is absent or frozen.
matrix vector_gradient_acquire(pass *p, parameter *self);
void vector_gradient_release(pass *p, parameter *self, matrix sums);
square_sums *squares_of(const pass *p, const parameter *self);

// For an op that wants a vector in a dense matrix of its own. Its gradient's sums go on from row to
// row there, so those of earlier chunks are fetched first.
void vector_fetch(pass *p, int index, matrix to);
void vector_gradient_fetch(pass *p, int index, matrix to);
void vector_gradient_store(pass *p, int index, matrix from);

// ---- The same in the process's own store, for the tables of parallelism.h ----

weight_view own_value_acquire(pass *p, parameter *self, int64_t index);
void own_value_release(pass *p, parameter *self, int64_t index);
// The tensor in which this stage sums: the accumulator, or the gradient itself.
tensor *gradient_sums(const pass *p, parameter *self);
matrix own_gradient_acquire(pass *p, parameter *self, int64_t index);
void own_gradient_release(pass *p, parameter *self, int64_t index, matrix sums);
