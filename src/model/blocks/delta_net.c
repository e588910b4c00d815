#include "model/blocks/delta_net.h"

#include "model/weights.h"

#include <math.h>

enum { SEGMENT_TOKENS = 2 * DELTA_BLOCK }; // go through the convolution and the rule together

typedef struct {
    block base;
    delta_net_design design;
    joined_projection inputs;
    int convolution, log_rates, biases;
    normalizer norm;
    projection output;
    // In architecture.constants: the weights of the queries' norm, then the keys'.
    int64_t unit_scales;
} delta_net;

static int64_t key_columns(const delta_net *self) {
    return (int64_t)self->design.rule.key_heads * self->design.rule.key_size;
}

static int64_t value_columns(const delta_net *self) {
    return (int64_t)self->design.rule.value_heads * self->design.rule.value_size;
}

static int64_t convolved_columns(const delta_net *self) {
    return 2 * key_columns(self) + value_columns(self);
}

// What the convolution and the rule need of a token: [queries | keys | values | gates].
static int64_t raw_columns(const delta_net *self) {
    return convolved_columns(self) + (int64_t)2 * self->design.rule.value_heads;
}

// ---- Parameters and memory

// An RMSNorm with these weights gives a key the length 1, and a query 1 / sqrt(size).
static int64_t add_unit_scales(builder *parts, int size) {
    float scales[2 * DELTA_SIZE_LIMIT];
    for (int i = 0; i < size; i++) {
        scales[i] = 1 / (float)size;
        scales[size + i] = 1 / sqrtf((float)size);
    }
    return add_constants(parts, scales, (int64_t)2 * size);
}

static void declare(block *base, builder *parts, const void *given) {
    delta_net *self = (delta_net *)base;
    const delta_net_design *design = given;
    const delta_net_names *names = &design->names;
    self->design = *design;
    const int64_t width = parts->shape->width, heads = design->rule.value_heads;
    const int64_t outputs[] = {value_columns(self), convolved_columns(self), heads, heads};
    parameter_shape vector = {.rows = 1, .columns = heads, .vector = true};
    self->inputs = add_joined_projection(parts, names->inputs, width, outputs, 4, false);
    keep_exact(parts, self->inputs.parts[2]);
    keep_exact(parts, self->inputs.parts[3]);
    self->biases = add_parameter(parts, names->biases, vector);
    vector.decayed = true;
    self->log_rates = add_parameter(parts, names->log_rates, vector);
    vector.taps = design->taps;
    vector.columns = convolved_columns(self) * design->taps;
    self->convolution = add_parameter(parts, names->convolution, vector);
    self->norm = add_norm(parts, names->norm, design->rule.value_size);
    self->output = add_projection(parts, names->output, value_columns(self), width, false);
    self->unit_scales = add_unit_scales(parts, design->rule.key_size);
    parts->shape->cpu_only = "the gated delta net";
}

// Beside the rule's own state, a row keeps the raw inputs that the convolution will reach back to,
// and those of draft tokens, which the state may yet have to take in.
static int64_t recent_rows(const delta_net *self) {
    return self->design.taps - 1 + DRAFT_LIMIT;
}

static int64_t rule_floats(const delta_net *self) {
    return self->design.rule.value_heads * delta_head_floats(&self->design.rule);
}

static int64_t state_bytes(const block *base, dtype compute) {
    const delta_net *self = (const delta_net *)base;
    return rule_floats(self) * (int64_t)sizeof(float) +
           recent_rows(self) * raw_columns(self) * dtype_bytes(compute);
}

typedef struct {
    // Saved.
    matrix projected; // [output gate | raw]
    matrix recalled;  // the rule's output
    // Scratch.
    matrix gate_and_norm, gated;
    float *sums;                    // of the projections, and in the backward pass of those two
    matrix vectors;                 // f32: the log rates and the biases, and then their gradients
    matrix flat_taps, taps, d_taps; // f32: as stored, and with a row for each tap
    float *state;            // of a whole row in training, and after draft tokens in generation
    matrix raw;              // generation: a row's recent inputs, and then its new ones
    matrix convolved, mixed; // f32: before and after the activation and the norms
    matrix outputs;          // f32: the rule's, or backward the gradient of `mixed`
    float *norm_sums;
} buffers;

static buffers take_buffers(const delta_net *self, block_room *room) {
    const delta_form *rule = &self->design.rule;
    const int64_t values = value_columns(self), columns = convolved_columns(self);
    const int64_t longest = min64(room->tokens, room->model->job.longest + 1);
    const int64_t at_once = room->training ? longest : min64(longest + DRAFT_LIMIT, SEGMENT_TOKENS);
    const bool generates = room->model->job.kind == JOB_GENERATE;
    buffers own = {.projected = room_saved(room, room->compute, self->inputs.outputs)};
    own.recalled = room_saved(room, room->compute, values);
    own.gate_and_norm = room_scratch(room, room->compute, 2 * values);
    own.gated = room_scratch(room, room->compute, values);
    own.sums = room_scratch(room, DTYPE_F32,
                            max64(joined_sum_columns(room->model, &self->inputs),
                                  room->training ? 3 * values : 0))
                   .data;
    own.vectors = room_rows(room, DTYPE_F32, 4, rule->value_heads);
    own.flat_taps = room_rows(room, DTYPE_F32, columns, self->design.taps);
    own.taps = room_rows(room, DTYPE_F32, self->design.taps, columns);
    own.d_taps = room_rows(room, DTYPE_F32, room->training ? self->design.taps : 0, columns);
    own.state = take_elements(
        &room->scratch, DTYPE_F32,
        max64(rule_floats(self), room->training ? delta_scratch_floats(rule, longest) : 0));
    own.raw =
        room_rows(room, room->compute, generates ? recent_rows(self) + longest + DRAFT_LIMIT : 0,
                  raw_columns(self));
    own.mixed = room_rows(room, DTYPE_F32, at_once, columns);
    own.convolved = room->training ? room_rows(room, DTYPE_F32, at_once, columns) : own.mixed;
    own.outputs = room_rows(room, DTYPE_F32, at_once, room->training ? columns : values);
    own.norm_sums = room_scratch(room, DTYPE_F32, room->training ? 2 * rule->value_heads : 0).data;
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const delta_net *)base, room);
}

// ---- The rule, over some tokens of one row

static delta_form fetch_vectors(pass *p, const delta_net *self, const buffers *own) {
    delta_form rule = self->design.rule;
    vector_fetch(p, self->biases, matrix_rows(own->vectors, 1, 1));
    vector_fetch(p, self->log_rates, matrix_rows(own->vectors, 0, 1));
    vector_fetch(p, self->convolution, own->flat_taps);
    OP(p, transpose, own->taps, own->flat_taps);
    rule.log_rates = matrix_row(own->vectors, 0);
    rule.biases = matrix_row(own->vectors, 1);
    return rule;
}

static matrix raw_of(const delta_net *self, const buffers *own, int64_t first, int64_t count) {
    return matrix_columns(matrix_rows(own->projected, first, count), value_columns(self),
                          raw_columns(self));
}

static matrix gates_of(const delta_net *self, matrix raw) {
    return matrix_columns(raw, convolved_columns(self), raw.columns - convolved_columns(self));
}

static norm_form unit_norm(const delta_net *self) {
    return (norm_form){.epsilon = 1e-6f / (float)self->design.rule.key_size};
}

static matrix unit_scales(const pass *p, const delta_net *self, int64_t part) {
    const int64_t size = self->design.rule.key_size;
    return matrix_dense(p->space->constants + self->unit_scales + part * size, DTYPE_F32, 1, size);
}

// The rule's inputs for the last `count` rows of `raw`.
static matrix mix(pass *p, const delta_net *self, const buffers *own, matrix raw, int64_t count) {
    const matrix convolved = matrix_rows(own->convolved, 0, count),
                 mixed = matrix_rows(own->mixed, 0, count);
    OP(p, convolve, convolved, matrix_columns(raw, 0, convolved.columns), own->taps);
    OP(p, activate, self->design.function, mixed, convolved);
    for (int64_t part = 0; part < 2; part++) {
        const matrix heads = matrix_columns(mixed, part * key_columns(self), key_columns(self));
        OP(p, norm, unit_norm(self), heads, heads, unit_scales(p, self, part), NO_MATRIX);
    }
    return mixed;
}

// One row's tokens, of which the first `skipped` have no output.
typedef struct {
    const delta_net *net;
    const buffers *own;
    delta_form rule;
    matrix raw, recalled;
    int64_t skipped, done;
} row_run;

static void run_until(pass *p, row_run *self, float *state, int64_t end) {
    for (int64_t count; self->done < end; self->done += count) {
        count = min64(SEGMENT_TOKENS, end - self->done);
        const matrix raw = matrix_rows(self->raw, 0, self->done + count);
        const matrix outputs =
            matrix_dense(self->own->outputs.data, DTYPE_F32, count, self->recalled.columns);
        OP(p, delta_rule, &self->rule, outputs, state, mix(p, self->net, self->own, raw, count),
           gates_of(self->net, matrix_rows(raw, self->done, count)));
        const int64_t wanted = min64(max64(self->done + count - self->skipped, 0), count);
        OP(p, convert, matrix_rows(self->recalled, max64(self->done - self->skipped, 0), wanted),
           matrix_rows(outputs, count - wanted, wanted));
    }
}

static matrix state_matrix(const delta_net *self, float *state) {
    const int64_t columns = delta_head_floats(&self->design.rule);
    return matrix_dense(state, DTYPE_F32, self->design.rule.value_heads, columns);
}

// ---- In generation, where a row's state is a tile of the cache

static matrix recent_in(const pass *p, const delta_net *self, float *state, int64_t rows) {
    return matrix_dense(state + rule_floats(self), p->compute, rows, raw_columns(self));
}

// Of the rows from where the run has got to, keeps `more`, and those that the convolution needs.
static void keep_recent(pass *p, const row_run *run, float *state, int64_t more) {
    const int64_t earlier = min64(run->done, run->net->design.taps - 1);
    OP(p, convert, recent_in(p, run->net, state, earlier + more),
       matrix_rows(run->raw, run->done - earlier, earlier + more));
}

static float *state_acquire(pass *p, const delta_net *self, tensor *cache, const recurrence *own) {
    const bool goes_on = own->position && own->source == own->index;
    matrix tile =
        store_acquire(p->store, cache, own->index, goes_on ? ACCESS_UPDATE : ACCESS_REPLACE);
    if (!own->position) {
        OP(p, zero, state_matrix(self, tile.data));
    } else if (!goes_on) {
        OP(p, convert, tile, store_acquire(p->store, cache, own->source, ACCESS_READ));
        store_release(p->store, cache, own->source);
    }
    return tile.data;
}

static void run_through_cache(pass *p, row_run run, tensor *cache, const sequence *row) {
    const delta_net *self = run.net;
    const recurrence *own = &row->recurrence;
    const matrix fresh = run.raw;
    float *state = state_acquire(p, self, cache, own);
    run.done = min64(own->position, self->design.taps - 1);
    run.skipped = run.done + row->position - own->position;
    run.raw = matrix_rows(run.own->raw, 0, run.skipped + fresh.rows);
    OP(p, convert, matrix_rows(run.raw, 0, run.skipped), recent_in(p, self, state, run.skipped));
    OP(p, convert, matrix_rows(run.raw, run.skipped, fresh.rows), fresh);

    const int64_t first_position = row->position - run.skipped; // that of run.raw
    if (own->snapshot_position) {
        run_until(p, &run, state, own->snapshot_position - first_position);
        float *snapshot = store_acquire(p->store, cache, own->snapshot, ACCESS_REPLACE).data;
        OP(p, convert, state_matrix(self, snapshot), state_matrix(self, state));
        keep_recent(p, &run, snapshot, 0);
        store_release(p->store, cache, own->snapshot);
    }
    run_until(p, &run, state, min64(row->length - first_position, run.raw.rows));
    keep_recent(p, &run, state, run.raw.rows - run.done);
    if (run.done < run.raw.rows)
        OP(p, convert, state_matrix(self, run.own->state), state_matrix(self, state));
    run_until(p, &run, run.own->state, run.raw.rows);
    store_release(p->store, cache, own->index);
}

// ---- The two passes

static norm_form output_norm(const pass *p) {
    return (norm_form){.epsilon = p->model->shape.norm.epsilon};
}

static void gate_outputs(pass *p, const delta_net *self, const buffers *own) {
    const int64_t columns = value_columns(self);
    OP(p, convert, matrix_columns(own->gate_and_norm, 0, columns),
       matrix_columns(own->projected, 0, columns));
    normalize_as(p, output_norm(p), self->norm,
                 matrix_columns(own->gate_and_norm, columns, columns), own->recalled);
    OP(p, activate, self->design.gate, own->gated, own->gate_and_norm);
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const delta_net *self = (const delta_net *)base;
    const buffers own = take_buffers(self, &room);
    project_joined(p, &self->inputs, own.projected, x, own.sums);
    const delta_form rule = fetch_vectors(p, self, &own);
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count) {
        const sequence *row = &p->chunk.rows[i];
        row_run run = {self, &own, rule, raw_of(self, &own, first, row->count),
                       .recalled = matrix_rows(own.recalled, first, row->count)};
        if (row->pages) {
            run_through_cache(p, run, room.cache, row);
        } else {
            OP(p, zero, state_matrix(self, own.state));
            run_until(p, &run, own.state, row->count);
        }
    }
    if (!y.columns)
        return;
    gate_outputs(p, self, &own);
    project(p, self->output, y, own.gated);
}

// Turns a whole row's raw inputs into their gradient.
static void row_backward(pass *p, const delta_net *self, const buffers *own, const delta_form *rule,
                         matrix raw, matrix d_recalled) {
    const matrix mixed = mix(p, self, own, raw, raw.rows),
                 convolved = matrix_rows(own->convolved, 0, raw.rows);
    const matrix gradient = matrix_rows(own->outputs, 0, raw.rows);
    const delta_gradients sums = {matrix_row(own->vectors, 2), matrix_row(own->vectors, 3)};
    OP(p, delta_rule_backward, rule, gradient, sums, d_recalled, mixed, gates_of(self, raw),
       own->state);
    OP(p, activate, self->design.function, mixed, convolved);
    for (int64_t part = 0, columns = key_columns(self); part < 2; part++)
        OP(p, norm_backward, unit_norm(self), matrix_columns(gradient, part * columns, columns),
           matrix_columns(mixed, part * columns, columns), unit_scales(p, self, part), NO_MATRIX,
           NO_MATRIX, own->norm_sums);
    OP(p, activate_backward, self->design.function, gradient, gradient, convolved);
    OP(p, convolve_backward, matrix_columns(raw, 0, gradient.columns), gradient, own->taps,
       parameter_at(p, self->convolution)->trainable ? own->d_taps : NO_MATRIX);
}

static void rule_backward(pass *p, const delta_net *self, const buffers *own, matrix d_recalled) {
    const delta_form rule = fetch_vectors(p, self, own);
    vector_gradient_fetch(p, self->log_rates, matrix_rows(own->vectors, 2, 1));
    vector_gradient_fetch(p, self->biases, matrix_rows(own->vectors, 3, 1));
    vector_gradient_fetch(p, self->convolution, own->flat_taps);
    OP(p, transpose, own->d_taps, own->flat_taps);
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count) {
        const int64_t count = p->chunk.rows[i].count;
        row_backward(p, self, own, &rule, raw_of(self, own, first, count),
                     matrix_rows(d_recalled, first, count));
    }
    OP(p, transpose, own->flat_taps, own->d_taps);
    vector_gradient_store(p, self->log_rates, matrix_rows(own->vectors, 2, 1));
    vector_gradient_store(p, self->biases, matrix_rows(own->vectors, 3, 1));
    vector_gradient_store(p, self->convolution, own->flat_taps);
}

// The gradient of `projected` takes its place.
static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const delta_net *self = (const delta_net *)base;
    const buffers own = take_buffers(self, &room);
    const int64_t columns = value_columns(self);
    const matrix sums = per_token(p, own.sums, DTYPE_F32, 3 * columns);
    const matrix d_gated = matrix_columns(sums, 2 * columns, columns);
    const matrix d_recalled = matrix_columns(sums, columns, columns);
    gate_outputs(p, self, &own);
    project_backward(p, self->output, d_gated, false, dy, own.gated);
    OP(p, activate_backward, self->design.gate, matrix_columns(sums, 0, 2 * columns), d_gated,
       own.gate_and_norm);
    OP(p, convert, matrix_columns(own.projected, 0, columns), matrix_columns(sums, 0, columns));
    normalize_as_backward(p, output_norm(p), self->norm, d_recalled, own.recalled, own.norm_sums);
    rule_backward(p, self, &own, d_recalled);

    const matrix x = dy; // which is used up
    block_input(p, base, &room, x);
    project_joined_backward(p, &self->inputs, dx, own.projected, x);
}

const block_kind delta_net_kind = {.bytes = sizeof(delta_net),
                                   .declare = declare,
                                   .carve = carve,
                                   .state_bytes = state_bytes,
                                   .token_weights = all_block_weights,
                                   .forward = forward,
                                   .backward = backward};
