// LayerNorm and RMSNorm. A run is one stretch of weight.columns columns; runs count row by row.
#pragma once

#include "backend/cpu/ops/rows.h"

typedef struct {
    float mean, inverse_deviation;
} run_moments;

typedef struct {
    norm_form form;
    matrix y, x, weight, bias; // backward, y is the gradient
    matrix d_weight, d_bias;
    run_moments *moments;
    int64_t runs_per_row;
} norm_job;

INLINE row_view run_of(const norm_job *job, matrix whole, int64_t run) {
    int64_t width = job->weight.columns;
    return row_part(row_of(whole, run / job->runs_per_row), run % job->runs_per_row * width, width);
}

static run_moments measure_run(norm_form form, row_view x) {
    vec sum = {0}, squares = {0};
    for (int64_t i = 0; form.centered && i < x.count; i += LANES)
        sum += load(x, i);
    float mean = vec_sum(sum) / (float)x.count;
    for (int64_t i = 0; i < x.count; i += LANES) {
        vec deviation = vec_first(x.count - i, load(x, i) - mean, (vec){0});
        squares += deviation * deviation;
    }
    return (run_moments){mean, 1 / sqrtf(vec_sum(squares) / (float)x.count + form.epsilon)};
}

INLINE vec standardize(vec x, run_moments moments) {
    return (x - moments.mean) * moments.inverse_deviation;
}

static void norm_task(const void *context, int64_t first, int64_t end) {
    const norm_job job = *(const norm_job *)context;
    row_view weight = row_of(job.weight, 0),
             bias = {job.bias.data, job.bias.type, job.bias.columns};
    for (int64_t run = first; run < end; run++) {
        row_view y = run_of(&job, job.y, run), x = run_of(&job, job.x, run);
        run_moments moments = measure_run(job.form, x);
        for (int64_t i = 0; i < x.count; i += LANES) {
            vec value =
                standardize(load(x, i), moments) * (load(weight, i) + job.form.weight_offset);
            store(y, i, bias.count ? value + load(bias, i) : value);
        }
    }
}

static void op_norm(backend *self, norm_form form, matrix y, matrix x, matrix weight, matrix bias) {
    norm_job job = {form, y, x, weight, bias, .runs_per_row = x.columns / weight.columns};
    cpu_split(self, x.rows * job.runs_per_row, 1, 2 * weight.columns, norm_task, &job);
}

static void moments_task(const void *context, int64_t first, int64_t end) {
    const norm_job *job = context;
    for (int64_t run = first; run < end; run++)
        job->moments[run] = measure_run(job->form, run_of(job, job->x, run));
}

// Threads split the columns, so that each sum over rows has one order.
static void norm_parameters_task(const void *context, int64_t first, int64_t end) {
    const norm_job job = *(const norm_job *)context;
    for (int64_t run = 0; run < job.x.rows * job.runs_per_row; run++) {
        row_view dy = row_part(run_of(&job, job.y, run), first, end - first);
        row_view x = row_part(run_of(&job, job.x, run), first, end - first);
        if (job.d_weight.columns) {
            row_view sums = row_of_floats((float *)job.d_weight.data + first, x.count);
            run_moments moments = job.moments[run];
            for (int64_t i = 0; i < x.count; i += LANES)
                store(sums, i,
                      vec_fma(load(dy, i), standardize(load(x, i), moments), load(sums, i)));
        }
        if (job.d_bias.columns) {
            row_view sums = row_of_floats((float *)job.d_bias.data + first, x.count);
            add_rows(sums, sums, dy);
        }
    }
}

// With g = dy * weight and s = standardized(x): dx = (g - mean(g) - s * mean(g s)) / deviation.
static void norm_input_task(const void *context, int64_t first, int64_t end) {
    const norm_job job = *(const norm_job *)context;
    row_view weight = row_of(job.weight, 0);
    for (int64_t run = first; run < end; run++) {
        row_view gradient = run_of(&job, job.y, run), x = run_of(&job, job.x, run);
        gradient.type = DTYPE_F32;
        run_moments moments = job.moments[run];
        vec sum = {0}, dot = {0};
        for (int64_t i = 0; i < x.count; i += LANES) {
            vec g = load(gradient, i) * (load(weight, i) + job.form.weight_offset);
            store(gradient, i, g);
            sum += g;
            dot += g * standardize(load(x, i), moments);
        }
        float mean = job.form.centered ? vec_sum(sum) / (float)x.count : 0;
        float slope = vec_sum(dot) / (float)x.count;
        for (int64_t i = 0; i < x.count; i += LANES) {
            vec rest = load(gradient, i) - mean - standardize(load(x, i), moments) * slope;
            store(gradient, i, rest * moments.inverse_deviation);
        }
    }
}

static void op_norm_backward(backend *self, norm_form form, matrix gradient, matrix x,
                             matrix weight, matrix d_weight, matrix d_bias, float *scratch) {
    assert(gradient.type == DTYPE_F32);
    norm_job job = {form,
                    gradient,
                    x,
                    weight,
                    NO_MATRIX,
                    d_weight,
                    d_bias,
                    (run_moments *)scratch,
                    x.columns / weight.columns};
    int64_t runs = x.rows * job.runs_per_row;
    cpu_split(self, runs, 1, weight.columns, moments_task, &job);
    if (d_weight.columns || d_bias.columns)
        cpu_split(self, weight.columns, COLUMN_SHARE, runs, norm_parameters_task, &job);
    cpu_split(self, runs, 1, 2 * weight.columns, norm_input_task, &job);
}
