// Times the CPU ops, called tile by tile as a pass calls them. Prints one line a case.
//
// Usage: bench_ops THREADS f32|bf16|f16 [PART OF A CASE'S NAME]
//
// One thread is timed by its own CPU time, so that other programs disturb it less.
#include "backend/backend.h"
#include "base/arena.h"
#include "base/random.h"
#include "base/sizes.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { TOKENS = 512, ROW_LIMIT = 4096 };
static const int64_t LARGER_THAN_CACHES = 256 * MIB;

static backend *cpu;
static arena memory;
static dtype type;
static clockid_t timer;
static const char *filter = "";
static char name[80];

#define RUN(op, ...) cpu->ops.op(cpu, __VA_ARGS__)
// Names the next case, and frees the matrices of the last.
#define CHOSEN(...)                                                                                \
    (memory.used_bytes = 0, snprintf(name, sizeof name, __VA_ARGS__), strstr(name, filter))
// Runs the next statement for a third of a second, and prints its best rate.
#define MEASURE(amount, unit) for (stopwatch watch = {0}; lap(&watch, (double)(amount), unit);)

typedef struct {
    double start, total, best;
    int laps;
} stopwatch;

static bool lap(stopwatch *watch, double amount, const char *unit) {
    struct timespec time;
    clock_gettime(timer, &time);
    double now = (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
    if (watch->laps++ > 0) {
        watch->total += now - watch->start;
        watch->best = fmax(watch->best, amount / (now - watch->start));
    }
    watch->start = now;
    if (watch->total < 0.3 || watch->laps <= 3)
        return true;
    printf("%-48s %8.2f %s\n", name, watch->best * 1e-9, unit);
    return false;
}

static matrix filled(dtype of, int64_t rows, int64_t columns) {
    static float values[65536 + 1024];
    for (int i = 0; values[COUNT_OF(values) - 1] == 0; i++)
        values[i] = (float)random_uniform(random_derive(0, (uint64_t)i)) - 0.5f;
    void *data = arena_take(&memory, rows * columns * dtype_bytes(of), PAGE_BYTES);
    matrix result = matrix_dense(data, of, rows, columns);
    RUN(convert, result, (matrix){values, DTYPE_F32, rows, columns, rows <= 1024 ? 4 : 0});
    return result;
}

static int64_t tile_rows(int64_t columns, int64_t tile_elements) {
    return max64(32, round_down(tile_elements / columns, 32));
}

static void time_training(int outputs, int inputs, int tile_elements) {
    static const char *const directions[] = {"forward", "input-gradient", "weight-gradient"};
    const int64_t step = tile_rows(inputs, tile_elements);
    for (int direction = 0; direction < 3; direction++) {
        if (!CHOSEN("%s %dx%dx%d tile %dK", directions[direction], TOKENS, outputs, inputs,
                    tile_elements / 1024))
            continue;
        matrix weights = filled(type, outputs, inputs), x = filled(type, TOKENS, inputs);
        matrix y = filled(type, TOKENS, outputs), dx = filled(DTYPE_F32, TOKENS, inputs);
        MEASURE (2.0 * TOKENS * outputs * inputs, "GFLOP/s")
            for (int64_t row = 0; row < outputs; row += step) {
                matrix tile = matrix_rows(weights, row, min64(step, outputs - row));
                matrix slice = matrix_columns(y, row, tile.rows);
                if (direction == 0)
                    RUN(matmul, slice, x, tile, MATMUL_TRANSPOSE_B);
                else if (direction == 1)
                    RUN(matmul, dx, slice, tile, row ? MATMUL_ACCUMULATE : 0);
                else
                    RUN(matmul, tile, slice, x, MATMUL_TRANSPOSE_A);
            }
    }
}

// A large product, in laps long enough to show the rate that the cores sustain.
static void time_sustained(void) {
    enum { SIDE = 4096, LAPS = 3 };
    if (!CHOSEN("sustained %dx%dx%d", 2 * TOKENS, SIDE, SIDE))
        return;
    matrix w = filled(type, SIDE, SIDE), x = filled(type, 2 * TOKENS, SIDE);
    matrix y = filled(type, 2 * TOKENS, SIDE);
    MEASURE (LAPS * 4.0 * TOKENS * SIDE * SIDE, "GFLOP/s")
        for (int i = 0; i < LAPS; i++)
            RUN(matmul, y, x, w, MATMUL_TRANSPOSE_B);
}

// With weights stored [out, in], or [in, out] as GPT-2's are.
static void time_decode(int tokens, int columns, bool in_out) {
    if (!CHOSEN("decode %s %d tokens, width %d", in_out ? "in-out" : "out-in", tokens, columns))
        return;
    const int64_t step = tile_rows(columns, MIB);
    const int64_t rows = round_down(LARGER_THAN_CACHES / dtype_bytes(type) / columns, step);
    matrix weights = filled(type, rows, columns), x = filled(type, tokens, in_out ? step : columns);
    matrix y = filled(DTYPE_F32, tokens, in_out ? columns : step);
    const bool by_bytes = tokens <= 4;
    MEASURE (rows *columns *(by_bytes ? dtype_bytes(type) : 2 * tokens),
             by_bytes ? "GB/s" : "GFLOP/s")
        for (int64_t row = 0; row < rows; row += step)
            RUN(matmul, y, x, matrix_rows(weights, row, step),
                in_out ? MATMUL_ACCUMULATE : MATMUL_TRANSPOSE_B);
}

// Every byte is one that makes a sane scale, in whichever way a type reads it.
static matrix filled_with_bytes(dtype of, int64_t rows, int64_t columns) {
    const int64_t stride_bytes = dtype_row_bytes(of, columns);
    void *data = arena_take(&memory, rows * stride_bytes, PAGE_BYTES);
    memset(data, 0x3b, (size_t)(rows * stride_bytes));
    return (matrix){data, of, rows, columns, stride_bytes};
}

typedef struct {
    int tokens, rows, columns; // of one product
    int group;                 // so many go together, as experts do
    bool backward;
} stored_case;

// With weights that come from memory, and are `stored` in any type.
static void time_stored(dtype stored, stored_case of) {
    if (!CHOSEN("%s %s %dx%dx%d, %d at once", dtype_name(stored),
                of.backward ? "backward" : "forward", of.tokens, of.rows, of.columns, of.group))
        return;
    const dtype_entry *entry = &dtypes[stored];
    const int64_t step = of.group * of.rows, row_bytes = dtype_row_bytes(stored, of.columns);
    const int64_t rows = round_up(LARGER_THAN_CACHES / row_bytes / (1 + of.tokens / 16), step);
    weight_view weights = {.codes = filled_with_bytes(stored, rows, of.columns)};
    if (entry->scales.rows)
        weights.scales = filled_with_bytes(entry->scales.type, rows,
                                           divide_up(of.columns, entry->scales.columns));
    const int64_t all_tokens = of.group * of.tokens;
    const matrix a = filled(type, all_tokens, of.backward ? of.rows : of.columns);
    const matrix c = filled(DTYPE_F32, all_tokens, of.backward ? of.columns : of.rows);
    weight_product group[GROUP_LIMIT];
    MEASURE (rows *(of.tokens == 1 ? row_bytes : 2 * of.tokens * of.columns),
             of.tokens == 1 ? "GB/s" : "GFLOP/s")
        for (int64_t row = 0; row < rows; row += step) {
            for (int i = 0; i < of.group; i++)
                group[i] = (weight_product){matrix_rows(c, i * of.tokens, of.tokens),
                                            matrix_rows(a, i * of.tokens, of.tokens),
                                            weight_rows(weights, row + i * of.rows, of.rows),
                                            of.backward ? 0 : MATMUL_TRANSPOSE_B};
            RUN(matmul_group, group, of.group);
        }
}

static void time_stored_types(void) {
    static const stored_case cases[] = {{1, 2048, 2048, 1, false},   {1, 512, 8192, 1, false},
                                        {1, 768, 2048, 8, false},    {1, 2048, 768, 8, false},
                                        {8, 2048, 2048, 1, false},   {32, 768, 2048, 8, false},
                                        {512, 2048, 2048, 1, false}, {512, 512, 8192, 1, false},
                                        {32, 768, 2048, 8, true},    {512, 2048, 2048, 1, true}};
    for (dtype stored = 0; stored <= DTYPE_IQ4_XS; stored++)
        for (int i = 0; i < COUNT_OF(cases) && (stored == type || dtype_is_quantized(stored)); i++)
            time_stored(stored, cases[i]);
}

// Only the products of pairs that the mask keeps are counted: two forward and five backward.
static void time_attention(attention_form form, int queries, int keys, bool backward) {
    if (!CHOSEN("attention %s %d of %d, heads %d/%d of %d", backward ? "backward" : "forward",
                queries, keys, form.heads, form.key_heads, form.head_size))
        return;
    const int width = form.heads * form.head_size, key_width = form.key_heads * form.head_size;
    matrix q = filled(type, queries, width), out = filled(type, queries, width);
    matrix sums = filled(DTYPE_F32, queries, width),
           stats = filled(DTYPE_F32, queries, 2 * form.heads);
    matrix gradient = filled(DTYPE_F32, queries, width + 2 * key_width);
    attention_span span = {0,
                           queries,
                           keys - queries,
                           0,
                           filled(type, keys, key_width),
                           filled(type, keys, key_width)};
    const double pairs = queries * (keys - (queries - 1) / 2.0);
    MEASURE (pairs * 2 * width * (backward ? 5 : 2), "GFLOP/s") {
        if (!backward || watch.laps == 1) {
            RUN(attend_begin, sums, stats);
            RUN(attend, &form, sums, stats, q, &span, 1);
            RUN(attend_end, &form, out, sums, stats);
        }
        if (backward)
            RUN(attend_backward, &form, gradient, q, out, stats, q, &span, 1);
    }
}

#define TIME_OP(op, ...)                                                                           \
    if (CHOSEN("op " #op))                                                                         \
        MEASURE (TOKENS *WIDTH, "G elements/s")                                                    \
    RUN(op, __VA_ARGS__)

static void time_elementwise(void) {
    enum { WIDTH = 1024 };
    static token_place places[TOKENS];
    static loss_state states[TOKENS];
    static int32_t targets[TOKENS];
    static float scratch[2 * TOKENS];
    for (int i = 0; i < TOKENS; i++)
        places[i].position = i;
    memory.used_bytes = 0;
    matrix x = filled(type, TOKENS, WIDTH), y = filled(type, TOKENS, WIDTH);
    matrix wide = filled(type, TOKENS, 2 * WIDTH), d_wide = filled(type, TOKENS, 2 * WIDTH);
    matrix f32 = filled(DTYPE_F32, TOKENS, WIDTH), squares = filled(DTYPE_F32, TOKENS, WIDTH);
    matrix weight = filled(type, 1, WIDTH), d_weight = filled(DTYPE_F32, 1, WIDTH);
    master value = {filled(type, TOKENS, WIDTH),
                    type == DTYPE_BF16 ? filled(type, TOKENS, WIDTH) : NO_MATRIX};
    const adam_step step = {1, 0, 0.9f, 0.1f, 0.99f, 0.01f, 1, 1e-5f, 1, 1e-8f, 0};
    const norm_form norm = {.epsilon = 1e-5f};
    double total = 0;
    RUN(zero, squares);
    TIME_OP(convert, y, f32);
    TIME_OP(add, y, f32, x);
    TIME_OP(sum_squares, &total, x, 1);
    TIME_OP(norm, norm, y, f32, weight, NO_MATRIX);
    TIME_OP(activate, ACTIVATION_SILU, y, wide);
    TIME_OP(activate_backward, ACTIVATION_SILU, d_wide, x, wide);
    TIME_OP(rotate, y, 64, matrix_columns(weight, 0, 32), 1, places, false);
    TIME_OP(dropout, (dropout_form){1e-6f, 0}, y, places);
    RUN(loss_scan, states, f32, 0, targets);
    TIME_OP(loss_scan, states, f32, 0, targets);
    TIME_OP(loss_backward, y, f32, 0, targets, states, 1);
    TIME_OP(adam, &step, value, f32, squares, x);
    RUN(zero, wide);
    TIME_OP(adam_packed, &step, value, matrix_dense(wide.data, DTYPE_BF16, TOKENS, WIDTH), x);
    TIME_OP(norm_backward, norm, f32, x, weight, d_weight, NO_MATRIX, scratch);
}

// What decoding a small model pays for each product: the plan of its tasks and their handover.
static void time_dispatch(void) {
    if (!CHOSEN("dispatch of 1x128x512"))
        return;
    matrix c = filled(DTYPE_F32, 1, 128), a = filled(type, 1, 512), b = filled(type, 128, 512);
    MEASURE (100 * 1e6, "calls/ms")
        for (int i = 0; i < 100; i++)
            RUN(matmul, c, a, b, MATMUL_TRANSPOSE_B);
}

int main(int count, char **arguments) {
    while (count >= 3 && type < DTYPE_F16 && strcmp(arguments[2], dtype_name(type)) != 0)
        type++;
    const int threads = count >= 3 ? (int)strtol(arguments[1], NULL, 10) : 0;
    if (threads < 1 || strcmp(arguments[2], dtype_name(type)) != 0) {
        fputs("usage: bench_ops THREADS f32|bf16|f16 [PART OF A CASE'S NAME]\n", stderr);
        return 2;
    }
    filter = count > 3 ? arguments[3] : "";
    timer = threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC;
    osp_error error = {0};
    if (!(cpu = cpu_backend_open(threads, &error)) || !arena_map(&memory, GIB, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    static const int shapes[][2] = {
        {1536, 576}, {576, 1536}, {8192, 2048}, {4096, 4096}, {2048, 11008}};
    for (int i = 0; i < 2 * COUNT_OF(shapes); i++)
        time_training(shapes[i / 2][0], shapes[i / 2][1], i % 2 ? 128 * KIB : 2 * MIB);
    time_sustained();
    static const int tokens[] = {1, 2, 4, 8, 16, 32, 48};
    for (int i = 0; i < 3 * COUNT_OF(tokens); i++)
        time_decode(tokens[i / 3], (int[]){576, 4096, 3072}[i % 3], i % 3 == 2);
    time_stored_types();
    static const attention_form forms[] = {{9, 3, 64, .scale = 0.1f}, {8, 8, 128, .scale = 0.1f}};
    for (int i = 0; i < COUNT_OF(forms); i++) {
        time_attention(forms[i], 1, ROW_LIMIT, false);
        for (int variant = 0; variant < 4; variant++)
            time_attention(forms[i], variant / 2 ? 2048 : TOKENS, variant / 2 ? 2048 : TOKENS,
                           variant % 2);
    }
    time_elementwise();
    time_dispatch();
    arena_unmap(&memory);
    cpu->close(cpu);
    return 0;
}
