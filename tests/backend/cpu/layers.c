// Norms, activations, rotary positions and dropout. Slopes come from finite differences.
#include "harness.h"

enum { WIDTH_LIMIT = 300, ROW_LIMIT = 150 };
static const double NUDGE = 1e-6;

static void standardize(double *to, const double *x, int width, norm_form form) {
    double mean = 0, variance = 0;
    for (int j = 0; form.centered && j < width; j++)
        mean += x[j] / width;
    for (int j = 0; j < width; j++)
        variance += (x[j] - mean) * (x[j] - mean) / width;
    for (int j = 0; j < width; j++)
        to[j] = (x[j] - mean) / sqrt(variance + form.epsilon);
}

// The slope of sum(upstream * standardized(x)) along x[at].
static double norm_slope(double *x, const double *upstream, int width, int at, norm_form form) {
    double above[WIDTH_LIMIT], below[WIDTH_LIMIT], value = x[at], slope = 0;
    x[at] = value + NUDGE;
    standardize(above, x, width, form);
    x[at] = value - NUDGE;
    standardize(below, x, width, form);
    x[at] = value;
    for (int j = 0; j < width; j++)
        slope += upstream[j] * (above[j] - below[j]) / (2 * NUDGE);
    return slope;
}

static void check_norm(norm_form form, int rows, int runs, int width) {
    describe("norm, centered %d, %d by %d by %d", form.centered, rows, runs, width);
    matrix x = random_matrix(random_type(), rows, runs * width, 3);
    matrix y = random_matrix(random_type(), rows, runs * width, 1);
    matrix weight = random_matrix(random_type(), 1, width, 1);
    matrix bias = form.centered ? random_matrix(random_type(), 1, width, 1) : NO_MATRIX;
    matrix dy = random_matrix(DTYPE_F32, rows, runs * width, 1), dx = copy_of(dy);
    matrix start = random_matrix(DTYPE_F32, 2, width, 1), sums = copy_of(start);
    float *scratch = random_matrix(DTYPE_F32, 1, 2 * rows * runs, 1).data;
    RUN(threaded, norm, form, y, x, weight, bias);
    RUN(threaded, norm_backward, form, dx, x, weight, matrix_rows(sums, 0, 1),
        matrix_rows(sums, 1, 1), scratch);

    double in[WIDTH_LIMIT], out[WIDTH_LIMIT], upstream[WIDTH_LIMIT], added[2][WIDTH_LIMIT] = {{0}};
    for (int run = 0; run < rows * runs; run++) {
        const int i = run / runs, first = run % runs * width, probe = run * 7 % width;
        for (int j = 0; j < width; j++)
            in[j] = get(x, i, first + j);
        standardize(out, in, width, form);
        for (int j = 0; j < width; j++) {
            double gain = form.weight_offset + get(weight, 0, j);
            EXPECT_NEAR(y, i, first + j, out[j] * gain + (bias.columns ? get(bias, 0, j) : 0),
                        2e-6);
            upstream[j] = get(dy, i, first + j) * gain;
            added[0][j] += get(dy, i, first + j) * out[j];
            added[1][j] += get(dy, i, first + j);
        }
        EXPECT_NEAR(dx, i, first + probe, norm_slope(in, upstream, width, probe, form), 2e-6);
    }
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < width; j++)
            EXPECT_NEAR(sums, i, j, get(start, i, j) + added[i][j], 1e-6 * rows * runs);

    for (int i = 0; i < rows; i++)
        RUN(serial, norm_backward, form, matrix_rows(dy, i, 1), matrix_rows(x, i, 1), weight,
            matrix_rows(start, 0, 1), matrix_rows(start, 1, 1), scratch);
    EXPECT(same_bits(dx, dy) && same_bits(sums, start));
    free_matrices();
}

static double activated(activation function, double x) {
    if (function == ACTIVATION_SILU)
        return x / (1 + exp(-x));
    if (function == ACTIVATION_GELU)
        return x * (1 + erf(x / sqrt(2))) / 2;
    if (function == ACTIVATION_GELU_TANH)
        return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    return function == ACTIVATION_SIGMOID ? 1 / (1 + exp(-x)) : fmax(x, 0);
}

static void check_activation(activation function, bool gated, dtype type, double range) {
    enum { ROWS = 40, WIDTH = 211 };
    describe("activation %d, gated %d, up to %g", function, gated, range);
    matrix x = random_matrix(type, ROWS, gated ? 2 * WIDTH : WIDTH, range), dx = copy_of(x);
    matrix dy = random_matrix(type, ROWS, WIDTH, 1), y = copy_of(dy);
    put(x, 0, WIDTH - 1, get(x, 0, 0));
    put(dx, 0, WIDTH - 1, get(x, 0, 0));
    RUN(threaded, activate, function, y, x);
    RUN(threaded, activate_backward, function, dx, dy, dx);
    EXPECT(gated || get(y, 0, WIDTH - 1) == get(y, 0, 0)); // a tail is computed as a body is
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < WIDTH; j++) {
            double gate = get(x, i, j), up = gated ? get(x, i, WIDTH + j) : 1;
            double value = activated(function, gate),
                   error = 4e-7 * (function == ACTIVATION_SIGMOID ? 1 : fabs(gate));
            double rise = activated(function, gate + NUDGE) - activated(function, gate - NUDGE);
            EXPECT_NEAR(y, i, j, value * up, error * fabs(up));
            EXPECT_NEAR(dx, i, j, get(dy, i, j) * up * rise / (2 * NUDGE), 3e-6 * fabs(up));
            if (gated)
                EXPECT_NEAR(dx, i, WIDTH + j, get(dy, i, j) * value, error);
        }
    put(x, 0, 0, NAN);
    RUN(serial, activate, function, y, x);
    EXPECT(isnan(get(y, 0, 0)));
    free_matrices();
}

// Its slope grows without bound towards zero, so it is checked against the formula's own.
static void check_root_sigmoid(double range) {
    describe("sigmoid of a root, up to %g", range);
    const matrix x = random_matrix(DTYPE_F32, 9, 21, range),
                 dy = random_matrix(DTYPE_F32, 9, 21, 1);
    const matrix y = copy_of(dy), dx = copy_of(dy);
    put(x, 0, 0, 0);
    RUN(threaded, activate, ACTIVATION_ROOT_SIGMOID, y, x);
    RUN(threaded, activate_backward, ACTIVATION_ROOT_SIGMOID, dx, dy, x);
    for (int i = 0; i < x.rows; i++)
        for (int j = 0; j < x.columns; j++) {
            const double given = get(x, i, j), root = sqrt(fmax(fabs(given), 1e-6));
            const double value = 1 / (1 + exp(-root * ((given > 0) - (given < 0))));
            const double slope = fabs(given) < 1e-6 ? 0 : value * (1 - value) / (2 * root);
            EXPECT_NEAR(y, i, j, value, 4e-7);
            EXPECT_NEAR(dx, i, j, get(dy, i, j) * slope, 4e-7 / root);
        }
    free_matrices();
}

static double clamped_swiglu(swiglu_form form, double gate, double up) {
    gate = fmin(gate, form.limit);
    return (fmax(fmin(up, form.limit), -form.limit) + 1) * gate / (1 + exp(-form.alpha * gate));
}

static void check_swiglu(dtype type, int width, bool halves) {
    describe("clamped SwiGLU, %d wide", width);
    const swiglu_form form = {1.702f, 2.3f, halves};
    matrix x = random_matrix(type, 40, 2 * width, 4), dx = copy_of(x);
    matrix dy = random_matrix(type, x.rows, width, 1), y = copy_of(dy);
    RUN(threaded, swiglu, form, y, x);
    RUN(threaded, swiglu_backward, form, dx, dy);
    for (int i = 0; i < x.rows; i++)
        for (int j = 0; j < width; j++) {
            const int at_gate = halves ? j : 2 * j, at_up = at_gate + (halves ? width : 1);
            const double gate = get(x, i, at_gate), up = get(x, i, at_up);
            const double value = clamped_swiglu(form, gate, up), step = 1e-8;
            const double by_gate = (clamped_swiglu(form, gate + step, up) - value) / step;
            const double by_up = (clamped_swiglu(form, gate, up + step) - value) / step;
            EXPECT_NEAR(y, i, j, value, 2e-6);
            EXPECT_NEAR(dx, i, at_gate, get(dy, i, j) * by_gate, 3e-6);
            EXPECT_NEAR(dx, i, at_up, get(dy, i, j) * by_up, 3e-6);
        }
    free_matrices();
}

static void check_soft_cap(float cap, double range) {
    describe("soft cap of %g, up to %g", cap, range);
    matrix x = random_matrix(DTYPE_F32, 40, 211, range), y = copy_of(x);
    matrix dy = random_matrix(random_type(), x.rows, x.columns, 1), dx = copy_of(dy);
    RUN(threaded, soft_cap, y, cap);
    RUN(threaded, soft_cap_backward, dx, y, cap);
    for (int i = 0; i < x.rows; i++)
        for (int j = 0; j < x.columns; j++) {
            const double bent = tanh(get(x, i, j) / cap);
            EXPECT_NEAR(y, i, j, cap * bent, 3e-7 * fabs(cap * bent));
            EXPECT_NEAR(dx, i, j, get(dy, i, j) * (1 - bent * bent), 1e-6);
        }
    put(y, 0, 0, NAN);
    RUN(serial, soft_cap, y, cap);
    EXPECT(isnan(get(y, 0, 0)));
    free_matrices();
}

static void check_rotate(int head_size, int pairs, unsigned flags) {
    const bool inverse = flags & ROTATE_INVERSE, interleaved = flags & ROTATE_INTERLEAVED;
    describe("rotate %d pairs of %d", pairs, head_size);
    token_place places[ROW_LIMIT];
    for (int i = 0; i < ROW_LIMIT; i++)
        places[i] = (token_place){(int32_t)random_below(1000000), i % 2, 0};
    matrix frequencies = random_matrix(DTYPE_F32, 2, pairs, 1);
    matrix x = random_matrix(random_type(), ROW_LIMIT, 3 * head_size, 1), y = copy_of(x);
    RUN(threaded, rotate, y, head_size, frequencies, 1.25f, places, flags);
    for (int i = 0; i < ROW_LIMIT; i++)
        for (int j = 0; j < x.columns; j++) {
            int at = j % head_size;
            double frequency =
                get(frequencies, places[i].frequency_set, (interleaved ? at / 2 : at) % pairs);
            double angle = (float)(places[i].position * frequency) * (inverse ? -1 : 1);
            double wanted = get(x, i, j);
            if (at < 2 * pairs) {
                const int apart = interleaved ? 1 : pairs;
                double partner = at / apart % 2 ? get(x, i, j - apart) : -get(x, i, j + apart);
                wanted = 1.25 * (wanted * cos(angle) + partner * sin(angle));
            }
            EXPECT_NEAR(y, i, j, wanted, 5e-7);
        }
    free_matrices();
}

// Counts of dropped elements, and of pairs of them, are binomial if the draws are independent.
static void check_dropout(void) {
    describe("dropout");
    token_place places[ROW_LIMIT];
    for (int i = 0; i < ROW_LIMIT; i++)
        places[i] = (token_place){.random_key = (uint64_t)i};
    matrix x = random_matrix(DTYPE_F32, ROW_LIMIT, 501, 1);
    matrix y = copy_of(x), by_row = copy_of(x), elsewhere = copy_of(x);
    RUN(threaded, dropout, (dropout_form){0.25f, 1}, y, places);
    RUN(threaded, dropout, (dropout_form){0.25f, 2}, elsewhere, places);
    double counts[4] = {0}, total = (double)(x.rows * x.columns);
    for (int i = 0; i < x.rows; i++) {
        RUN(serial, dropout, (dropout_form){0.25f, 1}, matrix_rows(by_row, i, 1), &places[i]);
        for (int j = 0; j < x.columns; j++) {
            bool dropped = get(y, i, j) == 0;
            EXPECT_NEAR(y, i, j, dropped ? 0 : get(x, i, j) / 0.75, 2e-7);
            counts[0] += dropped;
            counts[1] += dropped && get(y, i, (j + 1) % x.columns) == 0;
            counts[2] += dropped && get(y, (i + 1) % x.rows, j) == 0;
            counts[3] += dropped && get(elsewhere, i, j) == 0;
        }
    }
    EXPECT(same_bits(y, by_row));
    for (int i = 0; i < 4; i++) {
        double mean = total / (i ? 16 : 4);
        EXPECT(fabs(counts[i] - mean) < 5 * sqrt(mean));
    }
    free_matrices();
}

void check_layers(void) {
    check_root_sigmoid(3e-6);
    check_root_sigmoid(30);
    for (int i = 0; i < 4; i++) {
        norm_form form = {i % 2, 1e-3f, i < 2 ? 0 : 1};
        check_norm(form, 9, 3, 7);
        check_norm(form, ROW_LIMIT, 1, 291);
    }
    for (int i = 0; i < 10; i++) {
        check_activation((activation)(i / 2), i % 2, DTYPE_F32, 6);
        check_activation((activation)(i / 2), i % 2, random_type(), 200);
    }
    check_swiglu(DTYPE_F32, 211, false);
    check_swiglu(random_type(), 37, true);
    check_swiglu(DTYPE_BF16, 13, false);
    check_swiglu(DTYPE_F16, 1, false);
    check_soft_cap(50, 1);
    check_soft_cap(30, 90);
    check_soft_cap(2, 1000);
    check_rotate(64, 32, 0);
    check_rotate(50, 19, ROTATE_INVERSE);
    check_rotate(64, 32, ROTATE_INTERLEAVED);
    check_rotate(51, 19, ROTATE_INTERLEAVED | ROTATE_INVERSE);
    check_rotate(2, 1, 0);
    check_dropout();
}
