#include "model/update.h"

#include "model/weights.h"

#include <assert.h>

static const adam_step *update_of(const pass *p, const parameter *self) {
    return &p->model->update[self->shape.decayed];
}

master master_acquire(pass *p, parameter *self, int64_t index, tile_access access) {
    master value = {.weight = store_acquire(p->store, &self->weight, index, access)};
    if (self->low_half.rows)
        value.low_half = store_acquire(p->store, &self->low_half, index, access);
    return value;
}

void master_release(pass *p, parameter *self, int64_t index) {
    store_release(p->store, &self->weight, index);
    if (self->low_half.rows)
        store_release(p->store, &self->low_half, index);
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

static bool has_state_in(const pass *p, const parameter *self, int64_t index, tier where) {
    const tensor *state[] = {&self->low_half, &self->moments[0], &self->moments[1],
                             &self->gradient};
    for (int i = 0; i < COUNT_OF(state); i++)
        if (state[i]->tiles && store_tier(p->store, state[i], index) == where)
            return true;
    return false;
}

bool update_uses_disk(const pass *p, const parameter *self, int64_t index) {
    return awaits_update(p->model, self) && index >= self->updated_tiles[p->turn] &&
           (!self->has_value || has_state_in(p, self, index, TIER_DISK));
}

pass enter_state(const pass *p, const parameter *self, int64_t index) {
    pass there = *p;
    if (!has_state_in(p, self, index, TIER_GPU))
        there.device = store_enter_host(p->store);
    return there;
}

void apply_update(pass *p, parameter *self, int64_t index) {
    int64_t *updated = &self->updated_tiles[p->turn];
    if (!awaits_update(p->model, self) || index < *updated || p->turn == TURN_SURVEY)
        return;
    assert(index == *updated);
    ++*updated;
    if (!tensor_held(&self->weight, index).count)
        return;

    pass there = enter_state(p, self, index);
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

void model_update(model *self, adam_step plain, adam_step decayed) {
    assert(!self->update_pending);
    self->update_pending = true;
    self->update[0] = plain;
    self->update[1] = decayed;
    self->revision++;
}

static void update_parameter(void *context, int64_t stage) {
    pass p = pass_begin(context);
    parameter *each = &p.model->parameters[stage];
    for (int64_t tile = 0; each->trainable && tile < parameter_tiles(each); tile++)
        apply_update(&p, each, tile);
}

// It needs no other process, since one may have to give up its placement on its own.
bool model_flush(model *self, osp_error *error) {
    if (self->update_pending &&
        !store_run(self->store, self->parameter_count, update_parameter, self, NULL, error))
        return false;
    finish_update(self);
    return true;
}

// ---- Rows that are looked up

static matrix rows_like(const tensor *whole, void *data, int64_t count) {
    return matrix_dense(data, tensor_row_type(whole), count, whole->columns);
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
    master value = {.weight = rows_like(&self->weight, space->table.values, count)};
    if (self->low_half.rows)
        value.low_half = rows_like(&self->low_half, space->table.low_half, count);
    if (!self->has_value) {
        OP(p, master_store, value, read_rows(p, &self->source, rows, count, space->table.other));
    } else {
        store_read_rows(p->store, &self->weight, rows, value.weight);
        if (self->low_half.rows)
            store_read_rows(p->store, &self->low_half, rows, value.low_half);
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

matrix current_rows(pass *p, parameter *self, const int32_t *rows, int64_t count) {
    if (awaits_update(p->model, self) && !self->updated_tiles[TURN_RUN])
        return update_copies(p, self, rows, count);
    return read_rows(p, current_value(p->model, self), rows, count, p->space->table.values);
}
