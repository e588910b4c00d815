// Paths as values, and what is found at one. Nothing here changes a file.
#pragma once

#include "base/error.h"

#include <limits.h>
#include <string.h>

// A path that does not fit is cut to a length that every system call still refuses as too long.
typedef struct {
    char text[PATH_MAX + 1];
} path_text;

PRINTF_LIKE(1) path_text path_format(const char *format, ...);
path_text path_join(const char *folder, const char *name);
path_text path_parent(const char *path);
path_text path_with_suffix(const char *path, const char *suffix); // "a/" gives "aSUFFIX"
bool path_has_suffix(const char *path, const char *suffix);
// Whether the last part of `path` fits a shell pattern, in upper or lower case.
bool path_name_matches(const char *path, const char *pattern);
// Whether a name that came from a file or a server stays below the folder that it is joined to.
bool path_stays_inside(const char *name);
// Each is also true where the system cannot tell, so that a failing disk makes no file optional and
// lets none be overwritten. A dangling link exists.
bool path_exists(const char *path);
bool path_is_same(const char *path, const char *other);
// Fails, with the cause, where the system cannot tell whether `path` exists.
bool path_check(const char *path, osp_error *error);
bool path_is_folder(const char *path);
