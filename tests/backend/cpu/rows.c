#include "harness.h"

#define EACH(values)                                                                               \
    for (int64_t i = 0; i < (values).rows; i++)                                                    \
        for (int64_t j = 0; j < (values).columns; j++)

// Every upper half, with the lower halves at which bf16 and f16 round differently.
static void check_conversion(dtype from_type, dtype to_type) {
    static const uint32_t lower[] = {0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001};
    describe("convert %s to %s", dtype_name(from_type), dtype_name(to_type));
    matrix from = random_matrix(from_type, from_type == DTYPE_F32 ? COUNT_OF(lower) : 1, 65536, 1);
    matrix to = random_matrix(to_type, from.rows, from.columns, 1);
    EACH (from) {
        if (from_type == DTYPE_F32)
            ((uint32_t *)matrix_row(from, i))[j] = (uint32_t)j << 16 | lower[i];
        else
            ((uint16_t *)matrix_row(from, i))[j] = (uint16_t)j;
    }
    RUN(threaded, convert, to, from);
    EACH (from) {
        double got = get(to, i, j), wanted = rounded(get(from, i, j), to_type);
        EXPECT(isnan(wanted) ? isnan(got) : got == wanted && !signbit(got) == !signbit(wanted));
    }
    free_matrices();
}

static void check_arithmetic(int64_t rows, int64_t columns) {
    matrix a = random_matrix(random_type(), rows, columns, 2), sum = copy_of(a);
    matrix b = random_matrix(random_type(), random_below(2) ? rows : 1, columns, 2);
    matrix to = random_matrix(random_type(), rows, columns, 1);
    RUN(threaded, scale, to, a, 0.3f);
    RUN(threaded, add, sum, sum, b);
    EACH (a) {
        EXPECT(get(to, i, j) == rounded(get(a, i, j) * 0.3f, to.type));
        EXPECT(get(sum, i, j) == rounded(get(a, i, j) + get(b, i % b.rows, j), sum.type));
    }
    RUN(threaded, zero, to);
    EACH (to) {
        EXPECT(get(to, i, j) == 0);
    }
}

static void check_runs(int64_t rows, int64_t runs, int64_t run) {
    matrix a = random_matrix(random_type(), rows, runs * run, 2), scaled = copy_of(a);
    matrix b = random_matrix(random_type(), rows, a.columns, 2);
    matrix factors = random_matrix(random_type(), random_below(2) ? rows : 1, runs, 2);
    matrix dots = random_matrix(DTYPE_F32, rows, runs, 1);
    RUN(threaded, scale_runs, scaled, scaled, factors);
    RUN(threaded, dot_runs, dots, a, b);
    EACH (a) {
        double product = (float)(get(a, i, j) * get(factors, i % factors.rows, j / run));
        EXPECT(get(scaled, i, j) == rounded(product, a.type));
    }
    EACH (dots) {
        double sum = 0;
        for (int64_t k = j * run; k < (j + 1) * run; k++)
            sum += get(a, i, k) * get(b, i, k);
        EXPECT_NEAR(dots, i, j, sum, (double)run * 4 * 0x1p-22);
    }
}

static void check_indexed(int64_t rows, int64_t columns) {
    int32_t index[1100];
    for (int64_t i = 0; i < rows; i++)
        index[i] = (int32_t)random_below(8) - 1;
    matrix table = random_matrix(DTYPE_F32, 7, columns, 1), wanted = copy_of(table);
    matrix before = random_matrix(random_type(), rows, columns, 1), after = copy_of(before);
    RUN(threaded, gather_rows, after, table, index);
    EACH (after) {
        double value = index[i] < 0 ? get(before, i, j) : get(table, index[i], j);
        EXPECT(get(after, i, j) == rounded(value, after.type));
    }
    RUN(threaded, scatter_add_rows, table, before, index);
    EACH (before) {
        if (index[i] >= 0)
            put(wanted, index[i], j, get(wanted, index[i], j) + get(before, i, j));
    }
    RUN(threaded, sum_rows, matrix_rows(table, 0, 1), before);
    EACH (before) {
        put(wanted, 0, j, get(wanted, 0, j) + get(before, i, j));
    }
    EXPECT(same_bits(table, wanted));
}

static void check_squares(int64_t rows, int64_t columns) {
    dtype type = random_type();
    matrix values = random_matrix(type, rows, columns, type == DTYPE_F16 ? 1e4 : 1e30);
    double wanted = 5, whole = 5, by_row = 5;
    EACH (values) {
        wanted -= get(values, i, j) * get(values, i, j);
    }
    RUN(threaded, sum_squares, &whole, values, -1);
    for (int64_t i = 0; i < rows; i++)
        RUN(serial, sum_squares, &by_row, matrix_rows(values, i, 1), -1);
    EXPECT(whole == by_row && fabs(whole / wanted - 1) < 1e-12);
}

void check_rows(void) {
    for (int types = 0; types < 9; types++)
        check_conversion((dtype)(types / 3), (dtype)(types % 3));
    static const int shapes[][2] = {{1, 1}, {3, 7}, {2, 16}, {5, 33}, {1100, 41}, {90, 531}};
    for (int trial = 0; trial < 3 * COUNT_OF(shapes); trial++) {
        int rows = shapes[trial / 3][0], columns = shapes[trial / 3][1];
        describe("rows, %d by %d", rows, columns);
        check_arithmetic(rows, columns);
        check_runs(rows, trial % 3 ? trial % 3 : columns, trial % 3 ? columns : 1);
        check_indexed(rows, columns);
        check_squares(rows, columns);
        free_matrices();
    }
}
