#include "io/spool.h"

#include "base/arena.h"
#include "base/sizes.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { DATA_BLOCK_BYTES = 128 * 1024, INDEX_BLOCK_BYTES = 16 * 1024 };

// Bytes that only grow. Whole blocks are in the file; the rest is in `tail`.
typedef struct {
    io_file *file; // opened when the first block is full
    int64_t size, block_bytes;
    char *tail;
    char *window; // the latest read
    int64_t window_start, window_end;
} tape;

struct spool {
    io_queue *queue;
    char *folder;
    arena memory;
    tape data, ends; // `ends` has an int64_t for each record
};

static tape tape_carve(arena *memory, int64_t block_bytes) {
    tape self = {.block_bytes = block_bytes};
    self.tail = arena_take(memory, block_bytes, IO_ALIGNMENT);
    self.window = arena_take(memory, block_bytes, IO_ALIGNMENT);
    return self;
}

static bool transfer(spool *self, io_request request, osp_error *error) {
    request.needed_bytes = request.bytes;
    io_submit(self->queue, &request);
    return io_wait(self->queue, &request, error);
}

static bool write_tail(spool *self, tape *to, int64_t offset, osp_error *error) {
    if (!to->file && !(to->file = io_file_open_spill(self->queue, self->folder, error)))
        return false;
    io_request request = {.file = to->file,
                          .data = to->tail,
                          .offset = offset,
                          .bytes = to->block_bytes,
                          .write = true};
    return transfer(self, request, error);
}

static bool tape_write(spool *self, tape *to, const char *data, int64_t bytes, osp_error *error) {
    while (bytes) {
        int64_t used = to->size % to->block_bytes, part = min64(bytes, to->block_bytes - used);
        memcpy(to->tail + used, data, (size_t)part);
        if (used + part == to->block_bytes && !write_tail(self, to, to->size - used, error))
            return false;
        to->size += part;
        data += part;
        bytes -= part;
    }
    return true;
}

// A read that follows on from the last window fetches a whole block; any other, only its own pages.
static bool move_window(spool *self, tape *from, int64_t offset, int64_t bytes, osp_error *error) {
    int64_t start = round_down(offset, IO_ALIGNMENT);
    int64_t end = min64(start + from->block_bytes, round_down(from->size, from->block_bytes));
    if (start != from->window_end)
        end = min64(end, round_up(offset + bytes, IO_ALIGNMENT));
    from->window_start = from->window_end = start;
    io_request request = {
        .file = from->file, .data = from->window, .offset = start, .bytes = end - start};
    if (!transfer(self, request, error))
        return false;
    from->window_end = end;
    return true;
}

static bool tape_read(spool *self, tape *from, int64_t offset, char *data, int64_t bytes,
                      osp_error *error) {
    assert(offset >= 0 && offset + bytes <= from->size);
    int64_t tail_start = round_down(from->size, from->block_bytes);
    while (bytes && offset < tail_start) {
        bool at_hand = offset >= from->window_start && offset < from->window_end;
        if (!at_hand && !move_window(self, from, offset, bytes, error))
            return false;
        int64_t part = min64(bytes, from->window_end - offset);
        memcpy(data, from->window + (offset - from->window_start), (size_t)part);
        offset += part;
        data += part;
        bytes -= part;
    }
    if (bytes)
        memcpy(data, from->tail + (offset - tail_start), (size_t)bytes);
    return true;
}

spool *spool_open(io_queue *queue, const char *folder, osp_error *error) {
    spool *self = calloc(1, sizeof *self);
    bool ok = (self && (self->folder = strdup(folder))) || FAIL_MEMORY(error);
    if (!ok ||
        !arena_map(&self->memory, 2 * (int64_t)(DATA_BLOCK_BYTES + INDEX_BLOCK_BYTES), error)) {
        spool_close(self);
        return NULL;
    }
    self->queue = queue;
    self->data = tape_carve(&self->memory, DATA_BLOCK_BYTES);
    self->ends = tape_carve(&self->memory, INDEX_BLOCK_BYTES);
    return self;
}

void spool_close(spool *self) {
    if (!self)
        return;
    io_file_close(self->data.file);
    io_file_close(self->ends.file);
    arena_unmap(&self->memory);
    free(self->folder);
    free(self);
}

int64_t spool_count(const spool *self) {
    return self->ends.size / (int64_t)sizeof(int64_t);
}

bool spool_write(spool *self, const void *data, int64_t bytes, osp_error *error) {
    return tape_write(self, &self->data, data, bytes, error);
}

bool spool_end_record(spool *self, osp_error *error) {
    return tape_write(self, &self->ends, (const char *)&self->data.size, sizeof(int64_t), error);
}

bool spool_append(spool *self, const void *data, int64_t bytes, osp_error *error) {
    return spool_write(self, data, bytes, error) && spool_end_record(self, error);
}

static bool find_record(spool *self, int64_t index, int64_t bounds[2], osp_error *error) {
    const int64_t entry = sizeof(int64_t);
    bounds[0] = 0;
    if (index == 0)
        return tape_read(self, &self->ends, 0, (char *)&bounds[1], entry, error);
    return tape_read(self, &self->ends, (index - 1) * entry, (char *)bounds, 2 * entry, error);
}

bool spool_record_bytes(spool *self, int64_t index, int64_t *bytes, osp_error *error) {
    int64_t bounds[2];
    if (!find_record(self, index, bounds, error))
        return false;
    *bytes = bounds[1] - bounds[0];
    return true;
}

bool spool_read_part(spool *self, int64_t index, int64_t offset, void *data, int64_t bytes,
                     osp_error *error) {
    int64_t bounds[2];
    if (!find_record(self, index, bounds, error))
        return false;
    assert(offset >= 0 && bounds[0] + offset + bytes <= bounds[1]);
    return tape_read(self, &self->data, bounds[0] + offset, data, bytes, error);
}

bool spool_read(spool *self, int64_t index, buffer *record, osp_error *error) {
    int64_t bytes;
    if (!spool_record_bytes(self, index, &bytes, error))
        return false;
    buffer_truncate(record, 0);
    void *room = buffer_extend(record, (size_t)bytes);
    return buffer_check(record, error) && spool_read_part(self, index, 0, room, bytes, error);
}

bool spool_mirror(spool *self, bool is_original, spool_carrier *carry, void *context,
                  osp_error *error) {
    tape *tapes[] = {&self->data, &self->ends};
    char block[2 * INDEX_BLOCK_BYTES];
    for (int i = 0; i < COUNT_OF(tapes); i++) {
        int64_t size = tapes[i]->size;
        if (!carry(context, &size, sizeof size, error))
            return false;
        for (int64_t offset = 0; offset < size; offset += (int64_t)sizeof block) {
            int64_t bytes = min64(sizeof block, size - offset);
            if ((is_original && !tape_read(self, tapes[i], offset, block, bytes, error)) ||
                !carry(context, block, bytes, error) ||
                (!is_original && !tape_write(self, tapes[i], block, bytes, error)))
                return false;
        }
    }
    return true;
}
