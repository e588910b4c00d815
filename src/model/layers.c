#include "model/layers.h"

#include "model/parallelism.h"
#include "model/update.h"
#include "model/weights.h"

#include <assert.h>

// ---- Products with one weight

static void multiply_expert_soon(pass *p, tile_queue *queue, parameter *weight, int expert,
                                 matrix y, bool accumulate, matrix x) {
    const int64_t tiles = expert_tiles(weight);
    for (int64_t tile = expert * tiles; tile < (expert + 1) * tiles; tile++) {
        const portion span = weight_tile_span(p->model, weight, tile);
        tile_queue_add(p, queue, weight, tile, span, y,
                       accumulate || (span.first && rows_are_inputs(weight)), x);
    }
}

void multiply_by_tiles(pass *p, tile_queue *queue, parameter *weight, matrix y, bool accumulate,
                       matrix x) {
    multiply_expert_soon(p, queue, weight, 0, y, accumulate, x);
}

void multiply_by_weight(pass *p, parameter *weight, matrix y, bool accumulate, matrix x) {
    tile_queue queue;
    tile_queue_begin(&queue);
    p->space->parallelism->multiply(p, &queue, weight, y, accumulate, x);
    tile_queue_finish(p, &queue);
}

void add_tile_gradient(pass *p, parameter *weight, int64_t tile, matrix dy, matrix x) {
    if (!weight->trainable)
        return;
    // The gradient's rows go with the columns of one operand, and its columns with the other.
    matrix by_row = rows_are_inputs(weight) ? x : dy, by_column = rows_are_inputs(weight) ? dy : x;
    // A sequence gives an expert any number of tokens, and not only an even one.
    const unsigned summing = MATMUL_TRANSPOSE_A | (weight->shape.experts ? MATMUL_UNPAIRED : 0);
    const portion span = weight_tile_span(p->model, weight, tile);
    matrix sums = gradient_acquire(p, weight, tile);
    if (dy.rows)
        OP(p, matmul, sums, matrix_columns(by_row, span.first, span.count), by_column,
           summing | (p->first ? 0 : MATMUL_ACCUMULATE));
    else if (p->first)
        OP(p, zero, sums);
    gradient_release(p, weight, tile, sums);
}

// The expert may have no rows. A weight that is not a bank is expert 0.
static void multiply_expert_backward(pass *p, parameter *weight, int expert, matrix dx,
                                     bool accumulate, matrix dy, matrix x) {
    const int64_t tiles = expert_tiles(weight);
    tile_queue queue;
    tile_queue_begin(&queue);
    for (int64_t tile = expert * tiles; tile < (expert + 1) * tiles; tile++) {
        tile_queue_add_backward(p, &queue, weight, tile, dx, accumulate, dy);
        add_tile_gradient(p, weight, tile, dy, x);
    }
    tile_queue_finish(p, &queue);
}

static void multiply_backward(pass *p, parameter *weight, matrix dx, bool accumulate, matrix dy,
                              matrix x) {
    multiply_expert_backward(p, weight, 0, dx, accumulate, dy, x);
}

// ---- LoRA

adapter_buffers adapter_carve(const model *owner, arena *memory) {
    const dtype compute = owner->job.compute;
    int64_t tokens = owner->geometry.chunk_tokens, rank = 0, inputs = 0;
    for (int i = 0; i < owner->shape.parameter_count; i++) {
        const parameter *down = owner->parameters[i].down;
        rank = max64(rank, down ? parameter_rows(down) : 0);
        if (down && owner->job.kind == JOB_TRAIN && owner->lora_dropout > 0)
            inputs = max64(inputs, down->shape.columns);
    }
    adapter_buffers own;
    own.low = take_elements(memory, compute, tokens * rank);
    own.d_low = take_elements(memory, compute, tokens * rank);
    own.low_sums = take_elements(memory, DTYPE_F32, tokens * rank);
    own.dropped = take_elements(memory, compute, tokens * inputs);
    own.d_dropped = take_elements(memory, DTYPE_F32, tokens * inputs);
    return own;
}

static dropout_form adapter_dropout(const pass *p, projection which) {
    return dropout_at(p, p->model->lora_dropout, which.weight, DROP_ADAPTER);
}

// scale * dropout(x) A'. Replaces *x with what was multiplied.
static matrix adapter_down(pass *p, projection which, matrix *x) {
    parameter *down = parameter_at(p, which.weight)->down;
    if (adapter_dropout(p, which).probability > 0) {
        matrix dropped = per_token(p, p->space->adapter.dropped, x->type, x->columns);
        OP(p, convert, dropped, *x);
        drop(p, adapter_dropout(p, which), dropped);
        *x = dropped;
    }
    matrix sums = per_token(p, p->space->adapter.low_sums, DTYPE_F32, down->shape.rows);
    matrix low = per_token(p, p->space->adapter.low, p->compute, down->shape.rows);
    multiply_by_weight(p, down, sums, false, *x);
    OP(p, scale, low, sums, parameter_at(p, which.weight)->lora_scale);
    return low;
}

void add_adapter_term(pass *p, projection which, matrix sums, matrix x) {
    parameter *weight = parameter_at(p, which.weight);
    if (weight->down)
        multiply_by_weight(p, weight->up, sums, true, adapter_down(p, which, &x));
}

void adapter_backward(pass *p, projection which, matrix dx, matrix dy, matrix x) {
    parameter *weight = parameter_at(p, which.weight);
    if (!weight->down)
        return;
    matrix low = adapter_down(p, which, &x);
    matrix sums = per_token(p, p->space->adapter.low_sums, DTYPE_F32, low.columns);
    matrix d_low = per_token(p, p->space->adapter.d_low, p->compute, low.columns);
    multiply_backward(p, weight->up, sums, false, dy, low);
    OP(p, scale, d_low, sums, weight->lora_scale);
    if (adapter_dropout(p, which).probability == 0) {
        multiply_backward(p, weight->down, dx, true, d_low, x);
        return;
    }
    matrix d_dropped = per_token(p, p->space->adapter.d_dropped, DTYPE_F32, x.columns);
    multiply_backward(p, weight->down, d_dropped, false, d_low, x);
    drop(p, adapter_dropout(p, which), d_dropped);
    OP(p, add, dx, dx, d_dropped);
}

void expert_factors_backward(pass *p, parameter *bank, int expert, matrix dx, matrix dy, matrix x) {
    const adapter_buffers *own = &p->space->adapter;
    const int64_t rank = parameter_rows(bank->down);
    const matrix sums = matrix_dense(own->low_sums, DTYPE_F32, dy.rows, rank);
    const matrix low = matrix_dense(own->low, p->compute, dy.rows, rank);
    const matrix d_low = matrix_dense(own->d_low, p->compute, dy.rows, rank);
    tile_queue queue;
    tile_queue_begin(&queue);
    multiply_expert_soon(p, &queue, bank->down, expert, sums, false, x);
    tile_queue_finish(p, &queue);
    OP(p, scale, low, sums, bank->lora_scale);
    multiply_expert_backward(p, bank->up, expert, sums, false, dy, low);
    OP(p, scale, d_low, sums, bank->lora_scale);
    multiply_expert_backward(p, bank->down, expert, dx, true, d_low, x);
}

// ---- Projections

// Whether the outputs are summed in several steps, and so have to stay in f32 until the last.
static bool sums_in_steps(const model *owner, projection which) {
    const parameter *weight = &owner->parameters[which.weight];
    return weight->shape.transposed || which.bias != NO_PARAMETER || weight->down ||
           multiplies_by_codes(weight);
}

// From the weight's product to y, which `sums` may be.
static void finish_projection(pass *p, projection which, matrix y, matrix sums, matrix x) {
    parameter *bias = parameter_at(p, which.bias);
    add_adapter_term(p, which, sums, x);
    if (bias) {
        OP(p, add, y, sums, weight_acquire(p, bias, 0).codes);
        weight_release(p, bias, 0);
    } else if (sums.type != y.type) {
        OP(p, convert, y, sums);
    }
}

void project(pass *p, projection which, matrix y, matrix x) {
    assert(y.type == DTYPE_F32);
    multiply_by_weight(p, parameter_at(p, which.weight), y, false, x);
    finish_projection(p, which, y, y, x);
}

void project_from(pass *p, projection which, matrix y, matrix x, int64_t first) {
    parameter *weight = parameter_at(p, which.weight);
    if (p->space->parallelism != &on_its_own || sums_in_steps(p->model, which) ||
        weight->is_quantized || weight->trainable) {
        project(p, which, y, x);
        return;
    }
    for (int64_t tile = 0; tile < parameter_tiles(weight); tile++) {
        const portion span = weight_tile_span(p->model, weight, tile);
        const int64_t skipped = max64(first - span.first, 0), rows = span.count - skipped;
        if (rows <= 0)
            continue;
        const weight_view w = weight_acquire(p, weight, tile);
        OP(p, matmul_weight, matrix_columns(y, span.first + skipped, rows), x,
           weight_rows(w, skipped, rows), MATMUL_TRANSPOSE_B);
        weight_release(p, weight, tile);
    }
}

void project_backward(pass *p, projection which, matrix dx, bool accumulate, matrix dy, matrix x) {
    parameter *weight = parameter_at(p, which.weight), *bias = parameter_at(p, which.bias);
    multiply_backward(p, weight, dx, accumulate, dy, x);
    adapter_backward(p, which, dx, dy, x);
    matrix d_bias = vector_gradient_acquire(p, bias);
    if (d_bias.columns)
        OP(p, sum_rows, d_bias, dy);
    vector_gradient_release(p, bias, d_bias);
}

joined_projection add_joined_projection(builder *parts, const char *const *modules, int64_t inputs,
                                        const int64_t *outputs, int count, bool biased) {
    joined_projection result = {.count = count > 1 && modules[1] ? count : 1};
    assert(count <= COUNT_OF(result.parts));
    for (int i = 0; i < count; i++)
        result.outputs += outputs[i];
    for (int i = 0; i < result.count; i++)
        result.parts[i] = add_projection(parts, modules[i], inputs,
                                         result.count > 1 ? outputs[i] : result.outputs, biased);
    return result;
}

static int64_t outputs_of(const model *owner, projection which) {
    return parameter_outputs(&owner->parameters[which.weight]);
}

int64_t joined_sum_columns(const model *owner, const joined_projection *which) {
    int64_t columns = 0;
    for (int i = 0; i < which->count; i++)
        if (sums_in_steps(owner, which->parts[i]))
            columns = max64(columns, outputs_of(owner, which->parts[i]));
    return columns;
}

// The parts are multiplied together, as far as there is room for the sums that they set aside.
void project_joined(pass *p, const joined_projection *which, matrix y, matrix x, float *sums) {
    const int64_t room = joined_sum_columns(p->model, which);
    matrix results[COUNT_OF(which->parts)], products[COUNT_OF(which->parts)];
    tile_queue queue;
    tile_queue_begin(&queue);
    for (int64_t next = 0, finished = 0, column = 0; next < which->count;) {
        for (int64_t used = 0; next < which->count; column += results[next++].columns) {
            const projection part = which->parts[next];
            const int64_t outputs = outputs_of(p->model, part);
            products[next] = results[next] = matrix_columns(y, column, outputs);
            if (y.type != DTYPE_F32 && sums_in_steps(p->model, part)) {
                if (used + outputs > room)
                    break;
                products[next] = per_token(p, sums + used * p->chunk.tokens, DTYPE_F32, outputs);
                used += outputs;
            }
            p->space->parallelism->multiply(p, &queue, parameter_at(p, part.weight), products[next],
                                            false, x);
        }
        tile_queue_finish(p, &queue);
        for (; finished < next; finished++)
            finish_projection(p, which->parts[finished], results[finished], products[finished], x);
    }
}

void project_joined_backward(pass *p, const joined_projection *which, matrix dx, matrix dy,
                             matrix x) {
    for (int64_t i = 0, column = 0; i < which->count; i++) {
        int64_t outputs = outputs_of(p->model, which->parts[i]);
        project_backward(p, which->parts[i], dx, i > 0, matrix_columns(dy, column, outputs), x);
        column += outputs;
    }
}

// ---- Norms

void normalize_as(pass *p, norm_form form, normalizer which, matrix y, matrix x) {
    parameter *weight = parameter_at(p, which.weight), *bias = parameter_at(p, which.bias);
    if (!weight) {
        OP(p, convert, y, x);
        return;
    }
    // Updating takes slots of its own, so it comes before either tile is held.
    apply_update(p, weight, 0);
    matrix shift = bias ? weight_acquire(p, bias, 0).codes : NO_MATRIX;
    OP(p, norm, form, y, x, weight_acquire(p, weight, 0).codes, shift);
    weight_release(p, weight, 0);
    if (bias)
        weight_release(p, bias, 0);
}

void normalize_as_backward(pass *p, norm_form form, normalizer which, matrix gradient, matrix x,
                           float *sums) {
    parameter *weight = parameter_at(p, which.weight), *bias = parameter_at(p, which.bias);
    if (!weight)
        return;
    matrix scale = weight_acquire(p, weight, 0).codes;
    matrix d_weight = vector_gradient_acquire(p, weight), d_bias = vector_gradient_acquire(p, bias);
    OP(p, norm_backward, form, gradient, x, scale, d_weight, d_bias, sums);
    vector_gradient_release(p, weight, d_weight);
    vector_gradient_release(p, bias, d_bias);
    weight_release(p, weight, 0);
}

void normalize(pass *p, normalizer which, matrix y, matrix x) {
    normalize_as(p, p->model->shape.norm, which, y, x);
}

void normalize_runs_backward(pass *p, normalizer which, matrix gradient, matrix x, float *sums) {
    normalize_as_backward(p, p->model->shape.norm, which, gradient, x, sums);
}

void normalize_backward(pass *p, normalizer which, matrix gradient, matrix x) {
    normalize_runs_backward(p, which, gradient, x, p->space->norm_sums);
}
