// Projections and norms, a tile at a time.
#include "model/exchange.h"

static unsigned accumulating(bool accumulate) {
    return accumulate ? MATMUL_ACCUMULATE : 0;
}

// y = x W', or x W where the weight is transposed. A tile is a run of outputs, or then of inputs.
static void multiply(pass *p, parameter *weight, matrix y, bool accumulate, matrix x) {
    if (p->model->job.kind == JOB_GENERATE && multiplied_tensor(p->model, weight)->shard.ranks) {
        multiply_in_shares(p, weight, y, accumulate, x);
        return;
    }
    for (int64_t tile = 0, row = 0; tile < parameter_tiles(weight); tile++) {
        matrix w = weight_acquire(p, weight, tile);
        if (weight->transposed && !weight->is_quantized)
            OP(p, matmul, y, matrix_columns(x, row, w.rows), w, accumulating(accumulate || row));
        else
            OP(p, matmul, matrix_columns(y, row, w.rows), x, w,
               MATMUL_TRANSPOSE_B | accumulating(accumulate));
        weight_release(p, weight, tile);
        row += w.rows;
    }
}

static void multiply_backward(pass *p, parameter *weight, matrix dx, bool accumulate, matrix dy,
                              matrix x) {
    // The gradient's rows go with the columns of one operand, and its columns with the other.
    matrix by_row = weight->transposed ? x : dy, by_column = weight->transposed ? dy : x;
    for (int64_t tile = 0, row = 0; tile < parameter_tiles(weight); tile++) {
        matrix w = weight_acquire(p, weight, tile);
        if (weight->transposed && !weight->is_quantized)
            OP(p, matmul, matrix_columns(dx, row, w.rows), dy, w,
               MATMUL_TRANSPOSE_B | accumulating(accumulate));
        else
            OP(p, matmul, dx, matrix_columns(dy, row, w.rows), w, accumulating(accumulate || row));
        weight_release(p, weight, tile);
        if (weight->trainable) {
            matrix sums = gradient_acquire(p, weight, tile);
            OP(p, matmul, sums, matrix_columns(by_row, row, w.rows), by_column,
               MATMUL_TRANSPOSE_A | accumulating(!p->first));
            gradient_release(p, weight, tile, sums);
        }
        row += w.rows;
    }
}

static dropout_form adapter_dropout(const pass *p, projection which) {
    return dropout_at(p, p->model->lora_dropout, which.weight, DROP_ADAPTER);
}

// scale * dropout(x) A'. Replaces *x with what was multiplied.
static matrix adapter_down(pass *p, projection which, matrix *x) {
    parameter *down = parameter_at(p, which.weight)->down;
    if (adapter_dropout(p, which).probability > 0) {
        matrix dropped = per_token(p, p->space->dropped, x->type, x->columns);
        OP(p, convert, dropped, *x);
        drop(p, adapter_dropout(p, which), dropped);
        *x = dropped;
    }
    matrix sums = per_token(p, p->space->low_sums, DTYPE_F32, down->shape.rows);
    matrix low = per_token(p, p->space->low, p->compute, down->shape.rows);
    multiply(p, down, sums, false, *x);
    OP(p, scale, low, sums, p->model->lora_scale);
    return low;
}

static void adapter_backward(pass *p, projection which, matrix dx, matrix dy, matrix x) {
    parameter *weight = parameter_at(p, which.weight);
    matrix low = adapter_down(p, which, &x);
    matrix sums = per_token(p, p->space->low_sums, DTYPE_F32, low.columns);
    matrix d_low = per_token(p, p->space->low_gradient, p->compute, low.columns);
    multiply_backward(p, weight->up, sums, false, dy, low);
    OP(p, scale, d_low, sums, p->model->lora_scale);
    if (adapter_dropout(p, which).probability == 0) {
        multiply_backward(p, weight->down, dx, true, d_low, x);
        return;
    }
    matrix d_dropped = per_token(p, p->space->dropped_gradient, DTYPE_F32, x.columns);
    multiply_backward(p, weight->down, d_dropped, false, d_low, x);
    drop(p, adapter_dropout(p, which), d_dropped);
    OP(p, add, dx, dx, d_dropped);
}

bool projection_sums_in_parts(const model *self, projection which) {
    return which.transposed || which.bias != NO_PARAMETER || self->parameters[which.weight].down;
}

void project(pass *p, projection which, matrix y, matrix x) {
    parameter *weight = parameter_at(p, which.weight), *bias = parameter_at(p, which.bias);
    bool aside = y.type != DTYPE_F32 && projection_sums_in_parts(p->model, which);
    matrix sums = aside ? per_token(p, p->space->block.wide, DTYPE_F32, y.columns) : y;
    multiply(p, weight, sums, false, x);
    if (weight->down)
        multiply(p, weight->up, sums, true, adapter_down(p, which, &x));
    if (bias) {
        OP(p, add, y, sums, weight_acquire(p, bias, 0));
        weight_release(p, bias, 0);
    } else if (aside) {
        OP(p, convert, y, sums);
    }
}

void project_backward(pass *p, projection which, matrix dx, bool accumulate, matrix dy, matrix x) {
    parameter *weight = parameter_at(p, which.weight), *bias = parameter_at(p, which.bias);
    multiply_backward(p, weight, dx, accumulate, dy, x);
    if (weight->down)
        adapter_backward(p, which, dx, dy, x);
    matrix d_bias = vector_gradient_acquire(p, bias);
    if (d_bias.columns)
        OP(p, sum_rows, d_bias, dy);
    vector_gradient_release(p, bias, d_bias);
}

void normalize(pass *p, normalizer which, matrix y, matrix x) {
    parameter *weight = parameter_at(p, which.weight), *bias = parameter_at(p, which.bias);
    if (!weight) {
        OP(p, convert, y, x);
        return;
    }
    // Updating takes slots of its own, so it comes before either tile is held.
    apply_update(p, weight, 0);
    matrix shift = bias ? weight_acquire(p, bias, 0) : NO_MATRIX;
    OP(p, norm, p->model->shape.norm, y, x, weight_acquire(p, weight, 0), shift);
    weight_release(p, weight, 0);
    if (bias)
        weight_release(p, bias, 0);
}

void normalize_backward(pass *p, normalizer which, matrix gradient, matrix x) {
    parameter *weight = parameter_at(p, which.weight), *bias = parameter_at(p, which.bias);
    if (!weight)
        return;
    matrix scale = weight_acquire(p, weight, 0);
    matrix d_weight = vector_gradient_acquire(p, weight), d_bias = vector_gradient_acquire(p, bias);
    OP(p, norm_backward, p->model->shape.norm, gradient, x, scale, d_weight, d_bias,
       p->space->norm_sums);
    vector_gradient_release(p, weight, d_weight);
    vector_gradient_release(p, bias, d_bias);
    weight_release(p, weight, 0);
}
