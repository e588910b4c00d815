// Memory for the large arrays. Each has a mapping of its own with room for its limit, so it grows
// without moving, what it holds resident is known, and freeing it gives the pages back.
#pragma once

#include "base/arena.h"
#include "base/sizes.h"

static inline bool table_map(arena *table, int64_t limit_bytes, osp_error *error) {
    if (!arena_map(table, limit_bytes, error))
        return false;
    arena_use_small_pages(table);
    return true;
}

// For a table whose size is known: maps it anew, zeroed and all in use.
static inline bool table_reset(arena *table, int64_t bytes, osp_error *error) {
    arena_unmap(table);
    return table_map(table, bytes, error) && arena_take(table, bytes, 1);
}

static inline int64_t table_resident_bytes(const arena *table) {
    return round_up(table->used_bytes, 64 * KIB); // the largest page size of our targets
}

#define TABLE_ITEMS(table, type) ((type *)(void *)(table)->base)
#define TABLE_COUNT(table, type) ((table)->used_bytes / (int64_t)sizeof(type))
