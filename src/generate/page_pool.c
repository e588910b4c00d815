#include "generate/page_pool.h"

#include <assert.h>

static int32_t head_of(const page_pool *self, tier which) {
    return self->count + (int32_t)which;
}

page_pool page_pool_carve(arena *memory, int64_t count) {
    page_pool self = {ARENA_ARRAY(memory, pool_page, count + TIERS), (int32_t)count};
    for (tier each = 0; self.pages && each < TIERS; each++)
        self.pages[head_of(&self, each)].previous = self.pages[head_of(&self, each)].next =
            head_of(&self, each);
    return self;
}

void page_pool_offer(page_pool *self, int32_t index, tier where) {
    self->pages[index] = (pool_page){.users = 1, .tier = where};
    page_pool_release(self, index);
}

void page_pool_use(page_pool *self, int32_t index) {
    pool_page *pages = self->pages, *page = &pages[index];
    if (page->users++)
        return;
    pages[page->previous].next = page->next;
    pages[page->next].previous = page->previous;
}

// Pages are taken from the front of their list.
void page_pool_release(page_pool *self, int32_t index) {
    pool_page *pages = self->pages, *page = &pages[index];
    const int32_t head = head_of(self, page->tier);
    if (--page->users)
        return;
    page->previous = page->name.low64 || page->name.high64 ? pages[head].previous : head;
    page->next = pages[page->previous].next;
    pages[page->previous].next = pages[page->next].previous = index;
}

void page_pool_forget(page_pool *self, int32_t index) {
    page_pool_use(self, index);
    self->pages[index].name = (page_name){0};
    page_pool_release(self, index);
}

int32_t page_pool_take(page_pool *self) {
    tier fastest = 0;
    while (fastest < TIER_DISK && self->pages[head_of(self, fastest)].next >= self->count)
        fastest++;
    const int32_t index = self->pages[head_of(self, fastest)].next;
    assert(index < self->count);
    page_pool_use(self, index);
    self->pages[index].name = (page_name){0};
    return index;
}

int32_t page_pool_find(const page_pool *self, page_name name) {
    for (int32_t index = 0; index < self->count; index++)
        if (XXH128_isEqual(self->pages[index].name, name))
            return index;
    return -1;
}
