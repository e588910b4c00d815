// a b' for a few dozen rows of a, as in decoding a batch. b is read once, a panel of rows at a
// time, while the memory fetches the next panel. A slice of the panel is transposed into the L1
// cache, and tiles take turns at it.
#pragma once

#include "backend/cpu/ops/product_tile.h"

enum {
    ALONG_ROWS = 60,   // of a, at most
    SLICE_DEPTH = 192, // cells
};
_Static_assert((STREAM_STRIDE * ALONG_ROWS) <= PACKED_FLOATS, "a fits");
_Static_assert(ALONG_ROWS % TILE_ROWS == 0, "tiles divide");
_Static_assert(2 * SLICE_DEPTH * TILE_COLUMNS <= SPARE_FLOATS, "two slices fit");

static void along_slice(tile_row *sums, int64_t rows, tile_band *band) {
    const float *a = band->a;
    for (int64_t row = 0; row < rows; row += band->rows) {
        // Two tiles of two thirds the height beat a whole one and a third: a low tile has too few
        // sums to hide their latency.
        band->rows = rows - row > TILE_ROWS && rows - row <= 4 * TILE_THIRD
                         ? 2 * TILE_THIRD
                         : min64(TILE_ROWS, rows - row);
        band->sums = (char *)sums[row];
        band->a = a + row * STREAM_STRIDE;
        multiply_tiles(band, 1);
    }
}

static void along_panel(tile_row *sums, matrix a, matrix b, cpu_scratch *scratch) {
    tile_row *slice = (tile_row *)scratch->spare;
    tile_band band = {.stride_bytes = sizeof(tile_row),
                      .a_step = STREAM_STRIDE,
                      .b = (float *)slice,
                      .paired = is_paired(a.type),
                      .accumulate = true};
    band.ahead = fetcher_of(matrix_rows(b, b.rows, TILE_COLUMNS),
                            divide_up(a.rows, TILE_ROWS) *
                                divide_up(cell_count(a.columns, a.type), SLICE_DEPTH));
    for (int64_t first = 0, count; first < b.columns; first += count) {
        count = min64(SLICE_DEPTH * cell_values(a.type), b.columns - first);
        transpose_panel(slice, matrix_columns(b, first, count), a.type,
                        (float *)(slice + SLICE_DEPTH));
        band.a = scratch->packed + cell_count(first, a.type);
        band.depth = round_up(cell_count(count, a.type), LINE_CELLS);
        along_slice(sums, a.rows, &band);
    }
}

// The cells of a are in scratch->packed. The kernels may compute more rows and columns than there
// are, from stale cells; those sums are dropped.
static void multiply_along(product job, cpu_scratch *scratch) {
    const int64_t rows = job.a.rows, loaded = job.flags & MATMUL_ACCUMULATE ? rows : 0;
    job.sums.type = DTYPE_F32;
    for (int64_t first = 0; first < job.b.rows; first += TILE_COLUMNS) {
        tile_row sums[ALONG_ROWS];
        for (int64_t i = 0; i < round_up(rows, TILE_THIRD); i++)
            for (int v = 0; v < TILE_VECTORS; v++)
                sums[i][v] = i < loaded ? load(row_of(job.sums, i), first + v * LANES) : (vec){0};
        along_panel(sums, job.a, matrix_rows(job.b, first, min64(TILE_COLUMNS, job.b.rows - first)),
                    scratch);
        for (int64_t i = 0; i < rows; i++)
            for (int v = 0; v < TILE_VECTORS; v++)
                store(row_of(job.sums, i), first + v * LANES, sums[i][v]);
    }
}
