// Opening a file that came with a model or a checkpoint. A missing file, a dangling link and a Git
// LFS pointer are named with their remedies. A pipe or a device, which might never end, is refused.
#pragma once

#include "base/error.h"

#include <stdio.h>

// `bytes`, which may be NULL, gets the file's length.
FILE *model_file_open(const char *path, int64_t *bytes, osp_error *error);
bool model_file_check(const char *path, int64_t *bytes, osp_error *error);
