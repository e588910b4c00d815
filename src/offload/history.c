// Foreseeing the caller's next spans from its earlier ones, and reading them ahead.
//
// A pass repeats the last one, so the history is searched for the place that the latest pins echo.
// What followed there is what comes next, and each span's gap there tells when it is wanted again.
#include "base/random.h"
#include "offload/heap.h"

#include <assert.h>

enum {
    ENTRIES_SKIPPED = 8, // a pass may leave out so many, and still echo the last
    OCCURRENCES_TRIED = 8,
    ENTRIES_AHEAD = 256,
    ACTIVATIONS_AHEAD = 64,
    LEAST_PERIOD = 64,
};
#define MOST_AHEAD_BYTES (256 * MIB)
#define SMALL_BYTES (64 * KIB) // a request for less costs more than its bytes

static history_entry *entry_at(const pin_history *self, int64_t number) {
    bool kept = number > 0 && number < self->now && self->now - number <= self->capacity;
    assert(self->entries);
    return kept ? &self->entries[number % self->capacity] : NULL;
}

static page *page_at(const pin_history *self, int64_t number) {
    const history_entry *entry = entry_at(self, number);
    return entry ? entry->first : NULL;
}

static int64_t period_of(const pin_history *self) {
    return max64(self->period, LEAST_PERIOD);
}

// The earlier entry that a pin of `first` repeats, or 0. Training pins a weight twice a step, so
// the pin before it has to tell the two apart.
static int64_t find_echo(const pin_history *self, const page *first, bool *in_order) {
    *in_order = true;
    for (int64_t i = 1; self->echo && i <= ENTRIES_SKIPPED; i++)
        if (page_at(self, self->echo + i) == first)
            return self->echo + i;
    const page *before = page_at(self, self->now - 1);
    int64_t number = first->last_entry;
    for (int i = 0; i < OCCURRENCES_TRIED && entry_at(self, number); i++) {
        if (before && page_at(self, number - 1) == before)
            return number;
        number = entry_at(self, number)->previous;
    }
    *in_order = false;
    return entry_at(self, first->last_entry) ? first->last_entry : 0;
}

static void append(pin_history *self, page_run run) {
    history_entry *last = entry_at(self, run.first->last_entry);
    if (last)
        last->next = self->now;
    self->entries[self->now % self->capacity] =
        (history_entry){run.first, run.end - run.first, .previous = run.first->last_entry};
    run.first->last_entry = self->now++;
}

static void note_choice(pin_history *self, osp_span chosen) {
    FOR_EACH_PAGE (each, chosen) {
        int64_t gap = min64(self->now - each->used_at, INT32_MAX / 4);
        each->gap = (int32_t)(each->next_use == NEXT_CHOSEN ? (3 * (int64_t)each->gap + gap) / 4
                                                            : 4 * period_of(self));
        each->next_use = NEXT_CHOSEN;
        each->used_at = self->now;
    }
}

void history_note(osp_span pinned) {
    pin_history *self = &pinned.array->heap->history;
    page_run run = pages_of(pinned);
    if (pinned.array->chosen && pinned.bytes < pinned.array->bytes) {
        note_choice(self, pinned);
        return;
    }
    if (pinned.array->use == OSP_GRADIENTS) { // new in every step, so it would only break the echo
        FOR_EACH_PAGE (each, pinned) {
            each->used_at = self->now;
        }
        return;
    }
    if (run.first == run.end || page_at(self, self->now - 1) == run.first)
        return;
    bool in_order;
    int64_t echo = find_echo(self, run.first, &in_order), gap = 0;
    if (echo) {
        int64_t next = entry_at(self, echo)->next;
        gap = (next ? next : self->now) - echo;
        self->backwards = !in_order && echo < self->echo && self->echo - echo <= ENTRIES_SKIPPED;
        self->echo = echo;
        self->period = self->now - echo;
        self->latest_gap = gap;
    }
    append(self, run);
    FOR_EACH_PAGE (each, pinned) {
        each->next_use = gap ? NEXT_FORESEEN : NEXT_UNKNOWN;
        each->gap = (int32_t)gap;
        each->used_at = self->now;
    }
}

void span_leave_behind(osp_span passed) {
    FOR_EACH_PAGE (each, passed) {
        if (page_offset(each) + page_length(each) > passed.first + passed.bytes)
            continue; // the sweep's next span starts in it
        each->wanted_at = 0;
        each->next_use = NEXT_UNKNOWN;
        each->used_at = passed.array->heap->history.now;
    }
}

void history_forget(osp_array *array) {
    const pin_history *self = &array->heap->history;
    for (page *each = array->pages; each < array->pages + array->page_count; each++)
        for (history_entry *entry = entry_at(self, each->last_entry); entry;
             entry = entry_at(self, entry->previous))
            entry->first = NULL;
}

int64_t history_distance(const osp_heap *heap, const page *resident) {
    const pin_history *self = &heap->history;
    int64_t age = self->now - resident->used_at, beyond = 2 * period_of(self), ticks;
    enum { UNIT = 256 };
    if (resident->next_use == NEXT_CHOSEN)
        return UNIT * (beyond + (resident->gap + age) / 2);
    if (resident->next_use == NEXT_UNKNOWN)
        ticks = beyond + age / 8;
    else // one that is overdue was probably left out of the passes, and for good
        ticks = age <= resident->gap ? resident->gap - age : 2 * (age - resident->gap);
    if (resident->array->bytes <= SMALL_BYTES)
        return ticks * UNIT / 8;
    // A bias that is fixed for each page makes the same ones stay, and spreads those over the pass,
    // so that the disk never rests for long.
    uint64_t bias = random_derive((uint64_t)resident->array->bytes + (uintptr_t)resident->array,
                                  (uint64_t)(resident - resident->array->pages));
    return ticks * (UNIT + (int64_t)(bias % UNIT));
}

// ---- Reading ahead

static int64_t sight_bytes(const osp_heap *heap) {
    return min64(heap->layout.capacity_bytes / 4, MOST_AHEAD_BYTES);
}

static bool want(page *soon, int64_t *left_bytes) {
    osp_heap *heap = soon->array->heap;
    if ((*left_bytes -= page_footprint(soon)) < 0)
        return false;
    soon->wanted_at = heap->history.now + 1; // lasts until the next pin has looked again
    if (page_is_resident(soon) || soon->home == HOME_ZEROS)
        return true;
    if (heap->failure.status != OSP_OK || !transfers_can_read_ahead(heap) ||
        !page_admit(soon, FOR_LATER, false))
        return false;
    heap->read_ahead_bytes += page_footprint(soon);
    return true;
}

static bool want_with_update(page_run run, int64_t *left_bytes) {
    for (page *each = run.first; each < run.end; each++) {
        osp_span operands[2 + STATE_PARTS];
        size_t count = each->stale ? update_operands(each, operands) : 0;
        if (!want(each, left_bytes))
            return false;
        for (size_t i = 1; i < count; i++)
            FOR_EACH_PAGE (operand, operands[i]) {
                if (!want(operand, left_bytes))
                    return false;
            }
    }
    return true;
}

bool read_spans_ahead(const osp_span *spans, size_t count) {
    int64_t left_bytes = count ? sight_bytes(spans->array->heap) : 0;
    for (size_t i = 0; i < count; i++)
        if (!want_with_update(pages_of(spans[i]), &left_bytes))
            return false;
    return true;
}

void read_history_ahead(osp_heap *heap) {
    const pin_history *self = &heap->history;
    int64_t left_bytes = sight_bytes(heap);
    for (int64_t i = 1; self->echo && i <= ENTRIES_AHEAD; i++) {
        const history_entry *entry = entry_at(self, self->echo + (self->backwards ? -i : i));
        if (!entry ||
            (entry->first &&
             !want_with_update((page_run){entry->first, entry->first + entry->pages}, &left_bytes)))
            return;
    }
}

void read_gradient_ahead(osp_span pinned) {
    osp_array *array = pinned.array;
    int64_t end = pinned.first + pinned.bytes;
    if (array->use == OSP_GRADIENTS)
        (void)read_spans_ahead(&(osp_span){array, end, .bytes = array->bytes - end}, 1);
}

void read_activations_ahead(osp_array *latest) {
    int64_t left_bytes = sight_bytes(latest->heap) / 2;
    osp_array *each = latest->earlier;
    for (int i = 0; each && i < ACTIVATIONS_AHEAD; i++, each = each->earlier)
        if (!want_with_update((page_run){each->pages, each->pages + each->page_count}, &left_bytes))
            return;
}

void osp_foresee(const osp_span *spans, size_t count) {
    for (size_t i = 0; i < count; i++) {
        osp_heap *heap = spans[i].array->heap;
        heap_lock(heap);
        if (span_is_valid(spans[i]) && spans[i].bytes)
            append(&heap->history, pages_of(spans[i]));
        heap_unlock(heap);
    }
}
