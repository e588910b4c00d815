// Activations, rotary positions and dropout.
#pragma once

#include "backend/cpu/ops/vector.h"

enum { HEAD_SIZE_LIMIT = 512 };

typedef struct {
    vec value, slope;
} activated;

INLINE vec vec_sigmoid(vec u) {
    return 1.0f / (1.0f + vec_exp(vec_select((vec_bits)(u < -80.0f), vec_splat(80), -u)));
}

// x * sigmoid(u), where u has slope du.
INLINE activated sigmoid_gate(vec x, vec u, vec du) {
    vec sigmoid = vec_sigmoid(u);
    return (activated){x * sigmoid, sigmoid + x * du * (sigmoid * (1.0f - sigmoid))};
}

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, good to 1e-7.
INLINE activated exact_gelu(vec x) {
    static const float series[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec t = 1.0f / (1.0f + vec_abs(x) * (0.3275911f * (float)M_SQRT1_2));
    vec sum = vec_splat(1.061405429f), bell = vec_exp(-0.5f * x * x);
    UNROLLED_FOR (int i = 0; i < COUNT_OF(series); i++)
        sum = vec_fma(sum, t, vec_splat(series[i]));
    vec tail = 0.5f * sum * t * bell, below = vec_select((vec_bits)(x < 0.0f), tail, 1.0f - tail);
    return (activated){x * below, below + x * bell * 0.39894228f};
}

INLINE activated root_sigmoid(vec x) {
    const vec_bits clamped = (vec_bits)(vec_abs(x) < 1e-6f);
    const vec root = vec_sqrt(vec_select(clamped, vec_splat(1e-6f), vec_abs(x)));
    const vec sigmoid =
        vec_sigmoid(vec_select((vec_bits)(x < 0.0f), -root, vec_keep((vec_bits)(x != 0.0f), root)));
    return (activated){sigmoid, vec_keep(~clamped, sigmoid * (1.0f - sigmoid) * 0.5f / root)};
}

INLINE activated activate(activation function, vec x) {
    const float linear = 2 * 0.79788456f, cubic = linear * 0.044715f; // tanh(u) = 2 sigmoid(2u) - 1
    if (function == ACTIVATION_SILU)
        return sigmoid_gate(x, x, vec_splat(1));
    if (function == ACTIVATION_GELU_TANH)
        return sigmoid_gate(x, x * (linear + cubic * x * x), linear + 3 * cubic * x * x);
    if (function == ACTIVATION_GELU)
        return exact_gelu(x);
    if (function == ACTIVATION_SIGMOID)
        return (activated){vec_sigmoid(x), vec_sigmoid(x) * (1.0f - vec_sigmoid(x))};
    if (function == ACTIVATION_ROOT_SIGMOID)
        return root_sigmoid(x);
    vec_bits open = ~(vec_bits)(x <= 0.0f);
    return (activated){vec_keep(open, x), vec_keep(open, vec_splat(1))};
}

typedef struct {
    activation function;
    matrix y, x, dx; // backward, y is its gradient
} activation_job;

static void activate_task(const void *context, int64_t first, int64_t end) {
    const activation_job job = *(const activation_job *)context;
    const int64_t width = job.y.columns;
    for (int64_t row = first; row < end; row++) {
        row_view y = row_of(job.y, row), x = row_part(row_of(job.x, row), 0, width);
        row_view up = row_part(x, width, width);
        for (int64_t i = 0; i < width; i += LANES) {
            vec value = activate(job.function, load(x, i)).value;
            store(y, i, job.x.columns > width ? value * load(up, i) : value);
        }
    }
}

static void op_activate(backend *self, activation function, matrix y, matrix x) {
    activation_job job = {function, y, x, NO_MATRIX};
    cpu_split(self, y.rows, 1, 4 * y.columns, activate_task, &job);
}

static void activate_backward_task(const void *context, int64_t first, int64_t end) {
    const activation_job job = *(const activation_job *)context;
    const int64_t width = job.y.columns;
    for (int64_t row = first; row < end; row++) {
        row_view x = row_part(row_of(job.x, row), 0, width), up = row_part(x, width, width);
        row_view dx = row_part(row_of(job.dx, row), 0, width), d_up = row_part(dx, width, width);
        row_view dy = row_of(job.y, row);
        for (int64_t i = 0; i < width; i += LANES) {
            activated f = activate(job.function, load(x, i));
            vec gradient = load(dy, i);
            if (job.x.columns > width) {
                f.slope *= load(up, i);
                store(d_up, i, gradient * f.value);
            }
            store(dx, i, gradient * f.slope);
        }
    }
}

static void op_activate_backward(backend *self, activation function, matrix dx, matrix dy,
                                 matrix x) {
    activation_job job = {function, dy, x, dx};
    cpu_split(self, dy.rows, 1, 4 * dy.columns, activate_backward_task, &job);
}

typedef struct {
    matrix x, frequencies;
    int head_size;
    float scale;
    const token_place *places;
    unsigned flags;
} rotate_job;

static void rotate_task(const void *context, int64_t first, int64_t end) {
    const rotate_job job = *(const rotate_job *)context;
    const int64_t pairs = job.frequencies.columns;
    float cosines[HEAD_SIZE_LIMIT / 2] = {0}, sines[HEAD_SIZE_LIMIT / 2] = {0};
    for (int64_t row = first; row < end; row++) {
        token_place place = job.places[row];
        convert_row(row_of_floats(sines, pairs), row_of(job.frequencies, place.frequency_set));
        for (int64_t i = 0; i < pairs; i++) {
            const float angle = (float)place.position * sines[i];
            sines[i] = sinf(angle);
            cosines[i] = cosf(angle);
        }
        for (int64_t head = 0; head < job.x.columns; head += job.head_size) {
            const row_view both = row_part(row_of(job.x, row), head, 2 * pairs);
            const row_view low = row_part(both, 0, pairs), high = row_part(both, pairs, pairs);
            for (int64_t i = 0; i < pairs; i += LANES) {
                vec cosine = vec_load(cosines + i) * job.scale;
                vec sine =
                    vec_load(sines + i) * (job.flags & ROTATE_INVERSE ? -job.scale : job.scale);
                if (job.flags & ROTATE_INTERLEAVED) {
                    const column_pairs x = load_pairs(both, i);
                    store_pairs(both, i,
                                (column_pairs){x.even * cosine - x.odd * sine,
                                               x.odd * cosine + x.even * sine});
                    continue;
                }
                vec a = load(low, i), b = load(high, i);
                store(low, i, a * cosine - b * sine);
                store(high, i, b * cosine + a * sine);
            }
        }
    }
}

static void op_rotate(backend *self, matrix x, int head_size, matrix frequencies, float scale,
                      const token_place *places, unsigned flags) {
    assert(2 * frequencies.columns <= head_size && head_size <= HEAD_SIZE_LIMIT);
    rotate_job job = {x, frequencies, head_size, scale, places, flags};
    cpu_split(self, x.rows, 1, x.columns + 32 * frequencies.columns, rotate_task, &job);
}

typedef struct {
    dropout_form form;
    matrix x;
    const token_place *places;
} dropout_job;

static void dropout_task(const void *context, int64_t first, int64_t end) {
    const dropout_job job = *(const dropout_job *)context;
    for (int64_t row = first; row < end; row++) {
        uint64_t key = random_derive(job.places[row].random_key, job.form.site);
        row_view x = row_of(job.x, row);
        for (int64_t i = 0; i < x.count; i += LANES)
            store(x, i, load(x, i) * dropout_factors(key, i, job.form.probability));
    }
}

static void op_dropout(backend *self, dropout_form form, matrix x, const token_place *places) {
    if (form.probability > 0)
        cpu_split(self, x.rows, 1, 2 * x.columns, dropout_task, &(dropout_job){form, x, places});
}
