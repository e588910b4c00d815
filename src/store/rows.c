// Scattered rows on demand. Those of tiles in memory are copied there; the others move in waves of
// small requests through the row buffer.
#include "base/sizes.h"
#include "store/gpu_tier.h"

#include <assert.h>

enum { WAVE_ROWS = 64 };

typedef struct {
    char *places[WAVE_ROWS];
    io_request requests[WAVE_ROWS];
    int rows, request_count;
    int64_t used_bytes;
} wave;

// Rows that share a disk block share a request, or two writes of that block would race.
static char *place_in_buffer(store *self, wave *batch, const tensor *whole, int64_t row) {
    int64_t from =
        tile_offset(whole, row / whole->tile_rows) + row_in_tile(whole, row) * whole->stride_bytes;
    int64_t to = from + whole->columns * dtype_bytes(whole->type);
    if (batch->used_bytes + to - from + (int64_t)2 * IO_ALIGNMENT > self->row_buffer_bytes)
        return NULL;
    io_request *request = batch->request_count ? &batch->requests[batch->request_count - 1] : NULL;
    if (!request || from >= request->offset + request->bytes) {
        request = &batch->requests[batch->request_count++];
        *request = (io_request){.file = home_of(self, whole),
                                .data = self->row_buffer + batch->used_bytes,
                                .offset = round_down(from, IO_ALIGNMENT)};
    }
    int64_t bytes = round_up(to, IO_ALIGNMENT) - request->offset;
    batch->used_bytes += bytes - request->bytes;
    request->bytes = bytes;
    request->needed_bytes = to - request->offset;
    return (char *)request->data + from - request->offset;
}

static void gather_wave(store *self, wave *batch, tensor *whole, const int32_t *rows,
                        int64_t count) {
    batch->request_count = 0;
    batch->used_bytes = 0;
    for (batch->rows = 0; batch->rows < min64(count, WAVE_ROWS); batch->rows++) {
        int64_t row = rows[batch->rows];
        tile *piece = &whole->tiles[row / whole->tile_rows];
        if (!piece->loaded && piece->memory && piece->slot < 0)
            start_read(self, piece); // it is resident, and would be read sooner or later
        char *place = piece->loaded
                          ? tile_data(piece) + row_in_tile(whole, row) * whole->stride_bytes
                          : place_in_buffer(self, batch, whole, row);
        if (!place)
            return;
        batch->places[batch->rows] = place;
    }
}

static void move_wave(store *self, wave *batch, bool write) {
    if (has_failed(self))
        return;
    for (int i = 0; i < batch->request_count; i++) {
        batch->requests[i].write = write;
        io_submit(self->io, &batch->requests[i]);
    }
    for (int i = 0; i < batch->request_count; i++)
        wait_for_request(self, &batch->requests[i]);
}

void move_rows(store *self, tensor *whole, const int32_t *rows, matrix other, bool write) {
    assert(other.type == whole->type && other.columns == whole->columns);
    int64_t row_bytes = whole->columns * dtype_bytes(whole->type);
    wave batch;
    for (int64_t first = 0; first < other.rows && !self->rehearsing; first += batch.rows) {
        gather_wave(self, &batch, whole, rows + first, other.rows - first);
        move_wave(self, &batch, false);
        self->moved_bytes[whole->kind] += (1 + write) * batch.used_bytes;
        for (int i = 0; i < batch.rows; i++) {
            tile *piece = &whole->tiles[rows[first + i] / whole->tile_rows];
            wait_for_tile(self, piece);
            if (!write) {
                memcpy(matrix_row(other, first + i), batch.places[i], (size_t)row_bytes);
                continue;
            }
            memcpy(batch.places[i], matrix_row(other, first + i), (size_t)row_bytes);
            if (piece->loaded)
                piece->changed_row = 0;
        }
        if (write)
            move_wave(self, &batch, true);
    }
    for (int64_t i = 0; write && i < tensor_tiles(whole) && !self->rehearsing; i++)
        write_behind(self, &whole->tiles[i]);
}

static void move_in_any_tier(store *self, tensor *whole, const int32_t *rows, matrix other,
                             bool write) {
    (self->above && !self->rehearsing ? gpu_tier_move_rows : move_rows)(self, whole, rows, other,
                                                                        write);
}

void store_read_rows(store *self, tensor *whole, const int32_t *rows, matrix to) {
    move_in_any_tier(self, whole, rows, to, false);
}

void store_write_rows(store *self, tensor *whole, const int32_t *rows, matrix from) {
    move_in_any_tier(self, whole, rows, from, true);
}
