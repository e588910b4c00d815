// The values of a tensor in the user's files, as f32 in host memory, whatever its type. This reads
// beside the store's tiles and needs no placement.
#pragma once

#include "store/store.h"

// `to` is f32.
void decode_weight(matrix to, weight_view from);

typedef struct {
    io_queue *io;
    const tensor *whole;
    int64_t end_row; // none from here on is wanted
    char *memory;    // starts at a disk block, and has room for a row at least
    int64_t memory_bytes;

    // What the memory holds.
    int64_t first_row;
    weight_view held;
} decoder;

decoder decoder_begin(const store *tiles, const tensor *whole, int64_t end_row, char *memory,
                      int64_t memory_bytes);
// The memory in which a decoder holds so many rows.
int64_t decoder_bytes(const tensor *whole, int64_t rows);

bool decode_rows(decoder *self, int64_t first_row, matrix to, osp_error *error);
// to[j][i] is the value in row first_row + i and column first_column + j.
bool decode_columns(decoder *self, int64_t first_row, int64_t first_column, matrix to,
                    osp_error *error);
