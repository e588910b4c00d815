#include "generate/kv_cache.h"

#include "base/sizes.h"

#include <assert.h>
#include <xxhash.h>

typedef struct kv_page {
    XXH128_hash_t name; // zero for none
    int32_t users;
    tier tier;
    int32_t previous, next; // while it has no users: in a circle through its tier's head
} kv_page;

static int32_t head_of(const kv_cache *self, tier which) {
    return (int32_t)self->count + (int32_t)which;
}

// Pages are taken from the front of their list.
static void list_as_free(kv_cache *self, int32_t index) {
    kv_page *pages = self->pages, *page = &pages[index];
    int32_t head = head_of(self, page->tier);
    page->previous = page->name.low64 || page->name.high64 ? pages[head].previous : head;
    page->next = pages[page->previous].next;
    pages[page->previous].next = pages[page->next].previous = index;
}

static void use_page(kv_cache *self, int32_t index) {
    kv_page *pages = self->pages, *page = &pages[index];
    if (page->users++)
        return;
    pages[page->previous].next = page->next;
    pages[page->next].previous = page->previous;
}

int64_t kv_cache_bytes(int64_t pages) {
    return (pages + TIERS) * (int64_t)sizeof(kv_page);
}

bool kv_cache_open(kv_cache *self, const model *placed, osp_error *error) {
    *self = (kv_cache){.count = model_kv_pages(placed), .long_after = placed->shape.long_after};
    if (!arena_map(&self->memory, kv_cache_bytes(self->count), error))
        return false;
    self->pages = ARENA_ARRAY(&self->memory, kv_page, self->count + TIERS);
    for (tier each = 0; each < TIERS; each++)
        self->pages[head_of(self, each)].previous = self->pages[head_of(self, each)].next =
            head_of(self, each);
    for (int32_t i = (int32_t)self->count - 1; i >= 0; i--) {
        self->pages[i].tier = model_kv_tier(placed, i);
        list_as_free(self, i);
    }
    return true;
}

void kv_cache_close(kv_cache *self) {
    arena_unmap(&self->memory);
    *self = (kv_cache){0};
}

static void forget(kv_cache *self, const sequence *rows, int64_t count) {
    for (const sequence *row = rows; row < rows + count; row++)
        for (int32_t at = row->position / PAGE_TOKENS;
             at * PAGE_TOKENS < row->position + row->count; at++)
            self->pages[row->pages[at]].name = (XXH128_hash_t){0};
}

bool kv_cache_run(kv_cache *self, model *placed, const sequence *rows, int64_t count,
                  const osp_observer *observer, osp_error *error) {
    if (model_extend(placed, rows, count, observer, error))
        return true;
    forget(self, rows, count);
    return false;
}

// From the last page back, so that a row's end goes before the start that it depends on.
void kv_cache_release(kv_cache *self, kv_row *row) {
    for (int32_t i = row->page_count - 1; i >= 0; i--)
        if (!--self->pages[row->pages[i]].users)
            list_as_free(self, row->pages[i]);
    *row = (kv_row){.pages = row->pages};
}

// Of the page that follows the row's named ones.
static XXH128_hash_t next_name(const kv_cache *self, const kv_row *row, const int32_t *ids) {
    struct {
        XXH128_hash_t before;
        int32_t ids[PAGE_TOKENS];
    } content = {.before.low64 = row->is_long};
    if (row->named_pages)
        content.before = self->pages[row->pages[row->named_pages - 1]].name;
    memcpy(content.ids, ids + (int64_t)row->named_pages * PAGE_TOKENS, sizeof content.ids);
    return XXH3_128bits(&content, sizeof content);
}

// The last token always stays to be run, for its logits.
static void share_start(kv_cache *self, kv_row *row, const int32_t *ids, int32_t known) {
    while (row->tokens + PAGE_TOKENS < known) {
        XXH128_hash_t name = next_name(self, row, ids);
        int32_t page = 0;
        while (page < self->count && !XXH128_isEqual(self->pages[page].name, name))
            page++;
        if (page == self->count)
            return;
        use_page(self, page);
        row->pages[row->page_count++] = page;
        row->named_pages++;
        row->tokens += PAGE_TOKENS;
    }
}

static int32_t take_page(kv_cache *self) {
    tier fastest = 0;
    while (fastest < TIER_DISK && self->pages[head_of(self, fastest)].next >= self->count)
        fastest++;
    int32_t index = self->pages[head_of(self, fastest)].next;
    assert(index < self->count);
    use_page(self, index);
    self->pages[index].name = (XXH128_hash_t){0};
    return index;
}

static bool is_long(const kv_cache *self, int32_t known) {
    return self->long_after && known > self->long_after;
}

void kv_cache_trim(kv_cache *self, kv_row *row, int32_t known) {
    row->tokens = (int32_t)min64(row->tokens, known - 1);
    if (is_long(self, known) != row->is_long)
        kv_cache_release(self, row); // transformers too computes the whole row again
}

sequence kv_cache_next(kv_cache *self, kv_row *row, const int32_t *ids, int32_t known,
                       int32_t drafted, int64_t limit) {
    assert(limit > 0);
    row->is_long = is_long(self, known);
    if (!row->page_count)
        share_start(self, row, ids, known);

    int32_t first = row->tokens, end = (int32_t)min64(known + drafted, first + limit);
    while (row->page_count * PAGE_TOKENS < end)
        row->pages[row->page_count++] = take_page(self);
    while ((row->named_pages + 1) * PAGE_TOKENS <= min64(end, known)) {
        self->pages[row->pages[row->named_pages]].name = next_name(self, row, ids);
        row->named_pages++;
    }
    row->tokens = end;
    return (sequence){.ids = ids + first,
                      .count = end - first,
                      .position = first,
                      .length = known,
                      .pages = row->pages,
                      .wanted = (int32_t)max64(end - known + 1, 0)};
}
