// The store's lifetime, and its spill files.
#include "store/internal.h"

#include <assert.h>
#include <stdlib.h>

tensor tensor_in_file(io_file *file, int64_t offset, dtype type, int64_t rows, int64_t columns) {
    return (tensor){.type = type,
                    .rows = rows,
                    .columns = columns,
                    .stride_bytes = dtype_row_bytes(type, columns),
                    .file = file,
                    .offset = offset,
                    .written = true};
}

store *store_open(io_queue *io, backend *device, const char *folder, osp_error *error) {
    store *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->folder = folder;
    self->io = io;
    self->device = device;
    return self;
}

void store_close(store *self) {
    if (!self)
        return;
    store_unplace(self);
    for (int kind = 0; kind < STATE_KINDS; kind++)
        store_forget(self, kind);
    free(self);
}

double store_waited_seconds(const store *self) {
    return self->waited_seconds;
}

int64_t store_moved_bytes(const store *self, state_kind kind) {
    return self->moved_bytes[kind];
}

static tensor at_end_of_spill(const store *self, state_kind kind, dtype type, int64_t rows,
                              int64_t columns) {
    return (tensor){.kind = kind,
                    .type = type,
                    .rows = rows,
                    .columns = columns,
                    .stride_bytes =
                        round_up(columns * dtype_bytes(type), IO_ALIGNMENT / TILE_ROW_UNIT),
                    .spilled = true,
                    .offset = self->spills[kind].bytes};
}

tensor store_new_tensor(store *self, state_kind kind, dtype type, int64_t rows, int64_t columns) {
    tensor result = at_end_of_spill(self, kind, type, rows, columns);
    self->spills[kind].bytes += round_up(rows * result.stride_bytes, IO_ALIGNMENT);
    return result;
}

tensor store_new_shard(store *self, state_kind kind, dtype type, int64_t rows, int64_t columns,
                       int64_t tile_rows, int rank, int ranks) {
    tensor result = at_end_of_spill(self, kind, type, rows, columns);
    result.tile_rows = tile_rows;
    result.shard = (shard){rank, ranks, .packed = true};
    int64_t last = tensor_tiles(&result) - 1;
    self->spills[kind].bytes +=
        last * packed_tile_bytes(&result) +
        round_up(tensor_held(&result, last).count * result.stride_bytes, IO_ALIGNMENT);
    return result;
}

void store_forget(store *self, state_kind kind) {
    assert(!self->tiles);
    io_file_close(self->spills[kind].file);
    self->spills[kind] = (spill_file){0};
}

void store_forget_transient(store *self) {
    for (int kind = 0; kind < STATE_KINDS; kind++)
        if (!state_kinds[kind].lasting)
            store_forget(self, kind);
}

void store_take_back(store *self, const tensor *first) {
    self->spills[first->kind].bytes = first->offset;
}

bool reserve_spill(store *self, state_kind kind, osp_error *error) {
    spill_file *home = &self->spills[kind];
    if (!home->bytes)
        return true;
    if (!home->file && !(home->file = io_file_open_spill(self->io, self->folder, error)))
        return false;
    if (!io_file_reserve(home->file, home->bytes, error))
        return false;
    home->reserved_bytes = home->bytes;
    return true;
}

int64_t store_disk_bytes(const store *self) {
    int64_t bytes = 0;
    for (int kind = 0; kind < STATE_KINDS; kind++)
        bytes += self->spills[kind].reserved_bytes;
    return bytes;
}
