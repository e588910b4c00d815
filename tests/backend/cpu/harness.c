// Usage: check_ops LEVEL. Exits with 77 if this CPU lacks the level.
#include "harness.h"

#include "base/random.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { SKIPPED = 77, GAP_ELEMENTS = 3, GAP_BYTE = 0xff };

backend *serial, *threaded;
static char description[256];
static uint64_t draws;
static matrix made[64];
static int made_count;

void describe(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
}

void fail_at(const char *file, int line, const char *what, double got, double wanted) {
    fprintf(stderr, "%s:%d: %s, %s: %s is %.9g, not %.9g\n", file, line, serial->name, description,
            what, got, wanted);
    exit(1);
}

void expect_near(const char *file, int line, matrix values, int64_t row, int64_t column,
                 double wanted, double error) {
    static const double half_step[] = {
        [DTYPE_F32] = 0x1p-24, [DTYPE_BF16] = 0x1p-8, [DTYPE_F16] = 0x1p-11};
    double got = get(values, row, column), subnormal = values.type == DTYPE_F16 ? 0x1p-25 : 0;
    if (fabs(got - wanted) <= error + (fabs(wanted) + error) * half_step[values.type] + subnormal)
        return;
    char what[64];
    snprintf(what, sizeof what, "%s [%d, %d]", dtype_name(values.type), (int)row, (int)column);
    fail_at(file, line, what, got, wanted);
}

bool same_bits(matrix a, matrix b) {
    for (int64_t row = 0; row < a.rows; row++)
        if (memcmp(matrix_row(a, row), matrix_row(b, row), a.columns * dtype_bytes(a.type)))
            return false;
    return true;
}

int64_t random_below(int64_t bound) {
    return (int64_t)(random_derive(1, draws++) % (uint64_t)bound);
}

dtype random_type(void) {
    return (dtype)random_below(3);
}

// A gap comes before each row. None follows the last, so that the sanitizer sees an overrun.
static matrix blank_matrix(dtype type, int64_t rows, int64_t columns) {
    int64_t stride_bytes = (GAP_ELEMENTS + columns) * dtype_bytes(type);
    char *memory = malloc(rows * stride_bytes);
    EXPECT(memory && made_count < COUNT_OF(made));
    memset(memory, GAP_BYTE, rows * stride_bytes);
    return made[made_count++] = (matrix){memory + GAP_ELEMENTS * dtype_bytes(type), type, rows,
                                         columns, stride_bytes};
}

matrix random_matrix(dtype type, int64_t rows, int64_t columns, double range) {
    matrix values = blank_matrix(type, rows, columns);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            put(values, row, column, range * (2 * random_uniform(random_derive(1, draws++)) - 1));
    return values;
}

matrix copy_of(matrix from) {
    matrix to = blank_matrix(from.type, from.rows, from.columns);
    for (int64_t row = 0; row < from.rows; row++)
        memcpy(matrix_row(to, row), matrix_row(from, row), from.columns * dtype_bytes(from.type));
    return to;
}

void free_matrices(void) {
    while (made_count > 0) {
        matrix gaps = matrix_columns(made[--made_count], -GAP_ELEMENTS, GAP_ELEMENTS);
        for (int64_t row = 0; row < gaps.rows; row++)
            for (int64_t i = 0; i < GAP_ELEMENTS * dtype_bytes(gaps.type); i++)
                EXPECT(((unsigned char *)matrix_row(gaps, row))[i] == GAP_BYTE);
        free(gaps.data);
    }
}

double get(matrix values, int64_t row, int64_t column) {
    if (values.type == DTYPE_F32)
        return ((float *)matrix_row(values, row))[column];
    uint16_t half = ((uint16_t *)matrix_row(values, row))[column];
    return values.type == DTYPE_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

void put(matrix values, int64_t row, int64_t column, double value) {
    if (values.type == DTYPE_F32)
        ((float *)matrix_row(values, row))[column] = (float)value;
    else
        ((uint16_t *)matrix_row(values, row))[column] = values.type == DTYPE_BF16
                                                            ? bf16_from_float((float)value)
                                                            : f16_from_float((float)value);
}

double rounded(double value, dtype type) {
    if (type == DTYPE_F32)
        return (float)value;
    return type == DTYPE_BF16 ? bf16_to_float(bf16_from_float((float)value))
                              : f16_to_float(f16_from_float((float)value));
}

int main(int count, char **arguments) {
    osp_error error = {0};
    if (count != 2 || setenv("OVERSPILL_CPU", arguments[1], 1))
        return 2;
    if (!(serial = cpu_backend_open(1, &error)) || !(threaded = cpu_backend_open(5, &error))) {
        puts(error.message);
        return strstr(error.message, "lacks") ? SKIPPED : 1;
    }
    check_rows();
    check_matmul();
    check_quantized();
    check_encoded();
    check_layers();
    check_attention();
    check_recurrence();
    check_training();
    serial->close(serial);
    threaded->close(threaded);
    return 0;
}
