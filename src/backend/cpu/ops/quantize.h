// From weights to the blocks of base/quantized.h, and back. Each lane is a row of its own.
#pragma once

#include "backend/cpu/ops/vector.h"
#include "base/quantized.h"

enum {
    HEADERS_BYTES = 2 * QUANTIZED_PANEL,
    CODE_LINE_BYTES = 4 * QUANTIZED_PANEL,
    ZERO_BITS = 6,
    LARGEST_ZERO = (1 << ZERO_BITS) - 1,
    SCALE_SHIFT = 23 - 5, // what a scale lacks of a float's fraction
    LEAST_SCALE_BITS = (127 - 22) << 23,
};

// The values that a block's codes stand for: scale * (code - zero).
typedef struct {
    vec scale, zero;
} grid;

INLINE int code_bits(dtype type) {
    return type == DTYPE_INT4 ? 4 : 8;
}

// A 32-bit word of a block unpacks into two runs of this many consecutive codes.
INLINE int run_codes(dtype type) {
    return 16 / code_bits(type);
}

INLINE float largest_code(dtype type) {
    return (float)((1 << code_bits(type)) - 1);
}

INLINE float zero_step(dtype type) {
    return (largest_code(type) + 1) / (LARGEST_ZERO + 1);
}

INLINE vec vec_nearest(vec value) {
    return value + 0x1.8p23f - 0x1.8p23f;
}

INLINE vec vec_clamp(vec value, float least, float most) {
    return -vec_max(-vec_max(value, vec_splat(least)), vec_splat(-most));
}

// Of the LANES rows from `row` on.
INLINE grid load_grid(const char *block, int64_t row, dtype type) {
    vec_bits header = vec_load_u16(block + 2 * row);
    return (grid){(vec)((header >> ZERO_BITS << SCALE_SHIFT) + LEAST_SCALE_BITS),
                  vec_from_ints((vec_ints)(header & LARGEST_ZERO)) * zero_step(type)};
}

INLINE vec_bits load_run(const char *block, int64_t row, int64_t run, dtype type) {
    vec_bits word = (vec_bits)vec_load(block + HEADERS_BYTES + run / 2 * CODE_LINE_BYTES + 4 * row);
    return word >> run % 2 * code_bits(type) & (type == DTYPE_INT4 ? 0x0f0f0f0f : 0x00ff00ff);
}

// Writes a block transposed: a row of f32 `to` for each of its columns.
INLINE void dequantize_block(matrix to, const char *block, dtype type) {
    const int count = run_codes(type);
    for (int64_t row = 0; row < QUANTIZED_PANEL; row += LANES) {
        grid values = load_grid(block, row, type);
        UNROLLED_FOR (int64_t run = 0; run < QUANTIZED_BLOCK / count; run++)
            UNROLLED_FOR (int i = 0; i < count; i++) {
                vec_bits code = load_run(block, row, run, type) >> 32 / count * i & 0xff;
                vec_store((float *)matrix_row(to, run * count + i) + row,
                          values.scale * (vec_from_ints((vec_ints)code) - values.zero));
            }
    }
}

// ---- Choosing a grid ----

INLINE vec storable_scale(vec scale, bool upward) {
    vec_bits bits = (vec_bits)vec_clamp(scale, 0x1p-22f, 0x1.f8p9f);
    return (vec)((bits + (upward ? (1 << SCALE_SHIFT) - 1 : 1 << (SCALE_SHIFT - 1))) >>
                 SCALE_SHIFT << SCALE_SHIFT);
}

INLINE vec storable_zero(vec zero, dtype type) {
    return vec_nearest(vec_clamp(zero / zero_step(type), 0, LARGEST_ZERO)) * zero_step(type);
}

INLINE vec nearest_code(vec x, vec inverse_scale, vec zero, dtype type) {
    return vec_nearest(vec_clamp(vec_fma(x, inverse_scale, zero), 0, largest_code(type)));
}

// Least squares, in which a large weight counts for more: clipping one costs a model more than its
// square suggests.
typedef struct {
    const vec *x;
    vec importance[QUANTIZED_BLOCK];
    vec total, total_x; // weighted sums
    grid best;
    vec least_error; // less the sum of squares, which no grid changes
} grid_search;

// Takes the codes that `trial` gives, and keeps the storable grid that fits them, if it is better.
static void try_grid(grid_search *search, grid trial) {
    vec inverse = 1 / trial.scale, sum = {0}, squares = {0}, products = {0};
    for (int k = 0; k < QUANTIZED_BLOCK; k++) {
        vec code = nearest_code(search->x[k], inverse, trial.zero, DTYPE_INT4);
        vec weighted = search->importance[k] * code;
        sum += weighted;
        squares = vec_fma(weighted, code, squares);
        products = vec_fma(weighted, search->x[k], products);
    }
    vec slope =
        (search->total * products - sum * search->total_x) / (search->total * squares - sum * sum);
    slope = vec_select((vec_bits)(slope > 0) & (vec_bits)(slope < FLT_MAX), slope, trial.scale);
    vec zero = storable_zero((sum - search->total_x / slope) / search->total, DTYPE_INT4);
    squares += zero * (zero * search->total - 2 * sum);
    products -= zero * search->total_x;
    vec scale = storable_scale(products / vec_max(squares, vec_splat(FLT_MIN)), false);
    vec error = scale * (scale * squares - 2 * products);
    vec_bits better = (vec_bits)(error < search->least_error);
    search->least_error = vec_select(better, error, search->least_error);
    search->best.scale = vec_select(better, scale, search->best.scale);
    search->best.zero = vec_select(better, zero, search->best.zero);
}

static grid search_grid(const vec x[QUANTIZED_BLOCK], vec middle, vec range) {
    grid_search search = {
        .x = x, .best.scale = storable_scale(range / 15, true), .least_error = vec_splat(FLT_MAX)};
    for (int k = 0; k < QUANTIZED_BLOCK; k++) {
        search.importance[k] = 1 + 8 * vec_abs(x[k]) / range;
        search.total += search.importance[k];
        search.total_x += search.importance[k] * x[k];
    }
    for (int half_steps = 29; half_steps <= 33; half_steps++) {
        vec scale = 2 * range / (float)half_steps;
        for (int thirds = -1; thirds <= 1; thirds++)
            try_grid(&search, (grid){scale, 7.5f + (float)thirds / 3 - middle / scale});
    }
    try_grid(&search, search.best);
    return search.best;
}

static grid choose_block_grid(const vec x[QUANTIZED_BLOCK], dtype type) {
    vec above = vec_splat(0x1p-22f), below = above;
    for (int k = 0; k < QUANTIZED_BLOCK; k++) {
        above = vec_max(above, x[k]);
        below = vec_max(below, -x[k]);
    }
    vec middle = (above - below) / 2, range = above + below;
    if (type == DTYPE_INT4)
        return search_grid(x, middle, range);
    // Rounding the zero moves every code by up to two.
    vec scale = storable_scale(range / 251, true);
    return (grid){scale, storable_zero(127.5f - middle / scale, type)};
}

// ---- The op ----

INLINE void store_block(char *block, int64_t row, const vec x[QUANTIZED_BLOCK], dtype type) {
    grid values = choose_block_grid(x, type);
    vec_bits scale = ((vec_bits)values.scale - LEAST_SCALE_BITS) >> SCALE_SHIFT;
    vec_store_u16(block + 2 * row,
                  scale << ZERO_BITS | (vec_bits)vec_to_ints(values.zero / zero_step(type)));
    const int count = run_codes(type), line_codes = 2 * count;
    vec inverse = 1 / values.scale;
    for (int64_t line = 0; line < QUANTIZED_BLOCK / line_codes; line++) {
        vec_bits word = {0};
        for (int i = 0; i < line_codes; i++) {
            vec code = nearest_code(x[line * line_codes + i], inverse, values.zero, type);
            word |= (vec_bits)vec_to_ints(code) << (i % count * 2 + i / count) * code_bits(type);
        }
        vec_store(block + HEADERS_BYTES + line * CODE_LINE_BYTES + 4 * row, (vec)word);
    }
}

typedef struct {
    matrix to, from;
    bool transposed;
    _Atomic bool *refused;
} quantize_job;

// Lane i of x[k] is the weight of row + i and column + k, or zero past either end.
static void load_weights(vec x[QUANTIZED_BLOCK], const quantize_job *job, int64_t row,
                         int64_t column) {
    const matrix from = job->from;
    if (job->transposed) {
        for (int64_t k = 0; k < QUANTIZED_BLOCK; k++)
            x[k] = column + k < from.rows ? load(row_of(from, column + k), row) : (vec){0};
        return;
    }
    float rows[LANES][QUANTIZED_BLOCK];
    for (int64_t i = 0; i < LANES; i++)
        for (int64_t k = 0; k < QUANTIZED_BLOCK; k += LANES)
            vec_store(&rows[i][k],
                      row + i < from.rows ? load(row_of(from, row + i), column + k) : (vec){0});
    for (int64_t k = 0; k < QUANTIZED_BLOCK; k += 4)
        vec_load_columns(x + k, (const char *)&rows[0][k], sizeof rows[0]);
}

static bool is_storable(const vec x[QUANTIZED_BLOCK]) {
    vec_bits fine = ~(vec_bits){0};
    for (int k = 0; k < QUANTIZED_BLOCK; k++)
        fine &= (vec_bits)(vec_abs(x[k]) <= (float)QUANTIZED_LARGEST);
    return vec_sum(vec_keep(fine, vec_splat(1))) == LANES;
}

static void quantize_task(const void *context, int64_t first, int64_t end) {
    const quantize_job *job = context;
    const int64_t blocks = divide_up(job->to.columns, QUANTIZED_BLOCK);
    for (int64_t i = first; i < end; i++) {
        int64_t panel_row = i / blocks * QUANTIZED_PANEL, column = i % blocks * QUANTIZED_BLOCK;
        char *block = matrix_row(quantized_columns(job->to, column, QUANTIZED_BLOCK), panel_row);
        for (int64_t row = 0; row < QUANTIZED_PANEL; row += LANES) {
            vec x[QUANTIZED_BLOCK];
            load_weights(x, job, panel_row + row, column);
            if (!is_storable(x))
                *job->refused = true;
            else if (job->to.type == DTYPE_INT4)
                store_block(block, row, x, DTYPE_INT4);
            else
                store_block(block, row, x, DTYPE_INT8);
        }
    }
}

static bool op_quantize(backend *self, matrix to, matrix from, bool transposed) {
    assert(to.rows == (transposed ? from.columns : from.rows));
    assert(to.columns == (transposed ? from.rows : from.columns));
    _Atomic bool refused = false;
    cpu_split(self, divide_up(to.rows, QUANTIZED_PANEL) * divide_up(to.columns, QUANTIZED_BLOCK), 1,
              (int64_t)8 * QUANTIZED_PANEL * QUANTIZED_BLOCK, quantize_task,
              &(quantize_job){to, from, transposed, &refused});
    return !refused;
}
