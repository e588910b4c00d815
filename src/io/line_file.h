// A file that one process reads from its start, and then adds whole lines to. Neither fills the
// page cache.
#pragma once

#include "base/buffer.h"
#include "io/io.h"

typedef struct {
    const char *path;
    int64_t bytes;
    int64_t read_bytes;
    // Private.
    const io_calls *calls;
    int descriptor;
    int read_failure; // errno
    bool made;        // line_file_open created the file, and line_file_cut has not yet been called
    int64_t evicted_bytes, window_start, window_end;
    char window[16 * 1024];
} line_file;

// Makes the file if need be, and locks it. The path is borrowed. Close it even after a failure.
bool line_file_open(line_file *self, const io_calls *calls, const char *path, osp_error *error);
// Removes a file that it made, unless line_file_cut has been called.
void line_file_close(line_file *self);

// The next byte, or EOF at the end and on a failure, which line_file_end_reading then reports.
int line_file_get(line_file *self);
bool line_file_end_reading(line_file *self, osp_error *error);

// Durably keeps only the first `bytes`. This comes before the first line is added.
bool line_file_cut(line_file *self, int64_t bytes, osp_error *error);
// Adds the text and a newline. If there is no room for all of it, none stays.
bool line_file_append(line_file *self, const char *text, osp_error *error);
bool line_file_sync(line_file *self, osp_error *error);

// Attaches a short text to the file as it is now, if its file system has extended attributes.
void line_file_set_note(const line_file *self, const char *note);
// Appends that text, and gives true, if the file has not changed since.
bool line_file_get_note(const line_file *self, buffer *note);
