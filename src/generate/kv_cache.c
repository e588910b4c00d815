#include "generate/kv_cache.h"

#include <assert.h>

// A template may spell the opening of the assistant's turn otherwise once that turn is over.
enum { TURN_OPENING_TOKENS = 12 };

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

bool kv_cache_open(kv_cache *self, model *placed, osp_error *error) {
    const int64_t pages = model_kv_pages(placed), all_states = model_recurrent_states(placed);
    const int64_t states = min64(all_states, placed->geometry.batch);
    const bool serves = placed->job.pool_tokens;
    *self =
        (kv_cache){.model = placed,
                   .long_after = placed->shape.long_after,
                   .snapshots_ends = serves || (placed->job.continued && states <= SNAPSHOTS / 2),
                   .serves = serves};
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

// ---- Names

static bool is_recurrent(const kv_cache *self) {
    return self->states.count;
}

static bool is_long(const kv_cache *self, int32_t known) {
    return self->long_after && known > self->long_after;
}

static page_name name_at(const kv_cache *self, const kv_row *row, int32_t pages) {
    return pages ? self->pages.pages[row->pages[pages - 1]].name
                 : (page_name){.low64 = row->is_long};
}

// Of a row's page number `index`, which follows a page named `before`.
static page_name name_after(page_name before, const int32_t *ids, int32_t index) {
    struct {
        page_name before;
        int32_t ids[PAGE_TOKENS];
    } content = {.before = before};
    memcpy(content.ids, ids + (int64_t)index * PAGE_TOKENS, sizeof content.ids);
    return XXH3_128bits(&content, sizeof content);
}

// Counts of the pages with which a text begins.
typedef struct {
    int32_t cached;
    int32_t usable; // with recurrent blocks, only up to a snapshot
    int32_t in_use; // of the usable ones
} common_start;

// Lists the cached pages in `found`, unless that is NULL.
static common_start find_start(const kv_cache *self, kv_text text, int32_t *found) {
    common_start start = {0};
    page_name name = {.low64 = is_long(self, text.known)};
    for (int32_t in_use = 0; (start.cached + 1) * PAGE_TOKENS <= text.first_wanted;) {
        name = name_after(name, text.ids, start.cached);
        const int32_t page = page_pool_find(&self->pages, name);
        if (page < 0)
            break;
        if (found)
            found[start.cached] = page;
        start.cached++;
        in_use += self->pages.pages[page].users > 0;
        if (!is_recurrent(self) || page_pool_find(&self->snapshots, name) >= 0)
            start = (common_start){start.cached, start.cached, in_use};
    }
    return start;
}

// ---- Pages

static void make_copies(kv_cache *self) {
    model_copy_pages(self->model, self->copies, self->copy_count);
    self->copy_count = 0;
}

// Both are in use. `to` gets the name and, before the next pass, the content.
static void move_page(kv_cache *self, int32_t from, int32_t to) {
    page_pool_rename(&self->pages, to, self->pages.pages[from].name);
    page_pool_rename(&self->pages, from, (page_name){0});
    self->copies[self->copy_count++] = (page_copy){from, to};
    if (self->copy_count == WAITING_COPIES)
        make_copies(self);
}

// A nameless page of that tier or a slower one, with one user; or -1.
static int32_t take_page(kv_cache *self, tier fastest) {
    const int32_t index = page_pool_next(&self->pages, fastest);
    if (index < 0)
        return index;
    const pool_page *page = &self->pages.pages[index];
    page_pool_use(&self->pages, index);
    const int32_t refuge =
        self->serves && page_is_named(page) ? take_page(self, page->tier + 1) : -1;
    if (refuge >= 0) {
        move_page(self, index, refuge);
        page_pool_release(&self->pages, refuge);
    }
    page_pool_rename(&self->pages, index, (page_name){0});
    return index;
}

// Every pass reads a row's pages, so those that only it uses move to the fastest free places.
static void raise_pages(kv_cache *self, kv_row *row) {
    const pool_page *pages = self->pages.pages;
    for (int32_t *own = row->pages; own < row->pages + row->page_count; own++) {
        const int32_t best = page_pool_next(&self->pages, TIER_GPU);
        if (best < 0 || pages[best].tier >= pages[*own].tier || pages[*own].users > 1)
            continue;
        move_page(self, *own, take_page(self, TIER_GPU));
        page_pool_release(&self->pages, *own);
        *own = best;
    }
}

// From the last page back, so that a row's end goes before the start that it depends on.
static void release_pages(kv_cache *self, kv_row *row, int32_t kept) {
    while (row->page_count > kept)
        page_pool_release(&self->pages, row->pages[--row->page_count]);
    row->named_pages = (int32_t)min64(row->named_pages, kept);
}

// ---- Recurrent states

static void begin_recurrence(kv_cache *self, kv_row *row) {
    const int32_t pages = row->page_count;
    const int32_t found = pages ? page_pool_find(&self->snapshots, name_at(self, row, pages)) : -1;
    row->state =
        (recurrence){.index = page_pool_take(&self->states), .position = pages * PAGE_TOKENS};
    row->state.source = found < 0 ? row->state.index : self->states.count + found;
    if (found >= 0) { // it becomes the most recently used
        page_pool_use(&self->snapshots, found);
        page_pool_release(&self->snapshots, found);
    }
}

// After how many pages the snapshot lies from which a conversation's next turn would go on.
static int32_t ending_pages(const kv_cache *self, const kv_row *row, int32_t known) {
    const bool is_prompt = self->serves && known == row->prompt_tokens;
    return self->snapshots_ends ? (known - (is_prompt ? TURN_OPENING_TOKENS : 0)) / PAGE_TOKENS : 0;
}

// After how many pages a sequence that takes the state up to `end` leaves a snapshot; or 0.
static int32_t snapshot_pages(const kv_cache *self, const kv_row *row, int32_t end, int32_t known) {
    const int32_t done = row->state.position / PAGE_TOKENS, full = end / PAGE_TOKENS;
    const int32_t ending = ending_pages(self, row, known);
    if (row->branch_pages > done && row->branch_pages <= full)
        return row->branch_pages;
    return ending > done && ending <= full ? ending : 0;
}

// A sequence leaves one snapshot, so it stops at the branch if another is due after that.
static int32_t end_for_snapshots(const kv_cache *self, const kv_row *row, int32_t end,
                                 int32_t known) {
    const int32_t branch = row->branch_pages * PAGE_TOKENS;
    const int32_t ending = ending_pages(self, row, known) * PAGE_TOKENS;
    return self->serves && branch > row->tokens && branch < ending && ending <= end ? branch : end;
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
    page_pool_rename(&self->snapshots, taken, name);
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

int32_t kv_cache_position(const kv_cache *self, const kv_row *row, kv_text text) {
    return row->page_count ? row->tokens : find_start(self, text, NULL).usable * PAGE_TOKENS;
}

int32_t kv_cache_missing_pages(const kv_cache *self, const kv_row *row, kv_text text) {
    const int32_t held = row->page_count ? row->page_count : find_start(self, text, NULL).in_use;
    return (int32_t)max64(divide_up(text.known + text.drafted, PAGE_TOKENS) - held, 0);
}

static void begin_row(kv_cache *self, kv_row *row, kv_text text) {
    const common_start start = find_start(self, text, row->pages);
    row->page_count = row->named_pages = start.usable;
    row->tokens = start.usable * PAGE_TOKENS;
    row->branch_pages = start.cached;
    row->prompt_tokens = text.known;
    for (int32_t i = 0; i < row->page_count; i++)
        page_pool_use(&self->pages, row->pages[i]);
    if (self->serves)
        raise_pages(self, row);
    if (is_recurrent(self))
        begin_recurrence(self, row);
}

static void grow_row(kv_cache *self, kv_row *row, const int32_t *ids, int32_t certain,
                     int32_t end) {
    for (; row->page_count * PAGE_TOKENS < end; row->page_count++) {
        row->pages[row->page_count] = take_page(self, TIER_GPU);
        assert(row->pages[row->page_count] >= 0);
    }
    for (; (row->named_pages + 1) * PAGE_TOKENS <= certain; row->named_pages++)
        page_pool_rename(&self->pages, row->pages[row->named_pages],
                         name_after(name_at(self, row, row->named_pages), ids, row->named_pages));
    row->tokens = end;
}

sequence kv_cache_next(kv_cache *self, kv_row *row, kv_text text, int64_t limit) {
    assert(limit > 0);
    row->is_long = is_long(self, text.known);
    if (!row->page_count)
        begin_row(self, row, text);

    const int32_t first = row->tokens, known = text.known;
    int32_t end = (int32_t)min64(known + text.drafted, first + limit);
    if (is_recurrent(self))
        end = end_for_snapshots(self, row, end, known);
    const int32_t certain = (int32_t)min64(end, known);
    grow_row(self, row, text.ids, certain, end);
    return (sequence){.ids = text.ids + first,
                      .count = end - first,
                      .position = first,
                      .length = known,
                      .pages = row->pages,
                      .wanted = (int32_t)max64(end - max64(text.first_wanted, first), 0),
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

bool kv_cache_run(kv_cache *self, const sequence *rows, int64_t count, const osp_observer *observer,
                  osp_error *error) {
    make_copies(self);
    if (model_extend(self->model, rows, count, observer, error))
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
