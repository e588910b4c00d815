// The loss, master weights and Adam.
#include "harness.h"

static void check_loss(int vocabulary, double range) {
    enum { ROWS = 21 };
    describe("loss over %d, up to %g", vocabulary, range);
    matrix logits = random_matrix(DTYPE_F32, ROWS, vocabulary, range);
    matrix gradient = random_matrix(random_type(), ROWS, vocabulary, 1), pieces = copy_of(gradient);
    int32_t targets[ROWS];
    for (int i = 0; i < ROWS; i++)
        targets[i] = i % 5 ? (int32_t)random_below(vocabulary) : -1;
    for (int j = 0; j < vocabulary / 2; j++)
        put(logits, 0, j, -INFINITY);
    loss_state states[ROWS], in_pieces[ROWS];
    RUN(threaded, loss_scan, states, logits, 0, targets);
    RUN(threaded, loss_backward, gradient, logits, 0, targets, states, 0.5f);
    for (int64_t j = 0, count; j < vocabulary; j += count) {
        count = min64(LOSS_BLOCK * (1 + random_below(4)), vocabulary - j);
        matrix part = matrix_columns(logits, j, count);
        RUN(serial, loss_scan, in_pieces, part, j, targets);
        RUN(serial, loss_backward, matrix_columns(pieces, j, count), part, j, targets, states,
            0.5f);
    }
    EXPECT(same_bits(gradient, pieces));
    for (int i = 0; i < ROWS; i++) {
        double sum = 0;
        for (int j = 0; j < vocabulary; j++)
            sum += exp(get(logits, i, j));
        EXPECT(fabs(states[i].maximum + log(states[i].sum) - log(sum)) < 3e-7);
        EXPECT(states[i].maximum == in_pieces[i].maximum && states[i].sum == in_pieces[i].sum);
        EXPECT(targets[i] < 0 || in_pieces[i].target_logit == get(logits, i, targets[i]));
        for (int j = 0; j < vocabulary; j++) {
            double slope = exp(get(logits, i, j)) / sum - (j == targets[i]);
            EXPECT_NEAR(gradient, i, j, targets[i] < 0 ? 0 : 0.5 * slope, 2e-7);
        }
    }
    put(logits, 0, vocabulary - 1, NAN);
    put(logits, 1, 0, INFINITY);
    RUN(serial, loss_scan, states, logits, 0, targets);
    EXPECT(isnan(states[0].sum) && isnan(states[1].sum));
    free_matrices();
}

static master random_master(bool halves, int rows, int columns) {
    return (master){random_matrix(halves ? DTYPE_BF16 : DTYPE_F32, rows, columns, 1),
                    halves ? random_matrix(DTYPE_BF16, rows, columns, 1) : NO_MATRIX};
}

static void check_master_halves(void) {
    enum { COUNT = 5003 };
    static const uint32_t edges[] = {0,          0x80000000, 0x3f808000, 0x3f817fff, 0x7f7fffff,
                                     0x7f800000, 0x7f800001, 0x7fffffff, 0xffffffff};
    describe("master halves");
    matrix values = random_matrix(DTYPE_F32, 1, COUNT, 1), back = copy_of(values);
    uint32_t *bits = values.data;
    for (int j = 0; j < COUNT; j++)
        bits[j] = j < COUNT_OF(edges) ? edges[j] : (uint32_t)random_below(1LL << 32);
    master value = random_master(true, 1, COUNT);
    RUN(threaded, master_store, value, values);
    RUN(threaded, master_load, back, value);
    for (int j = 0; j < COUNT; j++) {
        if (isnan(get(values, 0, j))) {
            EXPECT(isnan(get(value.weight, 0, j)) && isnan(get(back, 0, j)));
            continue;
        }
        EXPECT(((uint16_t *)value.weight.data)[j] == (bits[j] + 0x8000) >> 16);
        EXPECT(((uint16_t *)value.low_half.data)[j] == (bits[j] & 0xffff));
        EXPECT(((uint32_t *)back.data)[j] == bits[j]);
    }
    free_matrices();
}

static void check_adam(bool halves, dtype gradient_type) {
    enum { ROWS = 50, COLUMNS = 203 };
    describe("adam, halves %d, gradients in %s", halves, dtype_name(gradient_type));
    const adam_step step = {0.7f, 0.01f, 0.9f, 0.1f, 0.99f, 0.01f, 0.999f, 0.02f, 1.5f, 1e-3f, 0};
    matrix w = random_matrix(DTYPE_F32, ROWS, COLUMNS, 1), new_w = copy_of(w);
    matrix m = random_matrix(DTYPE_F32, ROWS, COLUMNS, 1), v = copy_of(m);
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < COLUMNS; j++)
            put(v, i, j, 2 * get(m, i, j) * get(m, i, j));
    matrix new_m = copy_of(m), new_v = copy_of(v);
    matrix gradient = random_matrix(gradient_type, ROWS, COLUMNS, 1);
    master value = random_master(halves, ROWS, COLUMNS);
    RUN(threaded, master_store, value, w);
    RUN(threaded, adam, &step, value, new_m, new_v, gradient);
    RUN(threaded, master_load, new_w, value);
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < COLUMNS; j++) {
            double g =
                step.gradient_scale * get(gradient, i, j) + step.coupled_decay * get(w, i, j);
            double mean = step.beta1 * get(m, i, j) + step.beta1_complement * g;
            double square = step.beta2 * get(v, i, j) + step.beta2_complement * g * g;
            double change = step.step_size * mean / (sqrt(square) * step.correction + step.epsilon);
            EXPECT_NEAR(new_m, i, j, mean, 1e-7);
            EXPECT_NEAR(new_v, i, j, square, 3e-7 * square + 1e-9);
            EXPECT_NEAR(new_w, i, j, step.shrink * get(w, i, j) - change, 1e-7);
        }
    free_matrices();
}

// The plain op, on a value in which the changed elements were replaced by hand, is the definition.
static void check_adam_mirrored(dtype type, dtype gradient_type) {
    enum { ROWS = 50, COLUMNS = 203 };
    describe("mirrored adam, %s with gradients in %s", dtype_name(type), dtype_name(gradient_type));
    const adam_step step = {0.7f, 0.01f, 0.9f, 0.1f, 0.99f, 0.01f, 0.999f, 0.02f, 1.5f, 1e-3f, 0};
    matrix w = random_matrix(DTYPE_F32, ROWS, COLUMNS, 1), wanted_w = copy_of(w);
    matrix m = random_matrix(DTYPE_F32, ROWS, COLUMNS, 1), v = copy_of(m);
    matrix mirror = random_matrix(type, ROWS, COLUMNS, 1), wanted_mirror = copy_of(mirror);
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < COLUMNS; j++) {
            put(v, i, j, 2 * get(m, i, j) * get(m, i, j));
            if (random_below(2))
                put(mirror, i, j, random_below(9) ? get(w, i, j) : 0);
            if (get(mirror, i, j) != rounded(get(w, i, j), type))
                put(wanted_w, i, j, get(mirror, i, j));
        }
    matrix wanted_m = copy_of(m), wanted_v = copy_of(v);
    matrix gradient = random_matrix(gradient_type, ROWS, COLUMNS, 1);
    RUN(threaded, adam_mirrored, &step, w, mirror, m, v, gradient);
    RUN(serial, adam, &step, (master){wanted_w, NO_MATRIX}, wanted_m, wanted_v, gradient);
    RUN(serial, convert, wanted_mirror, wanted_w);
    EXPECT(same_bits(w, wanted_w) && same_bits(mirror, wanted_mirror));
    EXPECT(same_bits(m, wanted_m) && same_bits(v, wanted_v));
    free_matrices();
}

// The moments that backend.h says a packed word stands for.
static void unpack(matrix words, int row, int column, double *mean, double *square) {
    const uint16_t *block = (uint16_t *)matrix_row(words, row) + round_down(column, PACKED_BLOCK);
    uint32_t scales = 0, word = block[column % PACKED_BLOCK];
    for (int i = 0; i < PACKED_BLOCK; i++)
        scales |= (uint32_t)(block[i] >> 15) << i;
    *square = float_from_bits(((scales & 0xff) << 23) + ((word & 0xff) << 20));
    int ratio = (int)(word >> 8 & 0x3f) - (int)(word >> 8 & 0x40);
    *mean = ratio * (double)float_from_bits(scales >> 8 << 23) * sqrt(*square);
}

static matrix zero_words(int rows, int columns) {
    matrix words = random_matrix(DTYPE_BF16, rows, round_up(columns, PACKED_BLOCK), 1);
    RUN(serial, zero, words);
    return words;
}

// Each step is exact, from the moments as they were stored. Neighbours differ by up to 2^14, and
// rows by far more, but every square is a normal float.
static void check_packed_steps(bool halves) {
    enum { ROWS = 50, COLUMNS = 195 };
    describe("packed adam, halves %d", halves);
    adam_step step = {0.7f, 0, 0.9f, 0.1f, 0.99f, 0.01f, 0.999f, 0.02f, 1.5f, 1e-12f, 0};
    matrix w = random_matrix(DTYPE_F32, ROWS, COLUMNS, 1), new_w = copy_of(w);
    matrix words = zero_words(ROWS, COLUMNS), gradient = copy_of(w);
    master value = random_master(halves, ROWS, COLUMNS), apart = {copy_of(w), NO_MATRIX};
    RUN(threaded, master_store, value, w);
    for (; step.salt < 6; step.salt++) {
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < COLUMNS; j++)
                put(gradient, i, j, i ? ldexp(1e-3 * random_below(2001) - 1, 19 - i - j % 15) : 0);
        matrix before = copy_of(words), words_apart = copy_of(words);
        RUN(threaded, master_load, w, value);
        RUN(threaded, adam_packed, &step, value, words, gradient);
        RUN(threaded, master_load, new_w, value);
        for (int i = 0; i < ROWS; i++)
            RUN(serial, adam_packed, &step, (master){matrix_rows(apart.weight, i, 1), NO_MATRIX},
                matrix_rows(words_apart, i, 1), matrix_rows(gradient, i, 1));
        EXPECT(same_bits(words, words_apart) && same_bits(new_w, apart.weight));
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < COLUMNS; j++) {
                double g = step.gradient_scale * get(gradient, i, j), m, v, kept_m, kept_v;
                unpack(before, i, j, &m, &v);
                unpack(words, i, j, &kept_m, &kept_v);
                m = step.beta1 * m + step.beta1_complement * g;
                v = step.beta2 * v + step.beta2_complement * g * g;
                double change = step.step_size * m / (sqrt(v) * step.correction + step.epsilon);
                EXPECT_NEAR(new_w, i, j, step.shrink * get(w, i, j) - change, 1e-7);
                double most_floor = ldexp(0.03 * (step.salt + 1), 2 * (19 - i) - 31);
                EXPECT(kept_v >= v * 7 / 8 && kept_v <= fmax(v * 9 / 8, most_floor));
                EXPECT(fabs(kept_m - m) <= sqrt(kept_v) / 16);
            }
    }
    free_matrices();
}

// With beta2 = 0.999 a step moves v by far less than the gap between two codes.
static void check_packed_drift(void) {
    enum { COLUMNS = 2048, STEPS = 1400 };
    describe("packed adam, over many steps");
    adam_step step = {1, 0, 0.9f, 0.1f, 0.999f, 0.001f, 1, 1e-4f, 1, 1e-8f, 0};
    master value = random_master(false, 1, COLUMNS);
    matrix words = zero_words(1, COLUMNS), gradient = random_matrix(DTYPE_F32, 1, COLUMNS, 1);
    double exact = 0;
    for (; step.salt < STEPS; step.salt++) {
        bool idle = step.salt >= STEPS / 2;
        step.gradient_scale = idle ? 0 : 1;
        RUN(serial, adam_packed, &step, value, words, gradient);
        exact = 0.999 * exact + (idle ? 0 : 0.001);
        if ((step.salt + 1) % (STEPS / 2))
            continue;
        double means = 0, squares = 0, m, v;
        for (int j = 0; j < COLUMNS; j++) {
            unpack(words, 0, j, &m, &v);
            means += m / get(gradient, 0, j) / COLUMNS;
            squares += v / pow(get(gradient, 0, j), 2) / COLUMNS;
        }
        EXPECT(fabs(squares / exact - 1) < 0.03);
        EXPECT(idle ? means == 0 : fabs(means - 1) < 0.01);
    }
    free_matrices();
}

void check_training(void) {
    check_loss(1, 1);
    check_loss(45, 5);
    check_loss(1003, 2);
    check_loss(1003, 300);
    check_master_halves();
    for (dtype type = DTYPE_F32; type <= DTYPE_F16; type++) {
        check_adam(false, type);
        check_adam(true, type);
    }
    for (dtype type = DTYPE_BF16; type <= DTYPE_F16; type++) {
        check_adam_mirrored(type, type);
        check_adam_mirrored(type, DTYPE_F32);
    }
    check_packed_steps(false);
    check_packed_steps(true);
    check_packed_drift();
}
