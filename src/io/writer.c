#include "io/writer.h"

#include "base/sizes.h"
#include "io/ring.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct io_writer {
    io_ring ring;
    int64_t appended_bytes;
    bool finished;
};

io_writer *io_writer_open(io_queue *queue, const char *path, int64_t file_bytes,
                          int64_t memory_bytes, osp_error *error) {
    io_writer *writer = calloc(1, sizeof *writer);
    if (!writer) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    if (ring_open(&writer->ring, queue, memory_bytes, error))
        writer->ring.file = io_file_create(queue, path, error);
    if (writer->ring.file &&
        io_file_reserve(writer->ring.file, round_up(file_bytes, IO_ALIGNMENT), error))
        return writer;
    io_writer_close(writer);
    return NULL;
}

bool io_writer_append(io_writer *writer, const void *data, int64_t bytes, osp_error *error) {
    io_ring *ring = &writer->ring;
    for (int64_t done = 0; done < bytes;) {
        int64_t turn = writer->appended_bytes / ring->slot_bytes;
        int64_t filled = writer->appended_bytes % ring->slot_bytes;
        int64_t piece = min64(bytes - done, ring->slot_bytes - filled);
        if (!ring_wait(ring, turn, error))
            return false;
        memcpy(ring_data(ring, turn) + filled, (const char *)data + done, (size_t)piece);
        done += piece;
        writer->appended_bytes += piece;
        if (filled + piece == ring->slot_bytes)
            ring_submit(ring, turn, turn * ring->slot_bytes, ring->slot_bytes, true);
    }
    return true;
}

bool io_writer_finish(io_writer *writer, osp_error *error) {
    io_ring *ring = &writer->ring;
    int64_t turn = writer->appended_bytes / ring->slot_bytes;
    int64_t filled = writer->appended_bytes % ring->slot_bytes;
    if (filled) // goes out as whole blocks, and is cut to length below
        ring_submit(ring, turn, turn * ring->slot_bytes, filled, true);
    for (int slot = 0; slot < RING_SLOTS; slot++)
        if (!ring_wait(ring, slot, error))
            return false;
    writer->finished = io_file_finish(ring->file, writer->appended_bytes, error);
    return writer->finished;
}

void io_writer_close(io_writer *writer) {
    if (!writer)
        return;
    if (writer->ring.file && !writer->finished)
        (void)unlink(io_file_path(writer->ring.file));
    ring_close(&writer->ring);
    free(writer);
}
