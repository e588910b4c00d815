// All that a folder holds, in memory.
#pragma once

#include "base/buffer.h"

typedef struct {
    char path[160];
    bool is_folder;
    buffer content;
} snapshot_entry;

typedef struct {
    snapshot_entry entries[96]; // a folder comes before what it holds
    int count;
} snapshot;

#define FOR_EACH_ENTRY(entry, self)                                                                \
    for (const snapshot_entry *(entry) = (self)->entries;                                          \
         (entry) < (self)->entries + (self)->count; (entry)++)

snapshot_entry *snapshot_add(snapshot *self, const char *path, bool is_folder);
// The content of a file, or NULL.
PRINTF_LIKE(2) const buffer *snapshot_find(const snapshot *self, const char *path_pattern, ...);
void snapshot_clear(snapshot *self);

void snapshot_take(snapshot *self, const char *folder);
// Replaces the folder that it was taken of.
void snapshot_restore(const snapshot *self);
// Of names and contents, in any order, but not of the times in logs.
uint64_t snapshot_hash(const snapshot *self);
