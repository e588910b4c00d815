// A list of records of any size that lives on disk, index included, so that its memory does not
// depend on its length. Appends and reads may alternate. A small spool never touches the disk.
#pragma once

#include "base/buffer.h"
#include "io/io.h"

typedef struct spool spool;

enum { SPOOL_MEMORY_BYTES = 320 * 1024 };

// Spill files go in `folder`. The queue is borrowed.
spool *spool_open(io_queue *queue, const char *folder, osp_error *error);
void spool_close(spool *self); // NULL is allowed
int64_t spool_count(const spool *self);

// Adds to the record being written, which spool_end_record then makes record spool_count().
bool spool_write(spool *self, const void *data, int64_t bytes, osp_error *error);
bool spool_end_record(spool *self, osp_error *error);
// spool_write, then spool_end_record.
bool spool_append(spool *self, const void *data, int64_t bytes, osp_error *error);

bool spool_record_bytes(spool *self, int64_t index, int64_t *bytes, osp_error *error);
bool spool_read_part(spool *self, int64_t index, int64_t offset, void *data, int64_t bytes,
                     osp_error *error);
// Replaces what `record` holds.
bool spool_read(spool *self, int64_t index, buffer *record, osp_error *error);

// Copies a spool into an empty one in another process. Both processes call this: in the first,
// `carry` is given bytes to send, and in the second, room to receive them.
typedef bool spool_carrier(void *context, void *data, int64_t bytes, osp_error *error);
bool spool_mirror(spool *self, bool is_original, spool_carrier *carry, void *context,
                  osp_error *error);
