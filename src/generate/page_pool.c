#include "generate/page_pool.h"

#include <assert.h>

static int32_t head_of(const page_pool *self, tier which) {
    return self->count + (int32_t)which;
}

page_pool page_pool_carve(arena *memory, int64_t count) {
    page_pool self = {.pages = ARENA_ARRAY(memory, pool_page, count + TIERS)};
    self.buckets = ARENA_ARRAY(memory, int32_t, count);
    self.count = (int32_t)count;
    for (tier each = 0; self.pages && each < TIERS; each++)
        self.pages[head_of(&self, each)].previous = self.pages[head_of(&self, each)].next =
            head_of(&self, each);
    return self;
}

void page_pool_offer(page_pool *self, int32_t index, tier where) {
    self->pages[index] = (pool_page){.users = 1, .tier = where};
    self->buckets[index] = -1;
    page_pool_release(self, index);
}

// ---- Users

void page_pool_use(page_pool *self, int32_t index) {
    pool_page *pages = self->pages, *page = &pages[index];
    if (page->users++)
        return;
    pages[page->previous].next = page->next;
    pages[page->next].previous = page->previous;
    self->free_count--;
}

// Pages are taken from the front of their list.
void page_pool_release(page_pool *self, int32_t index) {
    pool_page *pages = self->pages, *page = &pages[index];
    const int32_t head = head_of(self, page->tier);
    if (--page->users)
        return;
    page->previous = page_is_named(page) ? pages[head].previous : head;
    page->next = pages[page->previous].next;
    pages[page->previous].next = pages[page->next].previous = index;
    self->free_count++;
}

int32_t page_pool_next(const page_pool *self, tier fastest) {
    for (tier each = fastest; each < TIERS; each++)
        if (self->pages[head_of(self, each)].next < self->count)
            return self->pages[head_of(self, each)].next;
    return -1;
}

int32_t page_pool_take(page_pool *self) {
    const int32_t index = page_pool_next(self, TIER_GPU);
    assert(index >= 0);
    page_pool_use(self, index);
    page_pool_rename(self, index, (page_name){0});
    return index;
}

// ---- Names

static int32_t *bucket_of(const page_pool *self, page_name name) {
    return &self->buckets[name.low64 % (uint64_t)self->count];
}

void page_pool_rename(page_pool *self, int32_t index, page_name name) {
    pool_page *page = &self->pages[index];
    if (page_is_named(page)) {
        int32_t *link = bucket_of(self, page->name);
        while (*link != index)
            link = &self->pages[*link].next_named;
        *link = page->next_named;
    }
    page->name = name;
    if (page_is_named(page)) {
        page->next_named = *bucket_of(self, name);
        *bucket_of(self, name) = index;
    }
}

void page_pool_forget(page_pool *self, int32_t index) {
    page_pool_use(self, index);
    page_pool_rename(self, index, (page_name){0});
    page_pool_release(self, index);
}

int32_t page_pool_find(const page_pool *self, page_name name) {
    int32_t index = self->count ? *bucket_of(self, name) : -1;
    while (index >= 0 && !XXH128_isEqual(self->pages[index].name, name))
        index = self->pages[index].next_named;
    return index;
}
