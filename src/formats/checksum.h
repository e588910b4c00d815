// The checksums by which a checkpoint or an export knows its own files.
#pragma once

#include "base/buffer.h"
#include "io/io.h"

#include <xxhash.h>

// XXH3-128 of a whole file, in hexadecimal, as `xxhsum -H2` prints it.
typedef struct {
    char text[33];
} checksum;

// For data that comes in pieces: feed it with XXH3_128bits_update, and XXH3_freeState it.
XXH3_state_t *checksum_begin(osp_error *error);
checksum checksum_result(const XXH3_state_t *hash);

// Fails with OSP_ERROR_INPUT if the file is missing or differs.
bool checksum_verify(io_queue *queue, const char *path, const char *expected, int64_t memory_bytes,
                     osp_error *error);
checksum checksum_of_text(const buffer *text);
// Of a small file that is open. `name` is for messages.
bool checksum_of_file(int descriptor, const char *name, checksum *sum, osp_error *error);
