// Usage: check_gpu_ops [FIRST]. Prints a line for each group of ops, from the one with that index.
// The status is 1 if any differs from the CPU, and 2 if the card failed, which ends the trial.
#include "trial.h"

#include "../random_weight.h"
#include "backend/gpu.h"
#include "base/arena.h"
#include "base/buffer.h"
#include "base/quantized.h"
#include "base/random.h"

#include <math.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#define MEMORY_BYTES (96 * MIB)

backend *device;
bool rows_are_aligned;
static arena memory;
static uint64_t seed, draws;
static buffer kept; // of doubles: the CPU's results
static int64_t compared;
static const trial *current;
static char mismatch[200]; // the first of the current case

static void fail(const char *what, int64_t index, double got, double wanted) {
    if (!*mismatch)
        snprintf(mismatch, sizeof mismatch, "in variant %d, %s [%lld] is %.9g, not %.9g", (int)seed,
                 what, (long long)index, got, wanted);
}

int64_t random_below(int64_t bound) {
    return (int64_t)(random_derive(seed, draws++) % (uint64_t)bound);
}

dtype random_type(void) {
    return (dtype)random_below(3);
}

static void *allocate(int64_t bytes) {
    void *host = malloc((size_t)bytes);
    if (!host)
        abort();
    return host;
}

void *on_device(const void *host, int64_t bytes) {
    void *copy = arena_take(&memory, bytes, CACHE_LINE_BYTES);
    RUN(upload, copy, host, bytes);
    return copy;
}

matrix random_matrix(dtype type, int64_t rows, int64_t columns, double range) {
    int64_t stride = random_below(2) && !rows_are_aligned ? columns + 3 : round_up(columns + 1, 8);
    matrix values = {NULL, type, rows, columns, stride * dtype_bytes(type)};
    char *host = values.data = allocate(rows * values.stride_bytes);
    memset(host, 0xff, (size_t)(rows * values.stride_bytes));
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0; i < columns; i++) {
            float value = (float)(range * (2 * random_uniform(random_derive(seed, draws++)) - 1));
            if (type == DTYPE_F32)
                ((float *)matrix_row(values, row))[i] = value;
            else
                ((uint16_t *)matrix_row(values, row))[i] =
                    type == DTYPE_BF16 ? bf16_from_float(value) : f16_from_float(value);
        }
    }
    values.data = on_device(host, rows * values.stride_bytes);
    free(host);
    return values;
}

matrix random_quantized(dtype type, int64_t rows, int64_t columns) {
    float *plain = allocate(rows * columns * (int64_t)sizeof *plain);
    for (int64_t i = 0; i < rows * columns; i++)
        plain[i] =
            (float)(random_uniform(random_derive(seed, draws++)) - 0.3) * (float)(1 + i / 32 % 3);
    matrix values = quantized_matrix(NULL, type, rows, columns);
    void *host = values.data = allocate(quantized_bytes(values));
    if (!RUN(quantize, values, matrix_dense(plain, DTYPE_F32, rows, columns), false))
        abort();
    values.data = on_device(host, quantized_bytes(values));
    free(host);
    free(plain);
    return values;
}

static void move_to_device(matrix *whole) {
    void *host = whole->data;
    if (host)
        whole->data = on_device(host, stored_bytes(*whole));
    free(host);
}

weight_view random_encoded(dtype type, int64_t rows, int64_t columns) {
    weight_view b = random_weight(type, rows, columns, random_derive(seed, draws++));
    move_to_device(&b.codes);
    move_to_device(&b.scales);
    return b;
}

const token_place *random_places(int64_t count) {
    token_place *host = allocate(count * (int64_t)sizeof *host);
    for (int64_t i = 0; i < count; i++)
        host[i] = (token_place){(int32_t)random_below(100000), (int32_t)random_below(2),
                                random_derive(seed, draws++)};
    const token_place *places = on_device(host, count * (int64_t)sizeof *host);
    free(host);
    return places;
}

static void compare(const char *what, int64_t index, double got, double absolute, double relative) {
    if (!device->gpu) {
        BUFFER_PUSH(&kept, double, got);
        return;
    }
    double wanted = BUFFER_ITEMS(&kept, double)[compared++];
    if (!(fabs(got - wanted) <= absolute + relative * fabs(wanted)))
        fail(what, index, got, wanted);
}

static double bits_at(const char *host, dtype type, int64_t index) {
    return type == DTYPE_F32 ? ((const uint32_t *)host)[index] : ((const uint16_t *)host)[index];
}

static double value_at(const char *host, dtype type, int64_t index) {
    uint32_t bits = (uint32_t)bits_at(host, type, index);
    return type == DTYPE_F32    ? float_from_bits(bits)
           : type == DTYPE_BF16 ? bf16_to_float((uint16_t)bits)
                                : f16_to_float((uint16_t)bits);
}

static void expect(const char *what, matrix result, bool exact, double tolerance) {
    static const double steps[] = {
        [DTYPE_F32] = 0x1p-23, [DTYPE_BF16] = 0x1p-7, [DTYPE_F16] = 0x1p-10};
    const int64_t stride = result.stride_bytes / dtype_bytes(result.type);
    char *host = allocate(result.rows * result.stride_bytes);
    RUN(download, host, result.data, result.rows * result.stride_bytes);
    double largest = 0;
    for (int64_t i = 0; device->gpu && !exact && i < result.rows * stride; i++)
        if (i % stride < result.columns)
            largest = fmax(largest, fabs(BUFFER_ITEMS(&kept, double)[compared + i]));
    double absolute = tolerance * largest + (result.type == DTYPE_F16 ? 0x1p-24 : 0);
    for (int64_t i = 0; i < result.rows * stride; i++) {
        if (exact || i % stride >= result.columns)
            compare(what, i, bits_at(host, result.type, i), 0, 0);
        else
            compare(what, i, value_at(host, result.type, i), absolute, steps[result.type]);
    }
    free(host);
}

void expect_close(const char *what, matrix result, double tolerance) {
    expect(what, result, false, tolerance);
}

void expect_same_bits(const char *what, matrix result) {
    expect(what, result, true, 0);
}

void expect_number(const char *what, double result, double tolerance) {
    compare(what, 0, result, 0, tolerance);
}

static void run_variant(backend *on, arena where, int variant) {
    device = on;
    memory = where;
    seed = (uint64_t)variant;
    draws = compared = 0;
    rows_are_aligned = false;
    current->run(variant);
}

// Those that backend.h calls NULL but on the CPU.
static bool is_cpus_alone(size_t offset) {
    return offset == offsetof(backend_ops, adam_mirrored) ||
           (offset >= offsetof(backend_ops, choose_groups) &&
            offset < offsetof(backend_ops, loss_scan));
}

static bool has_every_op(const backend *card, osp_error *error) {
    void (*ops[sizeof card->ops / sizeof card->ops.zero])(void);
    memcpy(ops, &card->ops, sizeof ops);
    for (int i = 0; i < COUNT_OF(ops); i++)
        if (!ops[i] && !is_cpus_alone(i * sizeof *ops))
            return FAIL(error, OSP_ERROR_UNSUPPORTED, "op %d of the table is missing", i);
    return true;
}

typedef struct {
    backend *card;
    arena host_memory, card_memory;
    int status;
} rig;

static void *run_trial(void *context) {
    rig *on = context;
    osp_error error;
    char first[sizeof mismatch] = "";
    int failures = 0;
    for (int variant = 0; variant < current->variants; variant++) {
        *mismatch = 0;
        buffer_truncate(&kept, 0);
        run_variant(on->card->gpu->host, on->host_memory, variant);
        run_variant(on->card, on->card_memory, variant);
        if (!on->card->gpu->check(on->card->gpu, &error)) {
            printf("%s: FAILED in variant %d, where %s\n", current->name, variant, error.message);
            on->status = 2;
            return NULL;
        }
        if (!compared)
            fail("the count of results", 0, 0, 1);
        if (*mismatch && !failures++)
            memcpy(first, mismatch, sizeof first);
    }
    if (failures)
        printf("%s: FAILED %d of %d cases; %s\n", current->name, failures, current->variants,
               first);
    else
        printf("%s: %d cases agree with the CPU\n", current->name, current->variants);
    on->status |= failures > 0;
    return NULL;
}

// On the second card if there is one, and from a new thread each time, which starts on the first.
int main(int count, char **words) {
    const long first = count > 1 ? strtol(words[1], NULL, 10) : 0;
    osp_error error = {0};
    rig on = {.card_memory.capacity_bytes = MEMORY_BYTES};
    backend *card = cpu_backend_open(2, &error);
    if (!card || !(on.card = card = gpu_backend_open(card, 1, 2, &error)) ||
        !has_every_op(card, &error) || !arena_map(&on.host_memory, MEMORY_BYTES, &error) ||
        !(on.card_memory.base = card->gpu->allocate(card->gpu, MEMORY_BYTES, &error))) {
        printf("the card: FAILED to open, since %s\n", error.message);
        return 1;
    }
    for (current = trials; current->name && on.status < 2; current++) {
        pthread_t thread;
        if (current - trials >= first &&
            (pthread_create(&thread, NULL, run_trial, &on) || pthread_join(thread, NULL)))
            abort();
        fflush(stdout);
    }
    card->gpu->release(card->gpu, on.card_memory.base);
    card->close(card);
    arena_unmap(&on.host_memory);
    buffer_free(&kept);
    return on.status;
}
