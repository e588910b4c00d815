// The micro-kernel: a tile of sums stays in registers while a panel of b passes.
#pragma once

#include "backend/cpu/ops/cells.h"

enum {
    TILE_COLUMNS = TILE_VECTORS * LANES,
    TILE_THIRD = TILE_ROWS / 3, // the kernel comes in heights of one, two and three of these
};
_Static_assert(TILE_ROWS % 3 == 0, "a tile has thirds");

enum { FETCH_STREAMS = 4, LONGEST_BURST = 12 };

// Prefetches a matrix a little before each tile: all at once would stall the kernel. Each stream
// walks through a share of the rows, in the order in which they lie.
typedef struct {
    const char *at, *row_end;
    int64_t row_bytes, stride_bytes, stream_bytes;
    int64_t lines, burst; // of each stream: those left, and those to fetch at a time
} fetcher;

static fetcher fetcher_of(matrix next, int64_t tiles) {
    if (!next.rows)
        return (fetcher){0};
    const int64_t offset = (int64_t)((uintptr_t)next.data % CACHE_LINE_BYTES);
    const int64_t row_bytes = offset + next.columns * dtype_bytes(next.type);
    const char *start = (char *)next.data - offset;
    const int64_t rows = divide_up(next.rows, FETCH_STREAMS);
    const int64_t lines = rows * divide_up(row_bytes, CACHE_LINE_BYTES);
    return (fetcher){start,
                     start + row_bytes,
                     row_bytes,
                     next.stride_bytes,
                     rows * next.stride_bytes,
                     lines,
                     min64(divide_up(lines, tiles), LONGEST_BURST)};
}

INLINE void fetch(fetcher *self) {
    const int64_t count = min64(self->burst, self->lines);
    const char *at = self->at;
    for (int64_t line = 0; line < count; line++) {
        UNROLLED_FOR (int i = 0; i < FETCH_STREAMS; i++)
            __builtin_prefetch(at + i * self->stream_bytes, 0, 2);
        at += CACHE_LINE_BYTES;
        if (at >= self->row_end) {
            self->row_end += self->stride_bytes;
            at = self->row_end - self->row_bytes;
        }
    }
    self->at = at;
    self->lines -= count;
}

typedef vec tile_row[TILE_VECTORS];

// A panel is `depth` runs of `width` cells. The extra line takes the last store's overhang.
INLINE int64_t panel_floats(int64_t depth, int64_t width) {
    return depth * width + LINE_CELLS;
}

// Tiles side by side, which share their rows of a.
typedef struct {
    char *sums;
    int64_t stride_bytes, rows; // of the sums; rows are rounded up to a TILE_THIRD
    const float *a;
    int64_t a_step; // from one of its rows to the next, or one of its cells if a_across
    const float *b; // a panel for each tile
    int64_t depth;
    bool a_across, paired, accumulate;
    fetcher ahead;
} tile_band;

INLINE void tile_step(vec sum[][TILE_VECTORS], const float *a, int64_t row_step, const float *b,
                      int rows, bool paired) {
    vec b_cells[TILE_VECTORS];
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
        b_cells[v] = vec_load(b + v * LANES);
    UNROLLED_FOR (int i = 0; i < rows; i++) {
        vec a_cell = vec_splat(a[i * row_step]);
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            sum[i][v] = add_product(sum[i][v], a_cell, b_cells[v], paired);
    }
}

// Cell k of row i of a is at i * row_step + k * depth_step.
INLINE void tiles_kernel(tile_band *band, int64_t count, int64_t row_step, int64_t depth_step,
                         int rows, bool paired) {
    for (int64_t index = 0; index < count; index++) {
        fetch(&band->ahead);
        char *sums = band->sums + index * sizeof(tile_row);
        const int64_t stride = band->stride_bytes;
        vec sum[TILE_ROWS][TILE_VECTORS] = {0};
        if (band->accumulate)
            UNROLLED_FOR (int i = 0; i < rows; i++)
                UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
                    sum[i][v] = vec_load(sums + i * stride + v * sizeof(vec));
        UNROLLED_FOR (int i = 0; i < rows; i++)
            for (size_t at = 0; at < sizeof(tile_row); at += CACHE_LINE_BYTES)
                __builtin_prefetch(sums + i * stride + sizeof(tile_row) + at, 1);
        const float *a = band->a, *b = band->b + index * panel_floats(band->depth, TILE_COLUMNS);
        const float *end = b + band->depth * TILE_COLUMNS;
#pragma GCC unroll 4
        for (; b != end; a += depth_step, b += TILE_COLUMNS)
            tile_step(sum, a, row_step, b, rows, paired);
        UNROLLED_FOR (int i = 0; i < rows; i++)
            UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
                vec_store(sums + i * stride + v * sizeof(vec), sum[i][v]);
    }
}

INLINE void tiles_of_height(tile_band *band, int64_t count, int rows, bool paired) {
    if (band->a_across)
        tiles_kernel(band, count, 1, band->a_step, rows, paired);
    else
        tiles_kernel(band, count, band->a_step, 1, rows, paired);
}

INLINE void tiles_of_cells(tile_band *band, int64_t count, bool paired) {
    if (band->rows > 2 * TILE_THIRD)
        tiles_of_height(band, count, TILE_ROWS, paired);
    else if (band->rows > TILE_THIRD)
        tiles_of_height(band, count, 2 * TILE_THIRD, paired);
    else
        tiles_of_height(band, count, TILE_THIRD, paired);
}

static __attribute__((noinline)) void multiply_tiles(tile_band *band, int64_t count) {
    if (HAS_PAIRS && band->paired)
        tiles_of_cells(band, count, true);
    else
        tiles_of_cells(band, count, false);
}

INLINE void transpose_as(tile_row *to, const char *rows, int64_t stride_bytes, int64_t words,
                         word_kind kind) {
    const int cells = 4 * word_cells(kind);
    for (int v = 0; v < TILE_VECTORS; v++, rows += LANES * stride_bytes)
        for (int64_t word = 0; word < words; word += 4) {
            vec columns[4];
            vec_load_columns(columns, rows + 4 * word, stride_bytes);
            UNROLLED_FOR (int k = 0; k < cells; k++)
                to[word * word_cells(kind) + k][v] = cell_of(columns, k, kind);
        }
}

// Makes a panel of up to TILE_COLUMNS rows of a b that runs along the sum, for a whole number of
// lines of cells. Rows that cannot be read where they lie go through `spare`, as large as the
// panel.
static void transpose_panel(tile_row *to, matrix b, dtype a_type, float *spare) {
    const int64_t cells = round_up(cell_count(b.columns, a_type), LINE_CELLS);
    const bool whole = b.rows == TILE_COLUMNS && cells * cell_values(a_type) == b.columns;
    if (!whole || b.type == DTYPE_F16 || needs_rounding(b.type, a_type)) {
        read_along(spare, cells, b, a_type);
        b = matrix_dense(spare, DTYPE_F32, TILE_COLUMNS, cells);
    }
    if (word_kind_of(b.type, a_type) == WORD_TWO_BF16)
        transpose_as(to, b.data, b.stride_bytes, cells / 2, WORD_TWO_BF16);
    else
        transpose_as(to, b.data, b.stride_bytes, cells, WORD_F32);
}
