#include "generate/kv_cache.h"

#include <assert.h>

// ---- Lifetime

static void carve(kv_cache *self, int64_t pages, int64_t states, int64_t snapshots) {
    self->memory.used_bytes = 0;
    self->pages = page_pool_carve(&self->memory, pages);
    self->states = page_pool_carve(&self->memory, states);
    self->snapshots = page_pool_carve(&self->memory, snapshots);
}

int64_t kv_cache_bytes(int64_t rows, int64_t longest) {
    kv_cache counted = {0};
    carve(&counted, rows * divide_up(longest, PAGE_TOKENS), rows, SNAPSHOTS);
    return counted.memory.used_bytes;
}

bool kv_cache_open(kv_cache *self, const model *placed, osp_error *error) {
    const int64_t pages = model_kv_pages(placed), all_states = model_recurrent_states(placed);
    const int64_t states = min64(all_states, placed->geometry.batch);
    *self = (kv_cache){.long_after = placed->shape.long_after,
                       .snapshots_ends = placed->job.continued && states <= SNAPSHOTS / 2};
    carve(self, pages, states, all_states - states);
    if (!arena_map(&self->memory, self->memory.used_bytes, error))
        return false;
    carve(self, pages, states, all_states - states);
    for (int32_t i = self->pages.count - 1; i >= 0; i--)
        page_pool_offer(&self->pages, i, model_cache_tier(placed, STATE_KV, i));
    for (int32_t i = self->states.count - 1; i >= 0; i--)
        page_pool_offer(&self->states, i, model_cache_tier(placed, STATE_RECURRENT, i));
    // Snapshots are few, so all of them are worth having, wherever they lie.
    for (int32_t i = self->snapshots.count - 1; i >= 0; i--)
        page_pool_offer(&self->snapshots, i, TIER_DISK);
    return true;
}

void kv_cache_close(kv_cache *self) {
    arena_unmap(&self->memory);
    *self = (kv_cache){0};
}

// ---- Pages

static bool is_recurrent(const kv_cache *self) {
    return self->states.count;
}

static page_name name_at(const kv_cache *self, const kv_row *row, int32_t pages) {
    return pages ? self->pages.pages[row->pages[pages - 1]].name
                 : (page_name){.low64 = row->is_long};
}

// Of the page that follows the row's named ones.
static page_name next_name(const kv_cache *self, const kv_row *row, const int32_t *ids) {
    struct {
        page_name before;
        int32_t ids[PAGE_TOKENS];
    } content = {.before = name_at(self, row, row->named_pages)};
    memcpy(content.ids, ids + (int64_t)row->named_pages * PAGE_TOKENS, sizeof content.ids);
    return XXH3_128bits(&content, sizeof content);
}

// The last token always stays to be run, for its logits.
static void share_pages(kv_cache *self, kv_row *row, const int32_t *ids, int32_t known) {
    while ((row->page_count + 1) * PAGE_TOKENS < known) {
        const int32_t page = page_pool_find(&self->pages, next_name(self, row, ids));
        if (page < 0)
            return;
        page_pool_use(&self->pages, page);
        row->pages[row->page_count] = page;
        row->named_pages = ++row->page_count;
    }
}

// From the last page back, so that a row's end goes before the start that it depends on.
static void release_pages(kv_cache *self, kv_row *row, int32_t kept) {
    while (row->page_count > kept)
        page_pool_release(&self->pages, row->pages[--row->page_count]);
    row->named_pages = (int32_t)min64(row->named_pages, kept);
}

// ---- Recurrent states

// Such a row can share only as many pages as there is a snapshot after.
static void begin_recurrence(kv_cache *self, kv_row *row) {
    int32_t pages = row->branch_pages = row->page_count, found = -1;
    while (pages && (found = page_pool_find(&self->snapshots, name_at(self, row, pages))) < 0)
        pages--;
    release_pages(self, row, pages);
    row->state =
        (recurrence){.index = page_pool_take(&self->states), .position = pages * PAGE_TOKENS};
    row->state.source = found < 0 ? row->state.index : self->states.count + found;
    if (found >= 0) { // it becomes the most recently used
        page_pool_use(&self->snapshots, found);
        page_pool_release(&self->snapshots, found);
    }
}

// After how many pages a sequence that takes the state up to `end` leaves a snapshot; or 0.
static int32_t snapshot_pages(const kv_cache *self, const kv_row *row, int32_t end, int32_t known) {
    const int32_t done = row->state.position / PAGE_TOKENS, full = end / PAGE_TOKENS;
    if (row->branch_pages > done && row->branch_pages <= full)
        return row->branch_pages;
    return self->snapshots_ends && full > done && full == known / PAGE_TOKENS ? full : 0;
}

// A block takes a pass's sequences in the order in which they were made, so a snapshot is written
// before a later row reads it, and read before a later row replaces it.
static void order_snapshot(kv_cache *self, kv_row *row, recurrence *next, int32_t pages) {
    const page_name name = name_at(self, row, pages);
    if (!self->snapshots.count || page_pool_find(&self->snapshots, name) >= 0)
        return;
    // A reply keeps only its latest, or it would push out the one of its prompt.
    const int32_t earlier =
        row->reply_pages ? page_pool_find(&self->snapshots, name_at(self, row, row->reply_pages))
                         : -1;
    if (earlier >= 0)
        page_pool_forget(&self->snapshots, earlier);
    row->reply_pages = pages * PAGE_TOKENS > row->prompt_tokens ? pages : 0;
    const int32_t taken = page_pool_take(&self->snapshots);
    self->snapshots.pages[taken].name = name;
    page_pool_release(&self->snapshots, taken);
    next->snapshot = self->states.count + taken;
    next->snapshot_position = pages * PAGE_TOKENS;
}

static recurrence next_recurrence(kv_cache *self, kv_row *row, int32_t end, int32_t known) {
    recurrence next = row->state;
    const int32_t pages = snapshot_pages(self, row, end, known);
    if (pages)
        order_snapshot(self, row, &next, pages);
    row->state = (recurrence){.index = next.index, .source = next.index, .position = end};
    return next;
}

// ---- Rows

static bool is_long(const kv_cache *self, int32_t known) {
    return self->long_after && known > self->long_after;
}

static void begin_row(kv_cache *self, kv_row *row, const int32_t *ids, int32_t known) {
    share_pages(self, row, ids, known);
    if (is_recurrent(self))
        begin_recurrence(self, row);
    row->tokens = row->page_count * PAGE_TOKENS;
    row->prompt_tokens = known;
}

sequence kv_cache_next(kv_cache *self, kv_row *row, const int32_t *ids, int32_t known,
                       int32_t drafted, int64_t limit) {
    assert(limit > 0);
    row->is_long = is_long(self, known);
    if (!row->page_count)
        begin_row(self, row, ids, known);

    const int32_t first = row->tokens, end = (int32_t)min64(known + drafted, first + limit);
    const int32_t certain = (int32_t)min64(end, known);
    while (row->page_count * PAGE_TOKENS < end)
        row->pages[row->page_count++] = page_pool_take(&self->pages);
    for (; (row->named_pages + 1) * PAGE_TOKENS <= certain; row->named_pages++)
        self->pages.pages[row->pages[row->named_pages]].name = next_name(self, row, ids);
    row->tokens = end;
    return (sequence){.ids = ids + first,
                      .count = end - first,
                      .position = first,
                      .length = known,
                      .pages = row->pages,
                      .wanted = (int32_t)max64(end - known + 1, 0),
                      .recurrence = is_recurrent(self) ? next_recurrence(self, row, certain, known)
                                                       : (recurrence){0}};
}

static void forget(kv_cache *self, const sequence *row) {
    for (int32_t at = row->position / PAGE_TOKENS; at * PAGE_TOKENS < row->position + row->count;
         at++)
        page_pool_forget(&self->pages, row->pages[at]);
    if (row->recurrence.snapshot_position)
        page_pool_forget(&self->snapshots, row->recurrence.snapshot - self->states.count);
}

bool kv_cache_run(kv_cache *self, model *placed, const sequence *rows, int64_t count,
                  const osp_observer *observer, osp_error *error) {
    if (model_extend(placed, rows, count, observer, error))
        return true;
    for (int64_t i = 0; i < count; i++)
        forget(self, &rows[i]);
    return false;
}

void kv_cache_trim(kv_cache *self, kv_row *row, int32_t known) {
    row->tokens = (int32_t)min64(row->tokens, known - 1);
    if (is_long(self, known) != row->is_long)
        kv_cache_release(self, row); // transformers too computes the whole row again
}

void kv_cache_release(kv_cache *self, kv_row *row) {
    if (row->page_count && is_recurrent(self))
        page_pool_release(&self->states, row->state.index);
    release_pages(self, row, 0);
    *row = (kv_row){.pages = row->pages};
}
