#include "io/reader.h"

#include "base/sizes.h"
#include "io/ring.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

struct io_reader {
    io_ring ring;
    int64_t origin;        // the aligned offset in the file at which turn 0 starts
    int64_t position, end; // counted from the origin
    int64_t turns_submitted;
    bool owns_file;
};

// Starts a read into each slot whose bytes the caller has already consumed.
static void read_ahead(io_reader *reader) {
    io_ring *ring = &reader->ring;
    int64_t limit = min64(reader->position / ring->slot_bytes + RING_SLOTS,
                          divide_up(reader->end, ring->slot_bytes));
    for (; reader->turns_submitted < limit; reader->turns_submitted++) {
        int64_t start = reader->turns_submitted * ring->slot_bytes;
        ring_submit(ring, reader->turns_submitted, reader->origin + start,
                    min64(ring->slot_bytes, reader->end - start), false);
    }
}

io_reader *io_reader_over(io_queue *queue, io_file *file, int64_t offset, int64_t bytes,
                          int64_t memory_bytes, osp_error *error) {
    io_reader *reader = calloc(1, sizeof *reader);
    if (!reader) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    reader->origin = round_down(offset, IO_ALIGNMENT);
    reader->position = offset - reader->origin;
    reader->end = reader->position + bytes;
    memory_bytes = min64(memory_bytes, round_up(reader->end, (int64_t)RING_SLOTS * IO_ALIGNMENT));
    reader->ring.file = file;
    if (!ring_open(&reader->ring, queue, memory_bytes, error)) {
        io_reader_close(reader);
        return NULL;
    }
    read_ahead(reader);
    return reader;
}

io_reader *io_reader_open(io_queue *queue, const char *path, int64_t offset, int64_t bytes,
                          int64_t memory_bytes, osp_error *error) {
    io_file *file = io_file_open(queue, path, error);
    io_reader *reader =
        file ? io_reader_over(queue, file, offset, bytes, memory_bytes, error) : NULL;
    if (reader)
        reader->owns_file = true;
    else
        io_file_close(file);
    return reader;
}

bool io_reader_borrow(io_reader *reader, int64_t limit_bytes, const void **data, int64_t *bytes,
                      osp_error *error) {
    io_ring *ring = &reader->ring;
    read_ahead(reader);
    int64_t turn = reader->position / ring->slot_bytes, used = reader->position % ring->slot_bytes;
    *data = ring_data(ring, turn) + used;
    *bytes = min64(limit_bytes, min64(ring->slot_bytes - used, reader->end - reader->position));
    reader->position += *bytes;
    return ring_wait(ring, turn, error);
}

bool io_reader_read(io_reader *reader, void *data, int64_t bytes, osp_error *error) {
    assert(bytes <= reader->end - reader->position);
    for (int64_t done = 0, piece; done < bytes; done += piece) {
        const void *source;
        if (!io_reader_borrow(reader, bytes - done, &source, &piece, error))
            return false;
        memcpy((char *)data + done, source, (size_t)piece);
    }
    return true;
}

void io_reader_close(io_reader *reader) {
    if (!reader)
        return;
    if (!reader->owns_file)
        reader->ring.file = NULL;
    ring_close(&reader->ring);
    free(reader);
}
