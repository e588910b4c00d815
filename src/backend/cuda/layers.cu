// Norms, activations, rotary positions and dropout.
#include "backend/cuda/kernels.cuh"

// One stretch of a norm's width. Runs count row by row.
struct runs {
    matrix whole;
    int64_t width;

    __host__ __device__ int64_t count() const {
        return whole.rows * (whole.columns / width);
    }
    __device__ matrix operator[](int64_t run) const {
        int64_t each_row = whole.columns / width;
        return matrix_columns(matrix_rows(whole, run / each_row, 1), run % each_row * width, width);
    }
};

struct run_moments {
    float mean, inverse_deviation;

    __device__ octet standardize(const matrix &x, int64_t column) const {
        octet values = load_octet(x, 0, column);
        FOR_OCTET (i)
            values[i] = column + i < x.columns ? (values[i] - mean) * inverse_deviation : 0;
        return values;
    }
};

static __device__ run_moments measure(norm_form form, const matrix &x, int lane) {
    float sum = 0, squares = 0;
    FOR_LANE (column, lane, form.centered ? x.columns : 0) {
        const octet values = load_octet(x, 0, column);
        FOR_OCTET (i)
            sum += values[i];
    }
    const float mean = form.centered ? team_sum(sum) / (float)x.columns : 0;
    FOR_LANE (column, lane, x.columns) {
        const octet deviations = run_moments{mean, 1}.standardize(x, column);
        FOR_OCTET (i)
            squares += deviations[i] * deviations[i];
    }
    return {mean, 1 / sqrtf(team_sum(squares) / (float)x.columns + form.epsilon)};
}

static __device__ octet weighted(norm_form form, octet values, const matrix &weight,
                                 int64_t column) {
    const octet weights = load_octet(weight, 0, column);
    FOR_OCTET (i)
        values[i] *= weights[i] + form.weight_offset;
    return values;
}

static void normalize(backend *self, norm_form form, matrix y, matrix x, matrix weight,
                      matrix bias) {
    const runs inputs = {x, weight.columns}, outputs = {y, weight.columns};
    each_row(self, inputs.count(), inputs.width, [=] __device__(int64_t run, int lane) {
        const matrix from = inputs[run], to = outputs[run];
        const run_moments moments = measure(form, from, lane);
        FOR_LANE (column, lane, from.columns) {
            octet values = weighted(form, moments.standardize(from, column), weight, column);
            const octet shifts = bias.columns ? load_octet(bias, 0, column) : octet{};
            FOR_OCTET (i)
                values[i] += shifts[i];
            store_octet(to, 0, column, values);
        }
    });
}

// With g = dy * weight and s = standardized(x): dx = (g - mean(g) - s * mean(g s)) / deviation.
static __device__ void differentiate(norm_form form, const matrix &slope, const matrix &x,
                                     const matrix &weight, run_moments moments, int lane) {
    float sum = 0, dot = 0;
    FOR_LANE (column, lane, x.columns) {
        const octet g = weighted(form, load_octet(slope, 0, column), weight, column);
        const octet s = moments.standardize(x, column);
        FOR_OCTET (i) {
            sum += g[i];
            dot += g[i] * s[i];
        }
    }
    const float mean = form.centered ? team_sum(sum) / (float)x.columns : 0;
    const float along = team_sum(dot) / (float)x.columns;
    FOR_LANE (column, lane, x.columns) {
        octet g = weighted(form, load_octet(slope, 0, column), weight, column);
        const octet s = moments.standardize(x, column);
        FOR_OCTET (i)
            g[i] = (g[i] - mean - s[i] * along) * moments.inverse_deviation;
        store_octet(slope, 0, column, g);
    }
}

static void norm_backward(backend *self, norm_form form, matrix gradient, matrix x, matrix weight,
                          matrix d_weight, matrix d_bias, float *scratch) {
    const runs inputs = {x, weight.columns}, slopes = {gradient, weight.columns};
    run_moments *moments = (run_moments *)scratch;
    each_row(self, inputs.count(), inputs.width, [=] __device__(int64_t run, int lane) {
        run_moments measured = measure(form, inputs[run], lane);
        if (!lane)
            moments[run] = measured;
    });
    if (d_weight.columns)
        add_column_sums(self, d_weight, inputs.count(),
                        [=] __device__(int64_t run, int64_t column) {
                            octet terms = load_octet(slopes[run], 0, column);
                            const octet s = moments[run].standardize(inputs[run], column);
                            FOR_OCTET (i)
                                terms[i] *= s[i];
                            return terms;
                        });
    if (d_bias.columns)
        add_column_sums(self, d_bias, inputs.count(), [=] __device__(int64_t run, int64_t column) {
            return load_octet(slopes[run], 0, column);
        });
    each_row(self, inputs.count(), inputs.width, [=] __device__(int64_t run, int lane) {
        differentiate(form, slopes[run], inputs[run], weight, moments[run], lane);
    });
}

struct activated {
    float value, slope;
};

// x * sigmoid(u), where u has slope du.
static __device__ activated sigmoid_gate(float x, float u, float du) {
    float sigmoid = 1 / (1 + expf(u < -80 ? 80 : -u));
    return {x * sigmoid, sigmoid + x * du * (sigmoid * (1 - sigmoid))};
}

static __device__ activated apply(activation function, float x) {
    const float linear = 2 * 0.79788456f, cubic = linear * 0.044715f; // tanh(u) = 2 sigmoid(2u) - 1
    const bool silu = function == ACTIVATION_SILU;
    if (silu || function == ACTIVATION_GELU_TANH)
        return sigmoid_gate(x, silu ? x : x * (linear + cubic * x * x),
                            silu ? 1 : linear + 3 * cubic * x * x);
    if (function == ACTIVATION_SIGMOID) {
        const float sigmoid = sigmoid_gate(1, x, 0).value;
        return {sigmoid, sigmoid * (1 - sigmoid)};
    }
    if (function == ACTIVATION_RELU)
        return x <= 0 ? activated{0, 0} : activated{x, 1};
    float below = 0.5f * erfcf(-0.70710678f * x);
    return {x * below, below + x * expf(-0.5f * x * x) * 0.39894228f};
}

// x = [gate | up], where there may be no up.
struct gated {
    matrix gate, up;

    gated(matrix x, int64_t width)
        : gate(matrix_columns(x, 0, width)), up(matrix_columns(x, width, x.columns - width)) {
    }

    __device__ octet factors(int64_t row, int64_t column) const {
        return up.columns ? load_octet(up, row, column) : octet{{1, 1, 1, 1, 1, 1, 1, 1}};
    }
};

static void activate(backend *self, activation function, matrix y, matrix x) {
    const gated inputs(x, y.columns);
    each_octet(self, y.rows, y.columns, [=] __device__(int64_t row, int64_t column) {
        octet values = load_octet(inputs.gate, row, column);
        const octet factors = inputs.factors(row, column);
        FOR_OCTET (i)
            values[i] = apply(function, values[i]).value * factors[i];
        store_octet(y, row, column, values);
    });
}

static void activate_backward(backend *self, activation function, matrix dx, matrix dy, matrix x) {
    const gated inputs(x, dy.columns), slopes(dx, dy.columns);
    each_octet(self, dy.rows, dy.columns, [=] __device__(int64_t row, int64_t column) {
        const octet gates = load_octet(inputs.gate, row, column);
        const octet factors = inputs.factors(row, column), gradient = load_octet(dy, row, column);
        octet d_gate, d_up;
        FOR_OCTET (i) {
            const activated f = apply(function, gates[i]);
            d_gate[i] = gradient[i] * (f.slope * factors[i]);
            d_up[i] = gradient[i] * f.value;
        }
        store_octet(slopes.gate, row, column, d_gate);
        if (slopes.up.columns)
            store_octet(slopes.up, row, column, d_up);
    });
}

struct clamped_swiglu {
    float value, by_gate, by_up;

    __device__ clamped_swiglu(swiglu_form form, float gate, float up) {
        const float low = gate > form.limit ? form.limit : gate;
        const bool clamped = fabsf(up) > form.limit;
        const float factor = (clamped ? copysignf(form.limit, up) : up) + 1;
        const activated f = sigmoid_gate(low, low * form.alpha, form.alpha);
        value = f.value * factor;
        by_gate = gate > form.limit ? 0 : f.slope * factor;
        by_up = clamped ? 0 : f.value;
    }
};

static void swiglu(backend *self, swiglu_form form, matrix y, matrix x) {
    each_element(self, y.rows, y.columns, [=] __device__(int64_t row, int64_t column) {
        const int64_t gate = form.halves ? column : 2 * column;
        const int64_t up = gate + (form.halves ? y.columns : 1);
        const clamped_swiglu f(form, load(x, row, gate), load(x, row, up));
        store(y, row, column, f.value);
    });
}

static void swiglu_backward(backend *self, swiglu_form form, matrix x, matrix dy) {
    each_element(self, dy.rows, dy.columns, [=] __device__(int64_t row, int64_t column) {
        const int64_t gate = form.halves ? column : 2 * column;
        const int64_t up = gate + (form.halves ? dy.columns : 1);
        const clamped_swiglu f(form, load(x, row, gate), load(x, row, up));
        store(x, row, gate, load(dy, row, column) * f.by_gate);
        store(x, row, up, load(dy, row, column) * f.by_up);
    });
}

static void soft_cap(backend *self, matrix x, float cap) {
    each_element(self, x.rows, x.columns, [=] __device__(int64_t row, int64_t column) {
        store(x, row, column, cap * tanhf(load(x, row, column) / cap));
    });
}

static void soft_cap_backward(backend *self, matrix gradient, matrix y, float cap) {
    each_element(self, y.rows, y.columns, [=] __device__(int64_t row, int64_t column) {
        const float u = load(y, row, column) / cap;
        store(gradient, row, column, load(gradient, row, column) * fmaxf(1 - u * u, 0));
    });
}

static void rotate(backend *self, matrix x, int head_size, matrix frequencies, float scale,
                   const token_place *places, unsigned flags) {
    const int64_t pairs = frequencies.columns, shares = min64(x.columns / head_size, 8);
    each_element(self, x.rows, shares * pairs, [=] __device__(int64_t row, int64_t column) {
        const int64_t i = column % pairs;
        float sine, cosine;
        sincosf((float)places[row].position * load(frequencies, places[row].frequency_set, i),
                &sine, &cosine);
        cosine *= scale;
        sine *= flags & ROTATE_INVERSE ? -scale : scale;
        const bool interleaved = flags & ROTATE_INTERLEAVED;
        const int64_t apart = interleaved ? 1 : pairs;
        for (int64_t low = column / pairs * head_size + (interleaved ? 2 * i : i); low < x.columns;
             low += shares * head_size) {
            float a = load(x, row, low), b = load(x, row, low + apart);
            store(x, row, low, a * cosine - b * sine);
            store(x, row, low + apart, b * cosine + a * sine);
        }
    });
}

static void dropout(backend *self, dropout_form form, matrix x, const token_place *places) {
    each_octet(self, x.rows, x.columns, [=] __device__(int64_t row, int64_t column) {
        const uint64_t key = random_derive(places[row].random_key, form.site);
        octet values = load_octet(x, row, column);
        FOR_OCTET (i)
            values[i] *= dropout_factor(key, column + i, form.probability);
        store_octet(x, row, column, values);
    });
}

void cuda_add_layer_ops(backend_ops *ops) {
    ops->norm = normalize;
    ops->norm_backward = norm_backward;
    ops->activate = activate;
    ops->activate_backward = activate_backward;
    ops->swiglu = swiglu;
    ops->swiglu_backward = swiglu_backward;
    ops->soft_cap = soft_cap;
    ops->soft_cap_backward = soft_cap_backward;
    ops->rotate = rotate;
    ops->dropout = dropout;
}
