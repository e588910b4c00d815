// Functions that bound their values: soft-capping, and the clamped SwiGLU.
#pragma once

#include "backend/cpu/ops/pointwise.h"

// cap * tanh(x / cap). Near zero 1 - exp would cancel, so a polynomial takes over.
INLINE vec vec_soft_cap(vec x, float cap) {
    static const float series[] = {2.06390888e-2f, -5.37397156e-2f, 0.133314422f, -0.333332819f};
    const vec u = x * (1 / cap), square = u * u, decay = vec_exp(-2.0f * vec_abs(u));
    vec sum = vec_splat(-5.70498873e-3f);
    UNROLLED_FOR (int i = 0; i < COUNT_OF(series); i++)
        sum = vec_fma(sum, square, vec_splat(series[i]));
    const vec far = (1.0f - decay) / (1.0f + decay) * cap;
    return vec_select((vec_bits)(square < 0.39f), vec_fma(sum * square, x, x),
                      vec_select((vec_bits)(x < 0.0f), -far, far));
}

// Its slope where its value is y. An infinite y, as of a masked score, has none.
INLINE vec vec_soft_cap_slope(vec y, float cap) {
    const vec u = y * (1 / cap), slope = 1.0f - u * u;
    return vec_keep(~(vec_bits)(slope < 0.0f), slope);
}

typedef struct {
    matrix values, gradient;
    float cap;
} cap_job;

static void soft_cap_task(const void *context, int64_t first, int64_t end) {
    const cap_job job = *(const cap_job *)context;
    for (int64_t row = first; row < end; row++) {
        const row_view x = row_of(job.values, row);
        for (int64_t i = 0; i < x.count; i += LANES)
            store(x, i, vec_soft_cap(load(x, i), job.cap));
    }
}

static void op_soft_cap(backend *self, matrix x, float cap) {
    cpu_split(self, x.rows, 1, 4 * x.columns, soft_cap_task, &(cap_job){x, .cap = cap});
}

static void soft_cap_backward_task(const void *context, int64_t first, int64_t end) {
    const cap_job job = *(const cap_job *)context;
    for (int64_t row = first; row < end; row++) {
        const row_view y = row_of(job.values, row), gradient = row_of(job.gradient, row);
        for (int64_t i = 0; i < y.count; i += LANES)
            store(gradient, i, load(gradient, i) * vec_soft_cap_slope(load(y, i), job.cap));
    }
}

static void op_soft_cap_backward(backend *self, matrix gradient, matrix y, float cap) {
    cpu_split(self, y.rows, 1, y.columns, soft_cap_backward_task, &(cap_job){y, gradient, cap});
}

// The product's value, and its slopes along the gates, which are even, and the ups.
INLINE vec clamped_swiglu(swiglu_form form, column_pairs x, column_pairs *slopes) {
    const vec limit = vec_splat(form.limit);
    const vec_bits high_gate = (vec_bits)(x.even > limit);
    const vec_bits high_up = (vec_bits)(x.odd > limit), low_up = (vec_bits)(x.odd < -limit);
    const vec gate = vec_select(high_gate, limit, x.even);
    const vec factor = vec_select(high_up, limit, vec_select(low_up, -limit, x.odd)) + 1.0f;
    const activated f = sigmoid_gate(gate, gate * form.alpha, vec_splat(form.alpha));
    *slopes = (column_pairs){vec_keep(~high_gate, f.slope * factor),
                             vec_keep(~(high_up | low_up), f.value)};
    return f.value * factor;
}

typedef struct {
    swiglu_form form;
    matrix y, x; // backward, y is its gradient
} swiglu_job;

INLINE column_pairs load_gated(swiglu_form form, row_view x, int64_t at) {
    const int64_t half = x.count / 2;
    return form.halves
               ? (column_pairs){load(row_part(x, 0, half), at), load(row_part(x, half, half), at)}
               : load_pairs(x, at);
}

INLINE void store_gated(swiglu_form form, row_view x, int64_t at, column_pairs both) {
    const int64_t half = x.count / 2;
    if (!form.halves) {
        store_pairs(x, at, both);
        return;
    }
    store(row_part(x, 0, half), at, both.even);
    store(row_part(x, half, half), at, both.odd);
}

static void swiglu_task(const void *context, int64_t first, int64_t end) {
    const swiglu_job job = *(const swiglu_job *)context;
    for (int64_t row = first; row < end; row++) {
        const row_view y = row_of(job.y, row), x = row_of(job.x, row);
        column_pairs unused;
        for (int64_t i = 0; i < y.count; i += LANES)
            store(y, i, clamped_swiglu(job.form, load_gated(job.form, x, i), &unused));
    }
}

static void op_swiglu(backend *self, swiglu_form form, matrix y, matrix x) {
    cpu_split(self, y.rows, 1, 4 * y.columns, swiglu_task, &(swiglu_job){form, y, x});
}

static void swiglu_backward_task(const void *context, int64_t first, int64_t end) {
    const swiglu_job job = *(const swiglu_job *)context;
    for (int64_t row = first; row < end; row++) {
        const row_view dy = row_of(job.y, row), x = row_of(job.x, row);
        for (int64_t i = 0; i < dy.count; i += LANES) {
            column_pairs slopes;
            clamped_swiglu(job.form, load_gated(job.form, x, i), &slopes);
            store_gated(job.form, x, i,
                        (column_pairs){load(dy, i) * slopes.even, load(dy, i) * slopes.odd});
        }
    }
}

static void op_swiglu_backward(backend *self, swiglu_form form, matrix x, matrix dy) {
    cpu_split(self, dy.rows, 1, 4 * dy.columns, swiglu_backward_task, &(swiglu_job){form, dy, x});
}
