// The short convolution and the gated delta rule. Slopes come from finite differences.
#include "harness.h"

static void check_convolution(int rows, int columns, int tap_count) {
    describe("convolution of %d by %d with %d taps", rows, columns, tap_count);
    const matrix stored = random_matrix(DTYPE_F32, columns, tap_count, 1);
    const matrix taps = random_matrix(DTYPE_F32, tap_count, columns, 1);
    const matrix start = random_matrix(DTYPE_F32, tap_count, columns, 1), d_taps = copy_of(start);
    const matrix x = random_matrix(random_type(), rows, columns, 1), dx = copy_of(x);
    const matrix dy = random_matrix(DTYPE_F32, rows, columns, 1), y = copy_of(dy),
                 cut = copy_of(dy);
    RUN(threaded, transpose, taps, stored);
    RUN(threaded, convolve, y, x, taps);
    RUN(threaded, convolve_backward, dx, dy, taps, d_taps);
    for (int j = 0; j < columns; j++) {
        for (int t = 0; t < rows; t++) {
            double out = 0, slope = 0;
            for (int back = 0; back < tap_count; back++) {
                const double tap = get(stored, j, tap_count - 1 - back);
                out += t >= back ? tap * get(x, t - back, j) : 0;
                slope += t + back < rows ? tap * get(dy, t + back, j) : 0;
            }
            EXPECT_NEAR(y, t, j, out, 1e-6);
            EXPECT_NEAR(dx, t, j, slope, 1e-6);
        }
        for (int i = 0, back = tap_count - 1; i < tap_count; i++, back--) {
            double sum = get(start, i, j);
            for (int t = back; t < rows; t++)
                sum += get(dy, t, j) * get(x, t - back, j);
            EXPECT_NEAR(d_taps, i, j, sum, 1e-6 * rows);
        }
    }
    for (int t = 0; t < rows; t++) {
        const int first = (int)max64(t - (tap_count - 1), 0);
        RUN(serial, convolve, matrix_rows(cut, t, 1), matrix_rows(x, first, t + 1 - first), taps);
    }
    EXPECT(same_bits(y, cut));
    free_matrices();
}

typedef struct {
    delta_form form;
    matrix inputs, gates, vectors; // the last has the log rates and the biases
    matrix d_out;
    // The reference moves one element of one of those.
    const matrix *moved;
    int64_t row, column;
    double by;
} rule_case;

static double value_of(const rule_case *self, const matrix *from, int64_t row, int64_t column) {
    const bool is_moved = from == self->moved && row == self->row && column == self->column;
    return get(*from, row, column) + (is_moved ? self->by : 0);
}

// One column of one head's values. Returns its sum of d_out * out, and checks `out` if given one.
static double run_line(const rule_case *self, int head, int line, matrix out) {
    const delta_form *form = &self->form;
    const int size = form->key_size, keys = form->key_heads * size;
    const int first = head / (form->value_heads / form->key_heads) * size;
    const int column = head * form->value_size + line;
    double state[DELTA_SIZE_LIMIT] = {0}, total = 0;
    for (int t = 0; t < self->inputs.rows; t++) {
        const double step = value_of(self, &self->gates, t, form->value_heads + head) +
                            value_of(self, &self->vectors, 1, head);
        const double decay = exp(-exp(value_of(self, &self->vectors, 0, head)) * log1p(exp(step)));
        double error = value_of(self, &self->inputs, t, 2 * keys + column), sum = 0;
        for (int i = 0; i < size; i++) {
            state[i] *= decay;
            error -= state[i] * value_of(self, &self->inputs, t, keys + first + i);
        }
        error /= 1 + exp(-value_of(self, &self->gates, t, head));
        for (int i = 0; i < size; i++) {
            state[i] += error * value_of(self, &self->inputs, t, keys + first + i);
            sum += state[i] * value_of(self, &self->inputs, t, first + i);
        }
        if (out.columns)
            EXPECT_NEAR(out, t, column, sum, 1e-5);
        total += sum * get(self->d_out, t, column);
    }
    return total;
}

static double run_reference(const rule_case *self, matrix out) {
    double total = 0;
    for (int head = 0; head < self->form.value_heads; head++)
        for (int line = 0; line < self->form.value_size; line++)
            total += run_line(self, head, line, out);
    return total;
}

static void check_slope(rule_case *self, const matrix *of, matrix gradient, int64_t row,
                        int64_t column) {
    self->moved = of, self->row = row, self->column = column, self->by = 1e-5;
    const double above = run_reference(self, NO_MATRIX);
    self->by = -1e-5;
    EXPECT_NEAR(gradient, row, column, (above - run_reference(self, NO_MATRIX)) / 2e-5, 3e-5);
    self->moved = NULL;
}

static float *new_zeros(int64_t count) {
    const matrix all = random_matrix(DTYPE_F32, 1, count, 1);
    RUN(serial, zero, all);
    return all.data;
}

static void check_rule(delta_form form, int rows) {
    describe("delta rule, %d tokens, heads of %d by %d", rows, form.key_size, form.value_size);
    const int keys = form.key_heads * form.key_size, values = form.value_heads * form.value_size;
    rule_case own = {
        .inputs = random_matrix(DTYPE_F32, rows, 2 * keys + values, 1.7 / sqrt(form.key_size)),
        .gates = random_matrix(random_type(), rows, 2 * form.value_heads, 3),
        .vectors = random_matrix(DTYPE_F32, 2, form.value_heads, 1),
        .d_out = random_matrix(DTYPE_F32, rows, values, 1)};
    put(own.vectors, 0, 0, -5); // this head remembers from block to block
    form.log_rates = matrix_row(own.vectors, 0);
    form.biases = matrix_row(own.vectors, 1);
    own.form = form;

    const int64_t floats = form.value_heads * delta_head_floats(&form);
    const matrix out = copy_of(own.d_out), cut = copy_of(own.d_out);
    float *state = new_zeros(floats);
    RUN(threaded, delta_rule, &form, out, new_zeros(floats), own.inputs, own.gates);
    run_reference(&own, out);
    for (int64_t first = 0, count; first < rows; first += count) {
        count = min64(1 + random_below(9), rows - first);
        RUN(serial, delta_rule, &form, matrix_rows(cut, first, count), state,
            matrix_rows(own.inputs, first, count), matrix_rows(own.gates, first, count));
    }
    EXPECT(same_bits(out, cut));

    matrix d_inputs[2], d_gates[2], d_vectors[2];
    for (int i = 0; i < 2; i++) {
        d_inputs[i] = copy_of(own.inputs), d_gates[i] = copy_of(own.gates);
        d_vectors[i] =
            matrix_dense(new_zeros(2 * form.value_heads), DTYPE_F32, 2, form.value_heads);
        const delta_gradients sums = {matrix_row(d_vectors[i], 0), matrix_row(d_vectors[i], 1)};
        backend *on = i ? serial : threaded;
        RUN(on, delta_rule_backward, &form, d_inputs[i], sums, own.d_out, own.inputs, d_gates[i],
            random_matrix(DTYPE_F32, 1, delta_scratch_floats(&form, rows), 1).data);
    }
    EXPECT(same_bits(d_inputs[0], d_inputs[1]) && same_bits(d_gates[0], d_gates[1]) &&
           same_bits(d_vectors[0], d_vectors[1]));
    for (int part = 0; part < 3; part++)
        check_slope(&own, &own.inputs, d_inputs[0], random_below(rows),
                    part * keys + random_below(part < 2 ? keys : values));
    for (int part = 0; part < 2; part++) {
        check_slope(&own, &own.gates, d_gates[0], random_below(rows), part * form.value_heads);
        check_slope(&own, &own.vectors, d_vectors[0], part, 0);
    }
    free_matrices();
}

void check_recurrence(void) {
    check_convolution(37, 211, 4);
    check_convolution(2, 5, 4);
    check_convolution(9, 16, 1);
    check_rule((delta_form){2, 4, 19, .value_size = 6}, 2 * DELTA_BLOCK + 3);
    check_rule((delta_form){1, 1, DELTA_SIZE_LIMIT, .value_size = 5}, DELTA_BLOCK);
    check_rule((delta_form){3, 3, 4, .value_size = 33}, 1);
}
