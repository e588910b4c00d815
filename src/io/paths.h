// Folders, small files and file systems.
#pragma once

#include "base/buffer.h"
#include "io/io.h"

#include <limits.h>
#include <string.h>

// A path that does not fit is cut to a length that every system call still refuses as too long.
typedef struct {
    char text[PATH_MAX + 1];
} path_text;

PRINTF_LIKE(1) path_text path_format(const char *format, ...);
path_text path_join(const char *folder, const char *name);
path_text path_parent(const char *path);
bool path_has_suffix(const char *path, const char *suffix);
// Whether a name that came from a file or a server stays below the folder that it is joined to.
bool path_stays_inside(const char *name);
// Each is also true where the system cannot tell, so that a failing disk makes no file optional and
// lets none be overwritten. A dangling link exists.
bool path_exists(const char *path);
bool path_is_same(const char *path, const char *other);
// Fails, with the cause, where the system cannot tell whether `path` exists.
bool path_check(const char *path, osp_error *error);
bool path_is_folder(const char *path);
// Removes a file, or a folder with all that it holds. Follows no link. What is absent is no error.
bool path_remove(const char *path, osp_error *error);
bool path_rename(const io_calls *calls, const char *from, const char *to, osp_error *error);

bool folder_make(const char *path, osp_error *error); // durably, with its parents; it may exist
bool folder_sync(const io_calls *calls, const char *path, osp_error *error);
// Appends the folder's names in order, each ended by a NUL.
bool folder_list(const char *path, buffer *names, osp_error *error);
#define FOR_EACH_NAME(name, names)                                                                 \
    for (const char *(name) = buffer_text(names); *(name); (name) += strlen(name) + 1)
// Durably renames a complete folder to `path`. One that is there already is first moved to
// PATH.replaced, and then removed, or put back on a failure.
bool folder_publish(const io_calls *calls, const char *staged, const char *path, osp_error *error);

// Each writes PATH.partial, syncs it and renames it, so that the file is whole or as it was.
bool file_write(const io_calls *calls, const char *path, const void *data, size_t bytes,
                osp_error *error);
bool file_copy(const io_calls *calls, const char *from, const char *to, osp_error *error);

typedef struct {
    int64_t free_bytes;
    uint64_t device; // equal for two paths that draw on the same space
    bool in_memory, on_network;
} disk_facts;

// Of the file system that holds `path`, or would hold it once it is made.
bool disk_inspect(const char *path, disk_facts *facts, osp_error *error);
// Fails with OSP_ERROR_BUDGET unless `bytes` are free there. `purpose` is such as "the export".
bool disk_require(const char *path, int64_t bytes, const char *purpose, osp_error *error);
// Fails with OSP_ERROR_BUDGET if `path` is kept in RAM.
bool disk_allows_spills(const char *path, osp_error *error);

// NAME under $XDG_CACHE_HOME or ~/.cache. It is not made.
bool user_cache_folder(const char *name, path_text *folder, osp_error *error);
// Under the user's cache folder, unless that is kept in RAM.
bool default_offload_folder(path_text *folder, osp_error *error);
