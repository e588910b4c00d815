#include "harness.h"

typedef struct {
    matrix a, b;
    unsigned flags;
    int64_t depth;
} operands;

static matrix slice(matrix whole, bool of_columns, int64_t first, int64_t count) {
    return of_columns ? matrix_columns(whole, first, count) : matrix_rows(whole, first, count);
}

static void expect_product(matrix c, matrix start, operands of) {
    const int64_t step = c.rows * c.columns * of.depth > 1000000 ? 13 : 1;
    for (int64_t at = 0; at < c.rows * c.columns; at += step) {
        int64_t i = at / c.columns, j = at % c.columns;
        double sum = of.flags & MATMUL_ACCUMULATE ? get(start, i, j) : 0, partial_sums = 0;
        for (int64_t k = 0; k < of.depth; k++) {
            double a = of.flags & MATMUL_TRANSPOSE_A ? get(of.a, k, i) : get(of.a, i, k);
            double b = of.flags & MATMUL_TRANSPOSE_B ? get(of.b, j, k) : get(of.b, k, j);
            sum += a * rounded(b, of.a.type);
            partial_sums += fabs(sum) + 1; // a pair may be added in either order
        }
        EXPECT_NEAR(c, i, j, sum, partial_sums * 0x1p-23);
    }
}

// The same product in pieces of c and of the sum, so that other kernels and blocks compute it.
static void multiply_in_pieces(matrix sums, operands of) {
    const bool turn_a = of.flags & MATMUL_TRANSPOSE_A, turn_b = of.flags & MATMUL_TRANSPOSE_B;
    static const int heights[] = {1, 2, 3, 4, 5, 6, 8, 11, 26, 50, 63};
    for (int64_t i = 0, rows; i < sums.rows; i += rows) {
        rows = min64(heights[random_below(COUNT_OF(heights))], sums.rows - i);
        for (int64_t j = 0, columns; j < sums.columns; j += columns) {
            columns = min64(1 + random_below(sums.columns), sums.columns - j);
            for (int64_t k = 0, depth; k < of.depth; k += depth) {
                depth = min64((of.flags & MATMUL_UNPAIRED ? 1 : 2) * (1 + random_below(of.depth)),
                              of.depth - k);
                RUN(serial, matmul, matrix_columns(matrix_rows(sums, i, rows), j, columns),
                    slice(slice(of.a, turn_a, i, rows), !turn_a, k, depth),
                    slice(slice(of.b, !turn_b, j, columns), turn_b, k, depth),
                    of.flags | (k > 0 ? MATMUL_ACCUMULATE : 0));
            }
        }
    }
}

static void check_product(int rows, int columns, int depth, unsigned flags, dtype a_type,
                          dtype b_type) {
    describe("matmul %d by %d by %d, flags %u, %s by %s", rows, columns, depth, flags,
             dtype_name(a_type), dtype_name(b_type));
    const bool turn_a = flags & MATMUL_TRANSPOSE_A, turn_b = flags & MATMUL_TRANSPOSE_B;
    operands of = {random_matrix(a_type, turn_a ? depth : rows, turn_a ? rows : depth, 1),
                   random_matrix(b_type, turn_b ? columns : depth, turn_b ? depth : columns, 1),
                   flags, depth};
    matrix start = random_matrix(DTYPE_F32, rows, columns, 1);
    matrix c = copy_of(start), pieces = copy_of(start);
    RUN(threaded, matmul, c, of.a, of.b, flags);
    expect_product(c, start, of);
    multiply_in_pieces(pieces, of);
    EXPECT(same_bits(c, pieces));
    if (!(flags & MATMUL_ACCUMULATE)) {
        matrix narrow = random_matrix(random_below(2) ? DTYPE_BF16 : DTYPE_F16, rows, columns, 1);
        matrix wanted = copy_of(narrow);
        RUN(serial, matmul, narrow, of.a, of.b, flags);
        RUN(serial, convert, wanted, c);
        EXPECT(same_bits(narrow, wanted));
    }
    free_matrices();
}

static void check_group(int count, dtype type) {
    describe("a group of %d products in %s", count, dtype_name(type));
    weight_product group[GROUP_LIMIT];
    matrix alone[GROUP_LIMIT];
    for (int i = 0; i < count; i++) {
        const int64_t rows = random_below(i % 4 ? 4 : 70), columns = 1 + random_below(300);
        const matrix a = random_matrix(type, rows, 200, 1),
                     b = random_matrix(type, columns, 200, 1);
        group[i] = (weight_product){random_matrix(i % 2 ? type : DTYPE_F32, rows, columns, 1),
                                    a,
                                    {.codes = b},
                                    MATMUL_TRANSPOSE_B};
        alone[i] = copy_of(group[i].c);
        RUN(serial, matmul, alone[i], a, b, MATMUL_TRANSPOSE_B);
    }
    RUN(threaded, matmul_group, group, count);
    for (int i = 0; i < count; i++)
        EXPECT(same_bits(group[i].c, alone[i]));
    free_matrices();
}

// Two weights, each in three tiles that add to one c.
static void check_chains(int64_t rows, dtype type) {
    describe("chains of products with %d rows in %s", (int)rows, dtype_name(type));
    weight_product group[6];
    matrix whole[2];
    for (int i = 0; i < 2; i++) {
        const matrix a = random_matrix(type, rows, 150, 1), b = random_matrix(type, 150, 301, 1);
        const matrix c = random_matrix(DTYPE_F32, rows, 301, 1);
        RUN(serial, matmul, whole[i] = copy_of(c), a, b, 0);
        for (int64_t tile = 0; tile < 3; tile++) {
            const int64_t first = 64 * tile, count = tile < 2 ? 64 : 22;
            group[3 * (int64_t)i + tile] = (weight_product){c,
                                                            matrix_columns(a, first, count),
                                                            {.codes = matrix_rows(b, first, count)},
                                                            tile ? MATMUL_ACCUMULATE : 0};
        }
    }
    RUN(threaded, matmul_group, group, 6);
    EXPECT(same_bits(group[0].c, whole[0]) && same_bits(group[3].c, whole[1]));
    free_matrices();
}

void check_matmul(void) {
    for (int i = 0; i < 3; i++) {
        check_chains(2 + 20 * i, (dtype)i);
        check_group(i * 5, (dtype)i);
        check_product(37, 50, 21 + 300 * i, MATMUL_TRANSPOSE_A | MATMUL_UNPAIRED, DTYPE_BF16,
                      DTYPE_BF16);
    }
    static const int small[][3] = {{1, 1, 1},   {1, 67, 131}, {2, 32, 64}, {3, 35, 97},
                                   {7, 49, 40}, {21, 33, 70}, {33, 5, 2},  {67, 47, 35}};
    // Each passes some block size. With the gaps, 1021 columns put rows whole pages apart.
    static const int large[][3] = {{1, 40, 8300},  {2, 700, 150},  {32, 4200, 3},  {530, 270, 9},
                                   {62, 40, 1031}, {3, 70, 1021},  {14, 33, 4201}, {1100, 20, 20},
                                   {1, 70, 1088},  {2, 50, 16448}, {6, 45, 544},   {7, 520, 1056}};
    for (unsigned form = 0; form < 3; form++) {
        for (int i = 0; i < 9 * COUNT_OF(small); i++)
            check_product(small[i / 9][0], small[i / 9][1], small[i / 9][2],
                          form | (random_below(2) ? MATMUL_ACCUMULATE : 0), (dtype)(i % 3),
                          (dtype)(i / 3 % 3));
        check_product(1 + (int)form, 70, 1088, form, DTYPE_F16, DTYPE_F16);
        for (int i = 0; i < 2 * COUNT_OF(large); i++)
            check_product(large[i / 2][0], large[i / 2][1], large[i / 2][2], form, (dtype)(i % 2),
                          (dtype)(i % 2));
    }
}
