#include "base/quantized.h"
#include "base/encodings.h"
#include "harness.h"

#include <stdlib.h>

typedef struct {
    double scale, zero, code;
} decoded;

// Written from the description in base/quantized.h.
static decoded decode(matrix b, int64_t row, int64_t column) {
    const uint8_t *block = (uint8_t *)b.data + row / 16 * 16 * b.stride_bytes +
                           column / 32 * (b.type == DTYPE_INT4 ? 288 : 544);
    const int64_t lane = row % 16, k = column % 32;
    const int header = block[2 * lane] | block[2 * lane + 1] << 8;
    const uint8_t *word = block + 32 + 4 * lane;
    return (decoded){ldexp(1 + (header >> 6 & 31) / 32.0, (header >> 11) - 22),
                     (header & 63) * (b.type == DTYPE_INT4 ? 0.25 : 4),
                     b.type == DTYPE_INT4 ? word[k / 8 * 64 + k % 4] >> (k & 4) & 15
                                          : word[k / 4 * 64 + k % 2 * 2 + k % 4 / 2]};
}

static double weight_at(matrix b, int64_t row, int64_t column) {
    if (dtype_is_gguf_block(b.type))
        return encoded_weight(&(weight_view){.codes = b}, row, column);
    decoded weight = decode(b, row, column);
    return weight.scale * (weight.code - weight.zero);
}

static matrix quantized_like(dtype type, matrix from) {
    matrix to = quantized_matrix(NULL, type, from.rows, from.columns);
    EXPECT((to.data = malloc((size_t)quantized_bytes(to))));
    return to;
}

typedef struct {
    double least, largest; // of a block's values, and zero
} extent;

static extent block_extent(matrix values, int64_t row, int64_t column) {
    const int64_t first = round_down(column, 32);
    extent block = {0};
    for (int64_t k = first; k < min64(first + 32, values.columns); k++)
        block = (extent){fmin(block.least, get(values, row, k)),
                         fmax(block.largest, get(values, row, k))};
    return block;
}

static double block_bound(matrix values, int64_t row, int64_t column) {
    extent block = block_extent(values, row, column);
    return fmax(block.largest, -block.least);
}

// Bell-shaped rows of many sizes, with an outlier here and there, and some of one value or sign.
static matrix random_weights(int64_t rows, int64_t columns) {
    matrix weights = random_matrix(random_type(), rows, columns, 1);
    for (int64_t i = 0; i < rows; i++) {
        double size = ldexp(1, (int)random_below(16) - 10);
        for (int64_t k = 0; k < columns; k++) {
            double x = (double)(random_below(999) + random_below(999) + random_below(999) - 1497);
            x = i % 11 == 4 ? 0 : i % 11 == 7 ? -700 : i % 11 == 9 ? fabs(x) : x;
            put(weights, i, k, size * x / (random_below(100) ? 1000 : 200));
        }
    }
    return weights;
}

// Plain rounding between a block's least and largest value leaves a mean square of step^2 / 12, in
// all but those two. int4's search has to beat that. int8 gives up four codes and a 32nd of its
// scale, which makes 1.1 times as much at most; the rest of its allowance is for the sample's
// noise.
static void expect_close(matrix b, matrix weights) {
    const bool is_int4 = b.type == DTYPE_INT4;
    double squares = 0, count = 0;
    for (int64_t i = 0; i < b.rows; i++)
        for (int64_t k = 0; k < b.columns; k++) {
            extent block = block_extent(weights, i, k);
            double step = (block.largest - block.least) / (is_int4 ? 15 : 255);
            double error = fabs(weight_at(b, i, k) - get(weights, i, k));
            EXPECT(error <= (is_int4 ? 1.5 : 0.53) * step + (step > 0) * 0x1p-22);
            bool varies = get(weights, i, k) != get(weights, i, 0);
            squares += varies && step > 0 ? 12 * error * error / (step * step) : 0;
            count += varies;
        }
    EXPECT(count < 1000 || squares / count < (is_int4 ? 30.0 / 32 : 1.2));
}

static matrix check_quantize(dtype type, int64_t rows, int64_t columns) {
    matrix weights = random_weights(rows, columns);
    matrix turned = random_matrix(weights.type, columns, rows, 1);
    for (int64_t i = 0; i < rows; i++)
        for (int64_t k = 0; k < columns; k++)
            put(turned, k, i, get(weights, i, k));
    matrix b = quantized_like(type, weights), again = quantized_like(type, weights);
    EXPECT(RUN(threaded, quantize, b, weights, false));
    expect_close(b, weights);
    EXPECT(RUN(serial, quantize, again, turned, true));
    EXPECT(!memcmp(b.data, again.data, (size_t)quantized_bytes(b)));

    const double refused[] = {NAN, -INFINITY, 2 * QUANTIZED_LARGEST};
    put(weights, random_below(rows), random_below(columns), refused[random_below(3)]);
    EXPECT(!RUN(threaded, quantize, again, weights, false));
    free(again.data);
    return b;
}

// Multiples of a power of two that reach 127 times it in every block, so that 8 bits hold them.
static matrix exact_inputs(dtype type, int64_t rows, int64_t columns) {
    matrix a = random_matrix(type, rows, columns, 1);
    for (int64_t i = 0; i < rows; i++)
        for (int64_t first = 0; first < columns; first += 32) {
            int exponent = (int)random_below(6) - 9;
            int64_t count = min64(32, columns - first), peak = random_below(count);
            for (int64_t k = 0; k < count; k++) {
                double code = k == peak || i == 1 ? -127 : (double)random_below(255) - 127;
                put(a, i, first + k, ldexp(code, exponent));
            }
        }
    return a;
}

static void expect_forward(matrix c, matrix start, matrix a, matrix b, bool exact) {
    const int64_t step = c.rows * c.columns * a.columns > 200000 ? 37 : 1;
    for (int64_t at = 0; at < c.rows * c.columns; at += step) {
        int64_t i = at / c.columns, j = at % c.columns;
        double sum = start.columns ? get(start, i, j) : 0, error = 0, half_step = 0;
        for (int64_t k = 0; k < a.columns; k++) {
            double weight = weight_at(b, j, k), term = get(a, i, k) * weight;
            if (k % 32 == 0 && !(exact && b.type != DTYPE_INT8))
                half_step = block_bound(a, i, k) / (b.type == DTYPE_INT8 ? 65000 : 254);
            sum += term;
            error += (fabs(sum) / 8 + 4 * fabs(term)) * 0x1p-22 + half_step * fabs(weight);
        }
        EXPECT_NEAR(c, i, j, sum, error + fabs(sum) * 0x1p-22);
    }
}

void check_rounding_product(matrix b, int64_t rows, dtype a_type, bool exact) {
    const unsigned flags = MATMUL_TRANSPOSE_B | (random_below(2) ? MATMUL_ACCUMULATE : 0);
    const bool adds = flags & MATMUL_ACCUMULATE;
    matrix a =
        exact ? exact_inputs(a_type, rows, b.columns) : random_matrix(a_type, rows, b.columns, 1);
    const bool in_f32 = adds || dtype_is_gguf_block(b.type) || random_below(2);
    matrix start = random_matrix(in_f32 ? DTYPE_F32 : DTYPE_BF16, rows, b.rows, 1);
    matrix c = copy_of(start), pieces = copy_of(start);
    RUN(threaded, matmul_weight, c, a, (weight_view){.codes = b}, flags);
    expect_forward(c, adds ? start : NO_MATRIX, a, b, exact);
    for (int64_t i = 0, height; i < rows; i += height) {
        height = i ? min64(1 + random_below(6), rows - i) : 1; // one row has a kernel of its own
        for (int64_t j = 0, width; j < b.rows; j += width) {
            width = min64(round_up(1 + random_below(64), dtype_row_unit(b.type)), b.rows - j);
            RUN(serial, matmul_weight, matrix_columns(matrix_rows(pieces, i, height), j, width),
                matrix_rows(a, i, height), (weight_view){.codes = matrix_rows(b, j, width)}, flags);
        }
    }
    EXPECT(same_bits(c, pieces));

    put(a, 0, random_below(a.columns), random_below(2) ? NAN : INFINITY);
    RUN(serial, matmul_weight, matrix_rows(c, 0, 1), matrix_rows(a, 0, 1),
        (weight_view){.codes = b}, flags);
    EXPECT(!isfinite(get(c, 0, random_below(c.columns))));
}

// The same bits as with the weights in f32, which the other checks hold to their formula.
static void check_backward(matrix b, int64_t rows) {
    const unsigned flags = random_below(2) ? MATMUL_ACCUMULATE : 0;
    matrix floats = random_matrix(DTYPE_F32, b.rows, b.columns, 1);
    for (int64_t i = 0; i < b.rows; i++)
        for (int64_t k = 0; k < b.columns; k++)
            put(floats, i, k, weight_at(b, i, k));
    matrix a = random_matrix(random_type(), rows, b.rows, 1);
    matrix c = random_matrix(DTYPE_F32, rows, b.columns, 1), wanted = copy_of(c);
    RUN(threaded, matmul_weight, c, a, (weight_view){.codes = b}, flags);
    RUN(serial, matmul, wanted, a, floats, flags);
    EXPECT(same_bits(c, wanted));
}

void check_quantized(void) {
    // Tokens, outputs and inputs. The last ones pass a piece of b, and a band of a.
    static const int sizes[][3] = {{1, 1, 1},   {1, 67, 131}, {2, 32, 64},   {3, 35, 97},
                                   {7, 49, 40}, {21, 33, 70}, {40, 270, 33}, {53, 5, 8300}};
    for (int i = 0; i < 2 * COUNT_OF(sizes); i++) {
        const int *size = sizes[i / 2];
        dtype type = i % 2 ? DTYPE_INT4 : DTYPE_INT8;
        describe("%s, %d by %d by %d", dtype_name(type), size[0], size[1], size[2]);
        matrix b = check_quantize(type, size[1], size[2]);
        check_rounding_product(b, size[0], random_type(), true);
        check_rounding_product(b, size[0], random_type(), false);
        check_backward(b, size[0]);
        free(b.data);
        free_matrices();
    }
}
