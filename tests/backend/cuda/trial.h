// A case runs twice with the same random numbers: on the CPU, whose results are kept, and on the
// GPU, whose results must agree with them. A failure ends the case.
#pragma once

#include "backend/backend.h"
#include "base/sizes.h"

extern backend *device; // of the current run
// A case sets it if all are to be, as attention on tensor cores needs.
extern bool rows_are_aligned;

#define RUN(op, ...) device->ops.op(device, __VA_ARGS__)

int64_t random_below(int64_t bound);
dtype random_type(void);

// In the device's memory, until the run ends.
void *on_device(const void *host, int64_t bytes);
// Uniform in (-range, range), with NaN between the rows. Half have rows aligned to 16 bytes.
matrix random_matrix(dtype type, int64_t rows, int64_t columns, double range);
matrix random_quantized(dtype type, int64_t rows, int64_t columns);
weight_view random_encoded(dtype type, int64_t rows, int64_t columns);
const token_place *random_places(int64_t count);

// Within `tolerance` of the largest value, plus a step of the type, and with the gaps untouched.
void expect_close(const char *what, matrix result, double tolerance);
void expect_same_bits(const char *what, matrix result);
void expect_number(const char *what, double result, double tolerance);

typedef struct {
    const char *name;
    void (*run)(int variant);
    int variants;
} trial;

extern const trial trials[]; // ends with one that has no name
