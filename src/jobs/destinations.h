// For a program that writes files of its own beside those of the jobs.
#pragma once

#include "base/error.h"

// Fails if a job with this output folder, which may be NULL, needs `path`, or a stopped one does.
bool destination_check_replaceable(const char *path, const char *output_dir, osp_error *error);
// Only the part of that which concerns `output_dir`, which may be NULL.
bool destination_check_free(const char *path, const char *output_dir, osp_error *error);
bool destination_is_among_rows(const char *path, const osp_rows *rows);
