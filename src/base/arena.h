// One mapping, carved front to back. Pages take no RAM until they are touched, and all go back
// to the system at once.
#pragma once

#include "base/error.h"

enum { PAGE_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20, CACHE_LINE_BYTES = 64 };

typedef struct {
    char *base;
    int64_t capacity_bytes, used_bytes;
} arena;

bool arena_map(arena *memory, int64_t bytes, osp_error *error);
// For memory that is given back piecemeal. With `huge`, it starts at a huge page and is given back
// by whole ones; without, touching a byte takes only its small page.
bool arena_map_sparse(arena *memory, int64_t bytes, bool huge, osp_error *error);
// Gives back the RAM of whole pages, which then read as zeros.
void arena_release(arena *memory, int64_t offset, int64_t bytes);
// The same, and the run's mapping can join its neighbours' again after arena_move has split them.
void arena_renew(arena *memory, int64_t offset, int64_t bytes, bool huge);
// Moves the RAM of whole pages, with no copy, between sparse arenas. The place that it leaves reads
// as zeros. False where the system cannot.
bool arena_move(arena *from, int64_t from_offset, arena *to, int64_t to_offset, int64_t bytes,
                bool huge);
void arena_unmap(arena *memory);
// For an arena that fills slowly: a huge page would make 2 MiB resident at the first touch.
void arena_use_small_pages(arena *memory);

// The memory is zeroed on first use. Sizes are planned, so running out is a bug. An arena that was
// never mapped only counts bytes and returns NULL, so one function can both measure a layout and
// carve it.
void *arena_take(arena *memory, int64_t bytes, int64_t alignment);
#define ARENA_ARRAY(memory, type, count)                                                           \
    ((type *)arena_take(memory, (int64_t)sizeof(type) * (count), CACHE_LINE_BYTES))
