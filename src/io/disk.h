// File systems: their kind, their free space, and where caches and spills go by default.
#pragma once

#include "base/path.h"

typedef struct {
    int64_t free_bytes;
    uint64_t device; // equal for two paths that draw on the same space
    bool in_memory, on_network;
    bool limited_by_windows; // WSL2: the free bytes are those of the drive under its virtual disk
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
