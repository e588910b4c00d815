// Products of many rows. A block of b is packed into panels that stay in the L2 cache. Strips of a
// are packed as they come, and each panel of a stays in L1 while it meets every panel of b.
#pragma once

#include "backend/cpu/ops/product_tile.h"

enum {
    BLOCK_DEPTH = 288, // cells, at most
    BLOCK_COLUMNS = 256,
    // Rows whole pages apart crowd the caches, so few are fetched ahead. A strip that runs across
    // the sum is wider, to use whole lines.
    ALONG_STRIP_ROWS = 24,
    ACROSS_STRIP_ROWS = 96,
    PACK_AHEAD = 16,                         // rows
    ALONG_STRIDE = BLOCK_DEPTH + LINE_CELLS, // the extra line spreads rows over the cache's sets
    STRIP_FLOATS = ACROSS_STRIP_ROWS * ALONG_STRIDE,
};
_Static_assert(STRIP_FLOATS + BLOCK_COLUMNS * ALONG_STRIDE <= PACKED_FLOATS, "blocks fit");
_Static_assert((BLOCK_DEPTH * TILE_COLUMNS) <= SPARE_FLOATS, "a panel fits");
_Static_assert(ALONG_STRIP_ROWS % TILE_ROWS == 0 && ACROSS_STRIP_ROWS % TILE_ROWS == 0,
               "they divide");

static float *packed_panels(cpu_scratch *scratch) {
    return scratch->packed + STRIP_FLOATS;
}

INLINE void pack_across_as(float *to, int64_t width, matrix from, int64_t columns, dtype type,
                           dtype a_type) {
    from.type = type;
    const int64_t depth = cell_count(from.rows, a_type), panel = panel_floats(depth, width);
    const int64_t loaded = round_up(width, LANES),
                  whole = min64(columns, from.columns - loaded + 1);
    for (int64_t k = 0; k < depth; k++) {
        for (int64_t j = 0; j < cell_values(a_type); j++) {
            const char *ahead = matrix_row(from, (k + PACK_AHEAD) * cell_values(a_type) + j);
            for (int64_t at = 0; at < columns * dtype_bytes(type) + CACHE_LINE_BYTES / 2;
                 at += CACHE_LINE_BYTES)
                __builtin_prefetch(ahead + at);
        }
        float *run = to + k * width;
        int64_t first = 0;
        // Sliced to a constant width, the loads need no test for a tail.
        for (; first < whole; first += width, run += panel)
            UNROLLED_FOR (int64_t i = 0; i < width; i += LANES)
                vec_store(run + i, read_across(matrix_columns(from, first, loaded), k, i, a_type));
        for (; first < columns; first += width, run += panel)
            for (int64_t i = 0; i < width; i += LANES)
                vec_store(run + i, read_across(from, k, first + i, a_type));
    }
}

// Packs the first `columns` of a matrix whose sum runs down its rows.
INLINE void pack_across(float *to, int64_t width, matrix from, int64_t columns, dtype a_type) {
    if (from.type == DTYPE_BF16 && is_paired(a_type))
        pack_across_as(to, width, from, columns, DTYPE_BF16, DTYPE_BF16);
    else if (from.type == DTYPE_F16 || needs_rounding(from.type, a_type))
        pack_across_as(to, width, from, columns, from.type, a_type);
    else if (from.type == DTYPE_BF16)
        pack_across_as(to, width, from, columns, DTYPE_BF16, DTYPE_F32);
    else
        pack_across_as(to, width, from, columns, DTYPE_F32, DTYPE_F32);
}

// Packs a b whose sum runs along its rows. Any excess is overwritten by the next panel.
static void pack_along(float *to, matrix from, dtype a_type, float *spare) {
    const int64_t depth = cell_count(from.columns, a_type);
    for (int64_t first = 0; first < from.rows; first += TILE_COLUMNS) {
        transpose_panel((tile_row *)to,
                        matrix_rows(from, first, min64(TILE_COLUMNS, from.rows - first)), a_type,
                        spare);
        to += panel_floats(depth, TILE_COLUMNS);
    }
}

static void multiply_band(matrix sums, tile_band *job, const float *b) {
    const int64_t whole = sums.rows % TILE_THIRD ? 0 : sums.columns / TILE_COLUMNS;
    job->sums = sums.data;
    job->stride_bytes = sums.stride_bytes;
    job->rows = sums.rows;
    job->b = b;
    multiply_tiles(job, whole);
    // At an edge, the kernel works on a copy that has room for its excess.
    for (int64_t i = whole; i * TILE_COLUMNS < sums.columns; i++) {
        matrix part = matrix_columns(sums, i * TILE_COLUMNS,
                                     min64(TILE_COLUMNS, sums.columns - i * TILE_COLUMNS));
        tile_row copy[TILE_ROWS] = {0};
        matrix padded = {copy, DTYPE_F32, part.rows, part.columns, sizeof(tile_row)};
        job->sums = padded.data;
        job->stride_bytes = padded.stride_bytes;
        job->b = b + i * panel_floats(job->depth, TILE_COLUMNS);
        if (job->accumulate)
            convert_matrix(padded, part);
        multiply_tiles(job, 1);
        convert_matrix(part, padded);
    }
}

// The type whose cells the operands become. Those of f32 are never pairs.
static dtype cell_type(const product *job) {
    return job->flags & MATMUL_UNPAIRED ? DTYPE_F32 : job->a.type;
}

// Attention's operands are f32, small and dense: packing them would only copy them.
static bool is_as_good_as_packed(const product *strip) {
    return strip->a.type == DTYPE_F32 && strip->sums.rows % TILE_THIRD == 0 &&
           strip->a.stride_bytes <= 4 * ALONG_STRIDE;
}

// If there is a `result`, each finished band is rounded into it while it is still in the cache.
// `next` is what will be packed after this strip.
static void multiply_strip(product strip, matrix result, matrix next, cpu_scratch *scratch) {
    const dtype type = cell_type(&strip);
    const matrix sums = strip.sums;
    tile_band self = {.a = scratch->packed,
                      .depth = cell_count(summed_count(&strip), type),
                      .paired = is_paired(type),
                      .accumulate = strip.flags & MATMUL_ACCUMULATE,
                      .a_across = strip.flags & MATMUL_TRANSPOSE_A};
    int64_t band_floats;
    if (is_as_good_as_packed(&strip)) {
        self.a = strip.a.data;
        self.a_step = strip.a.stride_bytes / 4;
        band_floats = self.a_across ? TILE_ROWS : TILE_ROWS * self.a_step;
        next = NO_MATRIX;
    } else if (self.a_across) {
        pack_across(scratch->packed, TILE_ROWS, strip.a, sums.rows, type);
        self.a_step = TILE_ROWS;
        band_floats = panel_floats(self.depth, TILE_ROWS);
    } else {
        read_along(scratch->packed, ALONG_STRIDE, strip.a, type);
        self.a_step = ALONG_STRIDE;
        band_floats = TILE_ROWS * ALONG_STRIDE;
    }
    self.ahead =
        fetcher_of(next, divide_up(sums.rows, TILE_ROWS) * divide_up(sums.columns, TILE_COLUMNS));
    for (int64_t row = 0; row < sums.rows; row += TILE_ROWS, self.a += band_floats) {
        const int64_t rows = min64(TILE_ROWS, sums.rows - row);
        multiply_band(matrix_rows(sums, row, rows), &self, packed_panels(scratch));
        if (result.columns)
            convert_matrix(matrix_rows(result, row, rows), matrix_rows(sums, row, rows));
    }
}

// A block whose b is already in panels. `next_b` is for the call after this one.
static void multiply_panels(product job, matrix result, matrix next_b, cpu_scratch *scratch) {
    const bool a_across = job.flags & MATMUL_TRANSPOSE_A;
    const int64_t step =
        a_across || is_as_good_as_packed(&job) ? ACROSS_STRIP_ROWS : ALONG_STRIP_ROWS;
    for (int64_t row = 0; row < job.sums.rows; row += step) {
        const int64_t left = job.sums.rows - row, rows = min64(step, left);
        product strip = product_rows(job, row, rows);
        if (a_across)
            strip.a.columns = left; // whole vectors may be read
        multiply_strip(strip, result.columns ? matrix_rows(result, row, rows) : result,
                       rows < left ? product_rows(job, row + rows, min64(step, left - rows)).a
                                   : next_b,
                       scratch);
    }
}

// At most BLOCK_DEPTH cells by BLOCK_COLUMNS.
static void multiply_block(product job, matrix result, matrix next_b, cpu_scratch *scratch) {
    float *b = packed_panels(scratch);
    if (job.flags & MATMUL_TRANSPOSE_B)
        pack_along(b, job.b, cell_type(&job), scratch->spare);
    else
        pack_across(b, TILE_COLUMNS, job.b, job.b.columns, cell_type(&job));
    multiply_panels(job, result, next_b, scratch);
}

static void multiply_packed(product job, matrix result, cpu_scratch *scratch) {
    const int64_t count = summed_count(&job), values = cell_values(cell_type(&job));
    const int64_t blocks = divide_up(count, BLOCK_DEPTH * values);
    const int64_t step = round_up(divide_up(count, blocks), 2 * LINE_CELLS * values);
    for (int64_t column = 0; column < job.sums.columns; column += BLOCK_COLUMNS) {
        const int64_t columns = min64(BLOCK_COLUMNS, job.sums.columns - column);
        const product part = product_columns(job, column, columns);
        int64_t first = 0;
        for (; first + step < count; first += step) {
            matrix next_b = product_depth(part, first + step, min64(step, count - first - step)).b;
            multiply_block(product_depth(part, first, step), NO_MATRIX, next_b, scratch);
        }
        multiply_block(product_depth(part, first, count - first),
                       result.columns ? matrix_columns(result, column, columns) : result, NO_MATRIX,
                       scratch);
    }
}
