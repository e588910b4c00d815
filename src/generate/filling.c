// Which tokens go into a pass. None of this changes a result, only when it comes.
#include "generate/scheduler_state.h"

// ---- A pool of pages that is too small for all

static int64_t missing_pages(const scheduler *self, int64_t rows) {
    int64_t pages = 0;
    for (int64_t i = 0; i < rows; i++) {
        const sequence_slot *row = self->active[i];
        kv_text text = text_of(row);
        text.drafted = (int32_t)min64(DRAFT_LIMIT, max64(row->most_known - row->known - 1, 0));
        pages += kv_cache_missing_pages(self->setup.target.cache, &row->cached, text);
    }
    return pages;
}

// The oldest row always fits. One that pauses computes again what others have meanwhile replaced.
void choose_running_rows(scheduler *self) {
    const kv_cache *cache = self->setup.target.cache;
    self->running_count = self->active_count;
    while (cache->serves && missing_pages(self, self->running_count) > cache->pages.free_count)
        release_caches(self, self->active[--self->running_count]);
}

// ---- Sequences

static void add_sequence(scheduler *self, sequence_slot *row, int64_t limit) {
    kv_cache *cache = self->setup.target.cache;
    const kv_text text = text_of(row);
    if (is_scoring(row))
        limit = min64(limit, text.first_wanted - kv_cache_position(cache, &row->cached, text) +
                                 self->spare_logits + 1);
    const sequence next = kv_cache_next(cache, &row->cached, text, limit);
    if (!row->has_begun && row->wanted.cached_tokens)
        *row->wanted.cached_tokens = next.position;
    row->has_begun = true;
    self->sequences[self->sequence_count] = next;
    self->sequence_slots[self->sequence_count++] = row;
    self->room_tokens -= next.count;
    self->spare_logits -= max64(next.wanted - 1, 0);
    self->counts->draft_tokens += row->drafted;
}

static bool is_in_pass(const scheduler *self, const sequence_slot *row) {
    for (int64_t i = 0; i < self->sequence_count; i++)
        if (self->sequence_slots[i] == row)
            return true;
    return false;
}

// ---- Prompts of requests, which wait for their answers

// Whether a row that has not begun would get another page from an older one by waiting.
static bool follows_older(const scheduler *self, int64_t index) {
    const sequence_slot *row = self->active[index];
    for (int64_t i = 0; i < index && !row->cached.page_count; i++) {
        const sequence_slot *older = self->active[i];
        const int64_t shared = (older->cached.named_pages + 1) * (int64_t)PAGE_TOKENS;
        if (shared <= min64(older->wanted.id_count, text_of(row).first_wanted) &&
            !memcmp(row->ids, older->ids, (size_t)shared * sizeof *row->ids))
            return true;
    }
    return false;
}

static bool is_ready(const scheduler *self, int64_t index) {
    return !is_in_pass(self, self->active[index]) && !follows_older(self, index);
}

// Of the prompts that are ready, the one with the fewest tokens left; NULL if that is the oldest.
static sequence_slot *find_shorter_prompt(const scheduler *self) {
    sequence_slot *shortest = NULL, *oldest = NULL;
    int32_t fewest = INT32_MAX;
    for (int64_t i = 0; i < self->running_count; i++) {
        sequence_slot *row = self->active[i];
        if (!is_ready(self, i))
            continue;
        const int32_t left =
            row->known - kv_cache_position(self->setup.target.cache, &row->cached, text_of(row));
        oldest = oldest ? oldest : row;
        if (left < fewest)
            shortest = row, fewest = left;
    }
    return shortest == oldest ? NULL : shortest;
}

// A pass stays short for those who are decoding, and fairly short for whoever may come next. Short
// prompts can take half of it before the oldest has its turn.
static void add_requests(scheduler *self) {
    const int64_t share = self->setup.prompt_share * (self->decoding_count ? 1 : 4);
    const int64_t unused = max64(self->room_tokens - share, 0);
    const int64_t kept = (self->room_tokens + unused) / 2;
    for (sequence_slot *row; self->room_tokens > kept && (row = find_shorter_prompt(self));)
        add_sequence(self, row, self->room_tokens - kept);
    for (int64_t i = 0; i < self->running_count && self->room_tokens > unused; i++)
        if (is_ready(self, i))
            add_sequence(self, self->active[i], self->room_tokens - unused);
}

// ---- A pass

void fill_pass(scheduler *self) {
    const model *target = self->setup.target.model;
    self->sequence_count = 0;
    self->room_tokens = target->geometry.chunk_tokens;
    self->spare_logits = model_logit_rows(target) - self->running_count;
    for (int64_t i = 0; i < self->running_count; i++)
        if (is_decoding(self->active[i]))
            add_sequence(self, self->active[i], self->room_tokens);
    self->decoding_count = self->sequence_count;
    if (self->setup.prompt_share) {
        add_requests(self);
        return;
    }
    for (int64_t i = 0; i < self->running_count && self->room_tokens; i++)
        if (self->active[i]->cached.tokens < self->active[i]->known)
            add_sequence(self, self->active[i], self->room_tokens);
}
