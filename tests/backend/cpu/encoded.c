// The types of base/encodings.h, against the values that `decode` gives. test_encodings.py holds
// those to their references, and matmul.c the products of such values to their formula.
#include "../random_weight.h"
#include "backend/cpu/cpu.h"
#include "harness.h"

typedef struct {
    weight_view stored;
    matrix values;
} weight;

static weight make_weight(dtype type, int64_t rows, int64_t columns) {
    describe("%s, %d by %d", dtype_name(type), (int)rows, (int)columns);
    weight b = {random_weight(type, rows, columns, (uint64_t)random_below(INT32_MAX)),
                matrix_dense(malloc((size_t)(4 * rows * columns)), DTYPE_F32, rows, columns)};
    EXPECT(b.values.data);
    dtypes[type].decode(b.values, b.stored);
    return b;
}

static void free_weight(weight b) {
    free(b.stored.codes.data);
    free(b.stored.scales.data);
    free(b.values.data);
}

// The bits that the values would give; for GGUF's, rounded to a's type or not.
static void check_as_values(weight b, int64_t tokens, dtype a_type, unsigned flags) {
    const bool turned = flags & MATMUL_TRANSPOSE_B;
    const int64_t rows = b.values.rows, columns = b.values.columns;
    flags |= random_below(2) ? MATMUL_ACCUMULATE : 0;
    const matrix a = random_matrix(a_type, tokens, turned ? columns : rows, 1);
    const matrix c = random_matrix(DTYPE_F32, tokens, turned ? rows : columns, 1);
    const matrix wanted = copy_of(c), unrounded = copy_of(c), alone = copy_of(c);
    RUN(threaded, matmul_weight, c, a, b.stored, flags);
    RUN(serial, matmul, wanted, a, b.values, flags);
    if (dtype_is_gguf_block(b.stored.codes.type) && !same_bits(c, wanted)) {
        const matrix wide = random_matrix(DTYPE_F32, a.rows, a.columns, 1);
        RUN(serial, convert, wide, a);
        RUN(serial, matmul, unrounded, wide, b.values, flags);
        EXPECT(same_bits(c, unrounded));
    } else {
        EXPECT(same_bits(c, wanted));
    }

    // One token, and the weight in two tiles.
    const int64_t cut = round_down(rows / 2, 2);
    const matrix x = matrix_rows(a, 0, 1), y = matrix_rows(alone, 0, 1);
    for (int64_t first = 0, count; first < rows; first += count) {
        count = first ? rows - first : cut;
        RUN(serial, matmul_weight, turned ? matrix_columns(y, first, count) : y,
            turned ? x : matrix_columns(x, first, count), weight_rows(b.stored, first, count),
            flags | (first && !turned ? MATMUL_ACCUMULATE : 0));
    }
    EXPECT(same_bits(y, c));
    free_matrices();
}

static void check_products(weight b, int64_t tokens, dtype half) {
    check_as_values(b, tokens, half, 0);
    if (!dtype_is_gguf_block(b.stored.codes.type)) {
        check_as_values(b, tokens, half, MATMUL_TRANSPOSE_B);
        return;
    }
    check_rounding_product(b.stored.codes, tokens, half, true);
    check_rounding_product(b.stored.codes, tokens, half, false);
    free_matrices();
}

// Every code of FP8 is some weight, so NaN's must get through too.
static void check_fp8_nan(weight b) {
    for (dtype type = 0; type <= DTYPE_F16; type++) {
        *(uint8_t *)b.stored.codes.data = type % 2 ? 0x7f : 0xff;
        const matrix c = random_matrix(DTYPE_F32, 1, b.values.rows, 1);
        RUN(serial, matmul_weight, c, random_matrix(type, 1, b.values.columns, 1), b.stored,
            MATMUL_TRANSPOSE_B);
        EXPECT(isnan(get(c, 0, 0)) && !isnan(get(c, 0, 1)));
    }
    free_matrices();
}

// Experts of all types at once, forward and backward, some without tokens, beside a plain one.
static void check_group(void) {
    enum { COUNT = DTYPE_IQ4_XS - DTYPE_FP8 + 2 };
    weight weights[COUNT];
    weight_product group[COUNT];
    matrix alone[COUNT];
    for (int i = 0; i < COUNT; i++) {
        weights[i] = make_weight(DTYPE_FP8 + i % (COUNT - 1), i < COUNT - 3 ? 20 : 150, 256);
        const matrix b = weights[i].values;
        const bool turned = i % 3 != 2;
        const int64_t tokens = i == 4 ? 0 : 1 + random_below(9);
        const matrix a = random_matrix(DTYPE_BF16, 9, turned ? b.columns : b.rows, 1);
        const matrix c = random_matrix(DTYPE_F32, 9, turned ? b.rows : b.columns, 1);
        group[i] = (weight_product){matrix_rows(c, 0, tokens), matrix_rows(a, 0, tokens),
                                    i == COUNT - 1 ? (weight_view){.codes = b} : weights[i].stored,
                                    turned ? MATMUL_TRANSPOSE_B : 0};
        alone[i] = matrix_rows(copy_of(c), 0, tokens);
        RUN(serial, matmul_weight, alone[i], group[i].a, group[i].b, group[i].flags);
    }
    RUN(threaded, matmul_group, group, COUNT);
    for (int i = 0; i < COUNT; i++) {
        describe("member %d of a group", i);
        EXPECT(same_bits(group[i].c, alone[i]));
        free_weight(weights[i]);
    }
    free_matrices();
}

// Two tiles that add to one c, as in a backward pass.
static void check_chain(dtype first, dtype second) {
    describe("a chain of products in %s and %s", dtype_name(first), dtype_name(second));
    const weight tiles[] = {make_weight(first, 64, 512), make_weight(second, 64, 512)};
    const matrix c = random_matrix(DTYPE_F32, 70, 512, 1), in_turn = copy_of(c);
    weight_product chain[2];
    for (int i = 0; i < 2; i++) {
        chain[i] = (weight_product){c, random_matrix(DTYPE_BF16, 70, 64, 1), tiles[i].stored,
                                    i ? MATMUL_ACCUMULATE : 0};
        RUN(serial, matmul_weight, in_turn, chain[i].a, chain[i].b, chain[i].flags);
    }
    RUN(threaded, matmul_group, chain, 2);
    EXPECT(same_bits(c, in_turn));
    free_weight(tiles[0]);
    free_weight(tiles[1]);
    free_matrices();
}

static void check_type(dtype type) {
    // A slice and a part of one; whole panels of rows and a part of one.
    const int64_t columns = round_up(type == DTYPE_FP8 ? 531 : 600, dtypes[type].block_columns);
    const weight b = make_weight(type, 37, columns);
    check_products(b, 7, DTYPE_BF16);
    check_products(b, 1, DTYPE_F16);
    check_as_values(b, 7, DTYPE_F32, MATMUL_TRANSPOSE_B);
    check_as_values(b, 17, DTYPE_F32, MATMUL_TRANSPOSE_B);
    check_as_values(b, 2, DTYPE_F32, 0);
    if (!dtype_is_gguf_block(type))
        check_products(b, 17, DTYPE_BF16);
    if (type == DTYPE_FP8)
        check_fp8_nan(b);
    free_weight(b);
}

void check_encoded(void) {
    // The extension changes no bit, so one of the two does without.
    cpu_of(serial)->has_dot_extension = false;
    for (dtype type = DTYPE_FP8; type <= DTYPE_IQ4_XS; type++)
        check_type(type);
    check_group();
    check_chain(DTYPE_FP8, DTYPE_FP8);
    check_chain(DTYPE_Q4_K, DTYPE_Q4_K);
    check_chain(DTYPE_Q8_0, DTYPE_Q4_K);
    // Tokens, outputs and inputs, which pass a band of a or a piece of b, or need many tasks.
    static const int sizes[][4] = {
        {53, 5, 8448, DTYPE_Q6_K},  {15, 5, 9216, DTYPE_MXFP4}, {270, 9, 32, DTYPE_Q5_0},
        {70, 270, 256, DTYPE_Q4_K}, {65, 270, 96, DTYPE_MXFP4}, {3, 270, 131, DTYPE_FP8},
        {3, 270, 64, DTYPE_Q8_0},   {2, 270, 64, DTYPE_MXFP4},  {1, 150, 1120, DTYPE_MXFP4}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        const weight b = make_weight((dtype)sizes[i][3], sizes[i][1], sizes[i][2]);
        check_products(b, sizes[i][0], DTYPE_BF16);
        free_weight(b);
    }
}
