// What the paths of an osp_rows stand for: files, the files of a folder, or datasets that only the
// datasets package reads. docs/rows.md has the rules.
#pragma once

#include "base/buffer.h"

enum { ROW_SOURCE_LIMIT = 65536 };

typedef enum {
    ROWS_IN_FILE,
    ROWS_IN_TABLE, // a Parquet or Arrow file
    ROWS_SAVED,    // a folder of save_to_disk
    ROWS_ON_HUB,
} row_place;

typedef struct {
    row_place place;
    char *name;
    size_t location_bytes; // of the name; after them may come a colon, and a choice of rows
    int64_t bytes;         // 0 when unknown
} row_source;

// Start from zero.
typedef struct {
    buffer sources; // of row_source, in the order of reading
    int64_t memory_bytes;
} row_sources;

// Whether the rows come from paths, and not from a callback. Each of these takes NULL.
bool rows_are_paths(const osp_rows *rows);
// The name of their one source; NULL if there are several, or they come from a callback.
const char *rows_only_source(const osp_rows *rows);
// Whether writing `path` would change the rows, be it by adding a file to their folder.
bool rows_include(const osp_rows *rows, const char *path);

// Says what it takes from a folder. Free the list even after a failure.
bool row_sources_list(row_sources *self, const osp_rows *rows, const osp_observer *observer,
                      osp_error *error);
void row_sources_free(row_sources *self);

// Whether a file's name ends in `suffix`, in any letter case, and before any suffix of compression.
bool row_file_has_suffix(const char *path, const char *suffix);
