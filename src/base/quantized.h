// The layout of int8 and int4 weights.
//
// A weight is scale * (code - zero), where QUANTIZED_BLOCK consecutive weights of a row share the
// scale and the zero. Rows are interleaved in panels of QUANTIZED_PANEL, so that a vector's lanes
// are different rows. A panel is a run of blocks, and a block is:
//
//   a 16-bit header for each row   from the top: the scale's exponent (5 bits, biased by 22), its
//                                  fraction (5 bits), and the zero in 64ths of the codes' range
//   lines of a word for each row   int8: 8 lines; the bytes of line j hold the codes of columns
//                                  4j + 0, 2, 1 and 3
//                                  int4: 4 lines; byte i of line j holds column 8j + i in its low
//                                  half, and column 8j + 4 + i in its high half
//
// The last block and the last panel are filled up with zeros. A quantized matrix's stride_bytes is
// a panel's bytes shared among its rows, so matrix_rows works at multiples of QUANTIZED_PANEL.
#pragma once

#include "base/matrix.h"
#include "base/sizes.h"

enum {
    QUANTIZED_VERSION = 2, // of the layout, and of how codes are chosen
    QUANTIZED_BLOCK = 32,
    QUANTIZED_PANEL = 16,
    QUANTIZED_MOST_COLUMNS = 128 * 1024,
    QUANTIZED_LARGEST = 4096, // magnitude of a weight
};

// The size of one block, for all the rows of a panel.
#define QUANTIZED_BLOCK_BYTES(bits) (QUANTIZED_PANEL * (2 + QUANTIZED_BLOCK * (bits) / 8))

static inline int64_t quantized_block_bytes(dtype type) {
    return type == DTYPE_INT4 ? QUANTIZED_BLOCK_BYTES(4) : QUANTIZED_BLOCK_BYTES(8);
}

static inline matrix quantized_matrix(void *data, dtype type, int64_t rows, int64_t columns) {
    int64_t panel_bytes = divide_up(columns, QUANTIZED_BLOCK) * quantized_block_bytes(type);
    return (matrix){data, type, rows, columns, panel_bytes / QUANTIZED_PANEL};
}

static inline int64_t quantized_bytes(matrix whole) {
    return round_up(whole.rows, QUANTIZED_PANEL) * whole.stride_bytes;
}

// `first` is a multiple of QUANTIZED_BLOCK.
static inline matrix quantized_columns(matrix whole, int64_t first, int64_t count) {
    whole.data = (char *)whole.data + first / QUANTIZED_BLOCK * quantized_block_bytes(whole.type);
    whole.columns = count;
    return whole;
}
