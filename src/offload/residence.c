// Which pages are in RAM. The one to leave is the one whose next use seems farthest off.
#include "base/machine.h"
#include "offload/heap.h"

#include <assert.h>

enum { PAGES_COMPARED = 2048 }; // for one eviction; the next goes on from there
#define LEAST_TRIMMED_BYTES (8 * MIB)
#define MOST_HEADROOM_BYTES (64 * MIB)

void page_drop(page *resident) {
    osp_heap *heap = resident->array->heap;
    assert(!resident->dirty && !resident->transfers && (!resident->pins || resident->unread));
    page *last = heap->resident[--heap->resident_count];
    heap->resident[last->place = resident->place] = last;
    resident->place = -1;
    resident->unread = resident->filled = false;
    heap->resident_bytes -= page_footprint(resident);
    frame_give_up(resident);
}

// Pages that read-ahead has in sight go only for an urgent need, and after all others.
static page *choose_victim(osp_heap *heap, urgency when) {
    page *victim = NULL;
    int64_t farthest = 0;
    for (int64_t i = 0; i < heap->resident_count && (i < PAGES_COMPARED || !victim); i++) {
        if (++heap->hand >= heap->resident_count)
            heap->hand = 0;
        page *each = heap->resident[heap->hand];
        bool wanted = each->wanted_at >= heap->history.now;
        if (each->pins || each->transfers || (wanted && when == FOR_LATER))
            continue;
        int64_t distance = wanted ? -1 : history_distance(heap, each);
        if (!victim || distance > farthest)
            victim = each, farthest = distance;
    }
    return victim;
}

static bool evict_one(osp_heap *heap, urgency when) {
    page *victim = choose_victim(heap, when);
    if (!victim)
        return false;
    victim->wanted_at = 0;
    (victim->dirty ? transfer_write : page_drop)(victim);
    return true;
}

static bool has_failed(const osp_heap *heap) {
    return heap->failure.status != OSP_OK;
}

static int64_t excess_bytes(const osp_heap *heap, int64_t more_bytes) {
    return heap_used_bytes(heap) + more_bytes - heap->layout.capacity_bytes;
}

// The caller's allocator keeps what was freed until it is told otherwise, which takes a while.
static bool trim_allocator(osp_heap *heap, int64_t least_bytes) {
    if (heap->repaid_bytes <= least_bytes)
        return false;
    release_free_heap();
    heap->repaid_bytes = heap->copied_bytes = 0;
    return true;
}

void heap_note_copied(osp_heap *self, int64_t bytes) {
    int64_t most = max64(self->layout.capacity_bytes / 8, LEAST_TRIMMED_BYTES);
    if (!heap_fits_all(self) && (self->copied_bytes += bytes) > most)
        (void)trim_allocator(self, -1);
}

bool heap_make_room(osp_heap *self, int64_t bytes, urgency when) {
    while (excess_bytes(self, bytes) > 0) {
        if (has_failed(self))
            return false;
        if (trim_allocator(self, heap_fits_all(self) ? 0 : self->layout.capacity_bytes / 16))
            continue;
        bool enough_leaves = excess_bytes(self, bytes) <= self->leaving_bytes;
        if (!enough_leaves && evict_one(self, when))
            continue;
        if (when == FOR_LATER)
            return false;
        if (self->in_flight)
            transfers_await_oldest(self);
        else if (!trim_allocator(self, 0))
            return false;
    }
    return true;
}

void heap_write_behind(osp_heap *self) {
    if (heap_fits_all(self))
        return;
    int64_t headroom = min64(self->layout.capacity_bytes / 8, MOST_HEADROOM_BYTES);
    while (excess_bytes(self, headroom) > self->leaving_bytes && !has_failed(self) &&
           self->in_flight < HEAP_TRANSFERS && evict_one(self, FOR_LATER)) {
    }
}

bool page_admit(page *absent, urgency when, bool replaced) {
    osp_array *array = absent->array;
    osp_heap *heap = array->heap;
    if (!heap_make_room(heap, page_footprint(absent), when))
        return false;
    absent->place = (int32_t)heap->resident_count;
    heap->resident[heap->resident_count++] = absent;
    heap->resident_bytes += page_footprint(absent);
    if (replaced || absent->home != HOME_ZEROS)
        frame_take_over(absent);
    heap_note_growth(heap);
    if (!replaced)
        transfer_read(array, page_offset(absent), page_length(absent),
                      array_data(array) + page_offset(absent), absent);
    return true;
}
