// Parameters' tiles and their gradients.
//
// Clipping needs every gradient before any update. So a step only stores its gradients, and each
// tile is updated when it is next used, while the disk's work on it hides behind that pass.
#include "model/exchange.h"

#include <assert.h>

static bool awaits_update(const pass *p, const parameter *self) {
    return p->model->update_pending && self->trainable;
}

static const adam_step *update_of(const pass *p, const parameter *self) {
    return &p->model->update[self->shape.decayed];
}

master master_acquire(pass *p, parameter *self, int64_t index, tile_access access) {
    master value = {.weight = store_acquire(p->store, &self->weight, index, access)};
    if (self->rest.rows)
        value.rest = store_acquire(p->store, &self->rest, index, access);
    return value;
}

void master_release(pass *p, parameter *self, int64_t index) {
    store_release(p->store, &self->weight, index);
    if (self->rest.rows)
        store_release(p->store, &self->rest, index);
}

static master acquire_for_update(pass *p, parameter *self, int64_t index) {
    if (self->has_value)
        return master_acquire(p, self, index, ACCESS_UPDATE);
    matrix source = store_acquire(p->store, &self->source, index, ACCESS_READ);
    master value = master_acquire(p, self, index, ACCESS_REPLACE);
    OP(p, master_store, value, source);
    store_release(p->store, &self->source, index);
    return value;
}

static void adam(pass *p, const parameter *self, master value, const matrix moments[2],
                 matrix gradient) {
    if (self->moments[1].rows)
        OP(p, adam, update_of(p, self), value, moments[0], moments[1], gradient);
    else
        OP(p, adam_packed, update_of(p, self), value, moments[0], gradient);
}

static void update_tile(pass *p, parameter *self, int64_t index) {
    master value = acquire_for_update(p, self, index);
    matrix moments[2] = {0};
    for (int i = 0; i < 2 && self->moments[i].rows; i++) {
        moments[i] = store_acquire(p->store, &self->moments[i], index,
                                   self->has_moments ? ACCESS_UPDATE : ACCESS_REPLACE);
        if (!self->has_moments)
            OP(p, zero, moments[i]);
    }
    matrix gradient = store_acquire(p->store, &self->gradient, index, ACCESS_CONSUME);
    adam(p, self, value, moments, gradient);
    store_release(p->store, &self->gradient, index);
    for (int i = 0; i < 2 && self->moments[i].rows; i++)
        store_release(p->store, &self->moments[i], index);
    master_release(p, self, index);
}

static bool has_state_on_gpu(const pass *p, const parameter *self, int64_t index) {
    const tensor *state[] = {&self->rest, &self->moments[0], &self->moments[1], &self->gradient};
    for (int i = 0; i < COUNT_OF(state); i++)
        if (store_is_on_gpu(p->store, state[i], index))
            return true;
    return false;
}

// It runs where the tile's state is, since that is six times the size of its weights.
void apply_update(pass *p, parameter *self, int64_t index) {
    int64_t *updated = &self->updated_tiles[p->turn];
    if (!awaits_update(p, self) || index < *updated || p->turn == TURN_SURVEY)
        return;
    assert(index == *updated);
    ++*updated;
    if (!tensor_held(&self->weight, index).count)
        return;

    pass there = *p;
    if (!has_state_on_gpu(p, self, index))
        there.device = store_enter_host(p->store);
    update_tile(&there, self, index);
    store_leave_host(p->store);
}

void finish_update(model *self) {
    for (int i = 0; self->update_pending && i < self->parameter_count; i++) {
        parameter *each = &self->parameters[i];
        if (each->trainable) {
            assert(each->updated_tiles[TURN_RUN] == parameter_tiles(each));
            each->has_value = each->has_moments = true;
            each->updated_tiles[TURN_RUN] = each->updated_tiles[TURN_REHEARSAL] = 0;
        }
    }
    self->update_pending = false;
}

tensor *updated_value(const model *owner, parameter *self) {
    bool own = self->has_value || !self->source.rows || (owner->update_pending && self->trainable);
    return own ? &self->weight : &self->source;
}

tensor *multiplied_tensor(const model *owner, const parameter *self) {
    parameter *same = &owner->parameters[self - owner->parameters];
    return self->is_quantized ? &same->quantized : updated_value(owner, same);
}

matrix weight_acquire(pass *p, parameter *self, int64_t index) {
    tensor *value = multiplied_tensor(p->model, self);
    matrix w;
    if (value->shard.ranks) {
        w = gathered_acquire(p, self, index);
    } else {
        apply_update(p, self, index);
        w = store_acquire(p->store, value, index, ACCESS_READ);
    }
    if (self->is_quantized)
        w.rows = min64(w.rows, parameter_outputs(self) - index * value->tile_rows);
    return w;
}

void weight_release(pass *p, parameter *self, int64_t index) {
    tensor *value = multiplied_tensor(p->model, self);
    if (value->shard.ranks)
        gathered_release(p, self, index);
    else
        store_release(p->store, value, index);
}

static matrix rows_like(const tensor *whole, void *data, int64_t count) {
    return matrix_dense(data, whole->type, count, whole->columns);
}

static matrix read_rows(pass *p, tensor *whole, const int32_t *rows, int64_t count, void *data) {
    matrix to = rows_like(whole, data, count);
    store_read_rows(p->store, whole, rows, to);
    return to;
}

// A table is looked up before a pass reaches its tiles. Waiting to update them all would leave the
// cores idle, so the rows in question are updated on the side, by the same function.
static matrix update_copies(pass *p, parameter *self, const int32_t *rows, int64_t count) {
    workspace *space = p->space;
    master value = {.weight = rows_like(&self->weight, space->table.weight, count)};
    if (self->rest.rows)
        value.rest = rows_like(&self->rest, space->table.rest, count);
    if (!self->has_value) {
        OP(p, master_store, value, read_rows(p, &self->source, rows, count, space->table.other));
    } else {
        store_read_rows(p->store, &self->weight, rows, value.weight);
        if (self->rest.rows)
            store_read_rows(p->store, &self->rest, rows, value.rest);
    }
    matrix moments[2] = {0};
    for (int i = 0; i < 2 && self->moments[i].rows; i++) {
        moments[i] = rows_like(&self->moments[i], space->table.moments[i], count);
        if (self->has_moments)
            store_read_rows(p->store, &self->moments[i], rows, moments[i]);
        else
            OP(p, zero, moments[i]);
    }
    matrix gradient = read_rows(p, &self->gradient, rows, count, space->table.gradient);
    adam(p, self, value, moments, gradient);
    return value.weight;
}

matrix look_up_rows(pass *p, parameter *self, const int32_t *rows, int64_t count) {
    if (awaits_update(p, self) && !self->updated_tiles[TURN_RUN])
        return update_copies(p, self, rows, count);
    return read_rows(p, updated_value(p->model, self), rows, count, p->space->table.weight);
}

double *squares_of(const pass *p, const parameter *self) {
    return p->space->squares + 3 * (self - p->model->parameters);
}

static bool uses_accumulator(const pass *p, const parameter *self) {
    return needs_accumulator(self) && !(p->first && p->last);
}

matrix gradient_acquire(pass *p, parameter *self, int64_t index) {
    tensor *gradient = &self->gradient;
    tile_access access = p->first ? ACCESS_REPLACE : ACCESS_UPDATE;
    if (uses_accumulator(p, self))
        return store_acquire(p->store, self->accumulator, index, p->last ? ACCESS_CONSUME : access);
    if (gradient->shard.ranks)
        return packed_like(gradient, gradient->type, p->space->exchange->gradient,
                           tensor_tile_rows(gradient, index));
    return store_acquire(p->store, gradient, index, access);
}

static void complete_gradient(pass *p, parameter *self, int64_t index, matrix sums) {
    if (p->model->comm) {
        start_reduction(p, self, index, sums);
    } else if (uses_accumulator(p, self)) {
        matrix rounded = store_acquire(p->store, &self->gradient, index, ACCESS_REPLACE);
        OP(p, convert, rounded, sums);
        OP(p, sum_squares, squares_of(p, self), rounded, 1);
        store_release(p->store, &self->gradient, index);
    } else {
        OP(p, sum_squares, squares_of(p, self), sums, 1);
    }
}

void gradient_release(pass *p, parameter *self, int64_t index, matrix sums) {
    if (p->last)
        complete_gradient(p, self, index, sums);
    if (uses_accumulator(p, self))
        store_release(p->store, self->accumulator, index);
    else if (!self->gradient.shard.ranks)
        store_release(p->store, &self->gradient, index);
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
