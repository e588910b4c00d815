// Checks of a back end's ops against plain fp64 formulas. They use no test library, so that they
// also build for another architecture. A failed check ends the program.
#pragma once

#include "backend/backend.h"
#include "base/sizes.h"

#include <math.h>

// One level twice: on one thread, and on several.
extern backend *serial, *threaded;

#define RUN(on, op, ...) (on)->ops.op(on, __VA_ARGS__)

// Names the case in the message of a failure.
PRINTF_LIKE(1) void describe(const char *format, ...);
_Noreturn void fail_at(const char *file, int line, const char *what, double got, double wanted);

#define EXPECT(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition, 0, 1))
// `error` is what f32 arithmetic may add; one rounding to the matrix's type is allowed on top.
#define EXPECT_NEAR(values, row, column, wanted, error)                                            \
    expect_near(__FILE__, __LINE__, values, row, column, wanted, error)
void expect_near(const char *file, int line, matrix values, int64_t row, int64_t column,
                 double wanted, double error);
bool same_bits(matrix a, matrix b);

// Seeded.
int64_t random_below(int64_t bound);
dtype random_type(void);

// Uniform in (-range, range). Rows are aligned to their element only, with NaN between them.
matrix random_matrix(dtype type, int64_t rows, int64_t columns, double range);
matrix copy_of(matrix from);
// Frees every matrix made so far, and checks that nothing wrote between its rows.
void free_matrices(void);

double get(matrix values, int64_t row, int64_t column);
void put(matrix values, int64_t row, int64_t column, double value);
double rounded(double value, dtype type);

// a b' where the rows of a are rounded to integers. An `exact` a is one that 8 bits hold.
void check_rounding_product(matrix b, int64_t rows, dtype a_type, bool exact);

void check_rows(void);
void check_matmul(void);
void check_quantized(void);
void check_encoded(void);
void check_layers(void);
void check_attention(void);
void check_recurrence(void);
void check_training(void);
