// Places in a cache, such as the pages of a KV cache. One that nobody uses keeps its name, and can
// be found by it, until its place is needed.
//
// A place is taken from the fastest tier that has a free one. Within a tier, one that holds nothing
// goes first, and then the one that was least recently used.
#pragma once

#include "store/store.h"

#include <xxhash.h>

typedef XXH128_hash_t page_name; // zero for none

typedef struct {
    page_name name;
    int32_t users;
    tier tier;
    int32_t previous, next; // while it has no users: in a circle through its tier's head
    int32_t next_named;     // in its bucket, or -1
} pool_page;

typedef struct {
    pool_page *pages; // and after them the head of each tier's list
    int32_t *buckets; // as many as pages: the first of those whose names fall there, or -1
    int32_t count, free_count;
} page_pool;

static inline bool page_is_named(const pool_page *page) {
    return page->name.low64 || page->name.high64;
}

// The caller then offers every page, the last first.
page_pool page_pool_carve(arena *memory, int64_t count);
void page_pool_offer(page_pool *self, int32_t index, tier where);

// The free page that is next to go, among those of `fastest` and slower tiers; or -1.
int32_t page_pool_next(const page_pool *self, tier fastest);
// Returns a page with one user and no name. There has to be a free one.
int32_t page_pool_take(page_pool *self);
// Of a page that is in use.
void page_pool_rename(page_pool *self, int32_t index, page_name name);
// -1 if no page has that name.
int32_t page_pool_find(const page_pool *self, page_name name);
void page_pool_use(page_pool *self, int32_t index);
void page_pool_release(page_pool *self, int32_t index);
// Makes a page nameless, and so the first to go once it is free.
void page_pool_forget(page_pool *self, int32_t index);
