// The files that the command writes. A path of NULL or "-" is standard output.
#pragma once

#include "overspill.h"

#include <string.h>

// Start from {.path = ...}. The file is not touched until the first write.
typedef struct {
    const char *path;
    int descriptor;
    bool opened;
    bool terminal; // once opened
    int failure;   // errno of the write that failed
    size_t cached_bytes;
} output;

static inline bool output_is_standard(const char *path) {
    return !path || !strcmp(path, "-");
}

// The same, or the file that standard output has been redirected to.
bool output_goes_to_standard(const char *path);
// Whether it is a regular file, and not a pipe or a device.
bool output_is_file(const char *path);
// Whether a file could be written there, without making one.
bool output_check(const char *path, osp_error *error);
// Opens the file, so ask only when about to write.
bool output_is_terminal(output *self);

// Writes `text` and `ending`. In a file, they appear whole or not at all. A terminal is shown
// control characters instead of being sent them.
bool output_write(output *self, const char *text, size_t bytes, const char *ending);
// Reports any write that failed.
bool output_close(output *self, osp_error *error);

// Replaces a file with one line, atomically.
bool output_replace(const char *path, const char *text, osp_error *error);
