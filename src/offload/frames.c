// The RAM that a page leaves is handed to the next page of its size that is about to be
// overwritten. Fresh RAM would first be cleared by the kernel, which costs a core more than Adam
// does.
#include "offload/heap.h"

// Each frame that has moved splits its array's mapping, and a process may have only 65,530.
enum { MOST_MOVED_FRAMES = 8192 };
#define LEAST_FRAME_BYTES (16 * KIB) // less is cleared sooner than it is moved

static int64_t offset_of(const osp_heap *heap, int slot) {
    return slot * heap->layout.page_bytes;
}

// A slot whose frame has so many bytes, or -1. An empty one has none.
static int find_slot(const idle_frames *self, int64_t bytes) {
    for (int slot = 0; slot < self->slots; slot++)
        if (self->slot_bytes[slot] == bytes)
            return slot;
    return -1;
}

static void set_slot(idle_frames *self, int slot, int64_t bytes) {
    self->bytes += bytes - self->slot_bytes[slot];
    self->slot_bytes[slot] = (int32_t)bytes;
}

// Takes the slots in turn, so that a frame of a size that nobody wants does not stay.
static int empty_next_slot(osp_heap *heap) {
    idle_frames *self = &heap->idle;
    int slot = self->hand = (self->hand + 1) % self->slots;
    if (self->slot_bytes[slot])
        arena_release(&self->memory, offset_of(heap, slot), self->slot_bytes[slot]);
    set_slot(self, slot, 0);
    return slot;
}

// Even where nothing is evicted, each step frees its gradients and the next makes them again.
static bool will_be_wanted(const osp_array *left) {
    return !heap_fits_all(left->heap) || (left->use == OSP_GRADIENTS && left->heap->optimizers);
}

void frame_give_up(page *dropped) {
    osp_array *array = dropped->array;
    osp_heap *heap = array->heap;
    int64_t offset = frame_offset(dropped), bytes = page_footprint(dropped);
    if (bytes >= LEAST_FRAME_BYTES && will_be_wanted(array)) {
        int slot = find_slot(&heap->idle, 0);
        slot = slot < 0 ? empty_next_slot(heap) : slot;
        if (arena_move(&array->memory, offset, &heap->idle.memory, offset_of(heap, slot), bytes,
                       false))
            set_slot(&heap->idle, slot, bytes);
    }
    if (dropped->moved)
        arena_renew(&array->memory, offset, bytes, array_has_huge_pages(array));
    else
        arena_release(&array->memory, offset, bytes);
    heap->moved_frames -= dropped->moved;
    dropped->moved = false;
}

void frame_take_over(page *admitted) {
    osp_array *array = admitted->array;
    osp_heap *heap = array->heap;
    int64_t bytes = page_footprint(admitted);
    int slot = heap->moved_frames < MOST_MOVED_FRAMES ? find_slot(&heap->idle, bytes) : -1;
    if (slot < 0 || !arena_move(&heap->idle.memory, offset_of(heap, slot), &array->memory,
                                frame_offset(admitted), bytes, array_has_huge_pages(array)))
        return;
    set_slot(&heap->idle, slot, 0);
    admitted->moved = true;
    heap->moved_frames++;
}

void frames_release_idle(osp_heap *heap) {
    while (heap->idle.bytes)
        (void)empty_next_slot(heap);
}

void heap_note_growth(osp_heap *self) {
    while (self->idle.bytes &&
           heap_used_bytes(self) + self->idle.bytes > self->layout.capacity_bytes)
        (void)empty_next_slot(self);
    self->peak_bytes = max64(self->peak_bytes, heap_used_bytes(self) + self->idle.bytes);
}
