// Moving bytes between RAM and their home. A model's file holds them at any offset, perhaps in
// another type, so most pass through a staging slot, from which the I/O thread copies them.
#include "offload/heap.h"

#include <assert.h>

enum { READS_AHEAD = HEAP_TRANSFERS / 2 };

static void note_failure(osp_heap *heap, const osp_error *error) {
    if (heap->failure.status == OSP_OK)
        heap->failure = *error;
}

static void finish(osp_heap *heap, heap_transfer *moving) {
    osp_error error;
    double start = io_is_done(&moving->request) ? 0 : monotonic_seconds();
    bool moved = io_wait(heap->io, &moving->request, &error);
    if (start > 0)
        heap->waited_seconds += monotonic_seconds() - start;
    if (!moved)
        note_failure(heap, &error);
    if (moving->slot >= 0)
        heap->busy_slots &= ~((uint64_t)1 << moving->slot);
    moving->busy = false;
    heap->in_flight--;

    page *owner = moving->page;
    if (!owner)
        return;
    owner->transfers--;
    if (moving->request.write) {
        heap->leaving_bytes -= page_footprint(owner);
        owner->leaving = false;
        owner->dirty = !moved;
        if (moved && !owner->pins && owner->wanted_at < heap->history.now)
            page_drop(owner);
        return;
    }
    owner->unread |= !moved;
    if (owner->unread && !owner->transfers)
        page_drop(owner);
}

#define FOR_EACH_BUSY(moving, heap)                                                                \
    for (heap_transfer * (moving) = (heap)->transfers;                                             \
         (heap)->in_flight && (moving) < (heap)->transfers + HEAP_TRANSFERS; (moving)++)           \
        if ((moving)->busy)

void transfers_collect(osp_heap *heap) {
    FOR_EACH_BUSY (moving, heap) {
        if (io_is_done(&moving->request))
            finish(heap, moving);
    }
}

void transfers_await_oldest(osp_heap *heap) {
    heap_transfer *oldest = NULL;
    FOR_EACH_BUSY (moving, heap) {
        if (!oldest || moving->serial < oldest->serial)
            oldest = moving;
    }
    assert(oldest);
    finish(heap, oldest);
}

static void await_those_of(osp_heap *heap, const page *owner) {
    FOR_EACH_BUSY (moving, heap) {
        if (moving->page == owner)
            finish(heap, moving);
    }
}

void transfers_await_page(page *moving) {
    if (moving->transfers)
        await_those_of(moving->array->heap, moving);
}

void transfers_await_copies(osp_heap *heap) {
    await_those_of(heap, NULL);
}

static bool has_free_slot(const osp_heap *heap) {
    return __builtin_popcountll(heap->busy_slots) < heap->layout.staging_slots;
}

bool transfers_can_read_ahead(const osp_heap *heap) {
    return heap->in_flight < READS_AHEAD && has_free_slot(heap);
}

static void submit(osp_heap *heap, heap_transfer next, bool staged) {
    if (next.page)
        next.page->transfers++;
    while (heap->in_flight == HEAP_TRANSFERS || (staged && !has_free_slot(heap)))
        transfers_await_oldest(heap);
    next.slot = staged ? __builtin_ctzll(~heap->busy_slots) : -1;
    if (staged) {
        heap->busy_slots |= (uint64_t)1 << next.slot;
        heap->touched_slots |= heap->busy_slots;
        next.request.data =
            heap->staging.base + next.slot * (heap->layout.page_bytes + IO_ALIGNMENT);
    }
    heap_transfer *moving = heap->transfers;
    while (moving->busy)
        moving++;
    *moving = next;
    moving->busy = true;
    moving->serial = heap->serial++;
    heap->in_flight++;
    io_submit(heap->io, &moving->request);
}

// The usual conversion, in runs of a fixed length, which the compiler turns into vector code.
static int64_t widen_bf16(char *restrict to, const char *restrict from, int64_t count) {
    enum { RUN = 32 };
    int64_t done = 0;
    for (; done + RUN <= count; done += RUN) {
        uint16_t halves[RUN];
        uint32_t words[RUN];
        memcpy(halves, from + 2 * done, sizeof halves);
        for (int i = 0; i < RUN; i++)
            words[i] = (uint32_t)halves[i] << 16;
        memcpy(to + 4 * done, words, sizeof words);
    }
    return done;
}

// On an I/O thread.
static void deliver(io_request *request) {
    const heap_transfer *self = (heap_transfer *)(void *)request;
    const char *from = (char *)request->data + self->skipped_bytes;
    if (self->from_type == self->to_type) {
        memcpy(self->to, from, (size_t)self->bytes);
        return;
    }
    int64_t from_bytes = dtype_bytes(self->from_type), to_bytes = dtype_bytes(self->to_type);
    int64_t count = self->bytes / to_bytes, i = 0;
    if (self->from_type == DTYPE_BF16 && self->to_type == DTYPE_F32)
        i = widen_bf16(self->to, from, count);
    for (; i < count; i++)
        number_store(self->to + i * to_bytes, self->to_type,
                     number_load(from + i * from_bytes, self->from_type));
}

// Fills `bytes` of `to` from a file's numbers of another type, or its bytes if the types are one.
static void read_staged(osp_array *array, io_file *file, int64_t offset, dtype type, int64_t bytes,
                        char *to, page *owner) {
    int64_t from_bytes = dtype_bytes(type), to_bytes = dtype_bytes(array->type);
    int64_t most = array->heap->layout.page_bytes * to_bytes / from_bytes;
    for (int64_t done = 0; done < bytes; done += most) {
        int64_t part = min64(bytes - done, most), start = offset + done * from_bytes / to_bytes;
        int64_t skipped = start % IO_ALIGNMENT, needed = skipped + part * from_bytes / to_bytes;
        io_request request = {file, .offset = start - skipped,
                              .bytes = round_up(needed, IO_ALIGNMENT), .needed_bytes = needed,
                              .on_success = deliver};
        submit(array->heap,
               (heap_transfer){request, .page = owner, .to = to + done, .skipped_bytes = skipped,
                               .bytes = part, .from_type = type, .to_type = array->type},
               true);
    }
}

static const array_source *source_holding(const osp_array *array, int64_t byte) {
    int64_t low = 0, high = array->source_count - 1;
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        if (array->sources[middle].first <= byte)
            low = middle;
        else
            high = middle - 1;
    }
    return &array->sources[low];
}

static void read_sources(osp_array *array, int64_t first, int64_t bytes, char *to, page *owner) {
    // Each read counts itself before it waits for a slot, so the page never seems done too early.
    for (const array_source *source = source_holding(array, first); bytes; source++) {
        int64_t into = first - source->first, part = min64(bytes, source->bytes - into);
        read_staged(array, source->from->file,
                    source->offset + into * dtype_bytes(source->type) / dtype_bytes(array->type),
                    source->type, part, to, owner);
        first += part, to += part, bytes -= part;
    }
}

// `start` is where the array's first page lies in the file, and `end` where its last byte does.
static void move_in_place(page *whole, io_file *file, int64_t start, int64_t end, bool write) {
    const int64_t offset = start + frame_offset(whole), bytes = page_footprint(whole);
    io_request request = {file,  whole->array->memory.base + frame_offset(whole), offset,
                          bytes, .needed_bytes = min64(bytes, end - offset),      .write = write};
    submit(whole->array->heap, (heap_transfer){request, .page = whole}, false);
}

static void move_spilled(page *whole, bool write) {
    const osp_array *array = whole->array;
    move_in_place(whole, array->heap->spills[array->use].file, array->spill_offset,
                  array->spill_offset + array_footprint(array), write);
}

void transfer_read(osp_array *array, int64_t first, int64_t bytes, char *to, page *owner) {
    const page_home home = page_holding(array, first)->home;
    const array_source *source = array->sources;
    if (home == HOME_SOURCES && owner && array->mirrors_source)
        move_in_place(owner, source->from->file, source->offset - array->lead_bytes,
                      source->offset + array->bytes, false);
    else if (home == HOME_SOURCES)
        read_sources(array, first, bytes, to, owner);
    else if (home == HOME_SPILL && owner)
        move_spilled(owner, false);
    else if (home == HOME_SPILL)
        read_staged(array, array->heap->spills[array->use].file,
                    array->spill_offset + array->lead_bytes + first, array->type, bytes, to, NULL);
    else if (!owner) // a page's own RAM starts as zeros
        memset(to, 0, (size_t)bytes);
}

void transfer_write(page *dirty) {
    osp_heap *heap = dirty->array->heap;
    osp_error error;
    if (!spill_reserve(dirty->array, &error)) {
        note_failure(heap, &error);
        return;
    }
    dirty->home = HOME_SPILL;
    dirty->leaving = true;
    heap->leaving_bytes += page_footprint(dirty);
    move_spilled(dirty, true);
}
