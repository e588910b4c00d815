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

void tensor_narrow(tensor *self, dtype type) {
    if (self->type != DTYPE_F32 || type == DTYPE_F32 || tensor_is_coded(self))
        return;
    self->narrowed = true;
    self->type = type;
    self->stride_bytes = dtype_row_bytes(type, self->columns);
}

tensor tensor_first_scales(const tensor *self) {
    const stored_scales *scales = self->scales;
    const file_place home = scales->homes[0];
    return tensor_in_file(home.file, home.offset, home.type,
                          divide_up(scales->matrix_rows, scales->block_rows),
                          divide_up(self->columns, scales->block_columns));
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

cache_usage store_cache_usage(const store *self, state_kind cache) {
    return self->cache_usage[cache];
}

int64_t store_moved_bytes(const store *self, state_kind kind) {
    return self->moved_bytes[kind];
}

tensor store_new_like(store *self, tensor form) {
    form.stride_bytes =
        round_up(form.columns * dtype_bytes(form.type), IO_ALIGNMENT / TILE_ROW_UNIT);
    form.spilled = true;
    form.shard.packed = form.shard.ranks;
    int64_t *end = &self->spills[form.kind].bytes;
    form.offset = *end;
    if (form.shard.packed) {
        int64_t last = tensor_tiles(&form) - 1;
        *end += last * packed_tile_bytes(&form) +
                round_up(tensor_held(&form, last).count * form.stride_bytes, IO_ALIGNMENT);
    } else {
        *end += tensor_sections(&form) * spilled_section_bytes(&form);
    }
    return form;
}

tensor store_new_tensor(store *self, state_kind kind, dtype type, int64_t rows, int64_t columns) {
    return store_new_like(self,
                          (tensor){.kind = kind, .type = type, .rows = rows, .columns = columns});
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
