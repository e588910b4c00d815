#include "store/decoding.h"

#include "store/internal.h"

#include <assert.h>

// Columns are decoded in patches, which are turned while they are in the cache.
enum { PATCH_ROWS = 16, LEAST_PATCH_COLUMNS = 32, MOST_PATCH_COLUMNS = 256 };

void decode_weight(matrix to, weight_view from) {
    const dtype type = from.codes.type;
    if (dtype_is_quantized(type)) {
        dtypes[type].decode(to, from);
        return;
    }
    for (int64_t row = 0; row < to.rows; row++) {
        const char *stored = matrix_row(from.codes, row);
        float *values = matrix_row(to, row);
        for (int64_t column = 0; column < to.columns; column++)
            values[column] = number_load(stored + column * dtype_bytes(type), type);
    }
}

decoder decoder_begin(const store *tiles, const tensor *whole, int64_t end_row, char *memory,
                      int64_t memory_bytes) {
    assert(memory_bytes >= decoder_bytes(whole, 1));
    return (decoder){tiles->io, whole, end_row, memory, .memory_bytes = memory_bytes};
}

int64_t decoder_bytes(const tensor *whole, int64_t rows) {
    return landing_bytes(whole, rows, false);
}

static bool read_from(decoder *self, int64_t first_row, osp_error *error) {
    const int64_t section_rows = tensor_section_rows(self->whole);
    int64_t rows = min64(section_rows - first_row % section_rows, self->end_row - first_row);
    while (decoder_bytes(self->whole, rows) > self->memory_bytes)
        rows = divide_up(rows, 2);
    const tile piece = {(tensor *)self->whole, self->memory, .first_row = (int32_t)first_row,
                        .filled_rows = (int32_t)rows};
    io_request requests[] = {tile_request(&piece, 0), tile_scales_request(&piece)};
    const int count = self->whole->scales ? 2 : 1;
    bool done = true;
    for (int i = 0; i < count; i++)
        io_submit(self->io, &requests[i]);
    for (int i = 0; i < count; i++)
        done &= io_wait(self->io, &requests[i], error);
    tile_settle(&piece);
    self->first_row = first_row;
    self->held = done ? tile_view(&piece) : (weight_view){0};
    return done;
}

// At least one row from `first_row` on, and at most so many.
static bool borrow(decoder *self, int64_t first_row, int64_t most, weight_view *rows,
                   osp_error *error) {
    if ((first_row < self->first_row || first_row >= self->first_row + self->held.codes.rows) &&
        !read_from(self, first_row, error))
        return false;
    const int64_t skipped = first_row - self->first_row;
    *rows = weight_rows(self->held, skipped, min64(most, self->held.codes.rows - skipped));
    return true;
}

bool decode_rows(decoder *self, int64_t first_row, matrix to, osp_error *error) {
    weight_view rows;
    for (int64_t done = 0; done < to.rows; done += rows.codes.rows) {
        if (!borrow(self, first_row + done, to.rows - done, &rows, error))
            return false;
        decode_weight(matrix_rows(to, done, rows.codes.rows), rows);
    }
    return true;
}

static void turn_columns(matrix to, weight_view from, int64_t first_column) {
    const dtype_entry *type = &dtypes[from.codes.type];
    const int64_t unit =
        max64(max64(type->block_columns, type->scales.columns), LEAST_PATCH_COLUMNS);
    const int64_t end = first_column + to.rows;
    float values[PATCH_ROWS][MOST_PATCH_COLUMNS] = {0};
    assert(unit <= MOST_PATCH_COLUMNS);
    for (int64_t start = round_down(first_column, unit); start < end; start += unit) {
        const matrix patch = {values, DTYPE_F32, from.codes.rows,
                              min64(unit, from.codes.columns - start), sizeof values[0]};
        decode_weight(patch, weight_columns(from, start, patch.columns));
        for (int64_t column = max64(start, first_column); column < min64(start + unit, end);
             column++)
            for (int64_t row = 0; row < patch.rows; row++)
                ((float *)matrix_row(to, column - first_column))[row] = values[row][column - start];
    }
}

bool decode_columns(decoder *self, int64_t first_row, int64_t first_column, matrix to,
                    osp_error *error) {
    weight_view rows;
    for (int64_t done = 0; done < to.columns; done += rows.codes.rows) {
        if (!borrow(self, first_row + done, min64(to.columns - done, PATCH_ROWS), &rows, error))
            return false;
        turn_columns(matrix_columns(to, done, rows.codes.rows), rows, first_column);
    }
    return true;
}
