// Pinning the RAM that crosses the bus, where it lies, for as long as the system allows it.
//
// WSL2 may allow under 1 GiB. So the slots come first: they are the ring between the disk and the
// card. A copy must not span two pinned runs, so runs end where tiles do.
#include "base/sizes.h"
#include "store/gpu_tier.h"

#define LARGEST_RUN_BYTES (128 * MIB)

static bool pin(gpu_tier *above, char *start, const char *end) {
    if (start == end)
        return true;
    if (!above->card->pin(above->card, start, end - start))
        return false;
    above->pinned[above->pinned_count++] = (arena){.base = start, .capacity_bytes = end - start};
    return true;
}

static void unpin_last(gpu_tier *above) {
    above->card->unpin(above->card, above->pinned[--above->pinned_count].base);
}

static char *end_of_slots(const slot_pool *pool) {
    return pool->memory + pool->count * pool->slot_bytes;
}

// The first resident tile of a kind from `from` on, among those that are only looked up if
// `looked_up`; or else `end`.
static char *first_tile_from(const store *self, state_kind kind, bool looked_up, const char *from,
                             char *end) {
    for (const tile *piece = self->tiles; piece < self->tiles + self->tile_count; piece++)
        if (piece->whole->kind == kind && piece->memory && piece->memory >= from &&
            piece->memory < end && (!looked_up || piece->whole->residence == RESIDE_LAST))
            end = piece->memory;
    return end;
}

// A kind's resident tiles follow its slots. The last are only looked up, and so need no pinning.
static bool pin_resident(store *self, state_kind kind) {
    int64_t run_bytes = min64(LARGEST_RUN_BYTES, self->memory.capacity_bytes / 32);
    char *start = end_of_slots(&self->pools[kind]);
    char *end = start + self->pools[kind].resident_bytes;
    end = first_tile_from(self, kind, true, start, end);
    for (char *cut; start < end; start = cut) {
        cut = first_tile_from(self, kind, false, start + min64(run_bytes, end - start), end);
        if (!pin(self->above, start, cut))
            return false;
    }
    return true;
}

static bool pin_experts(store *self) {
    const tile_cache *cache = &self->caches[STATE_EXPERT_CACHE];
    const int64_t run = divide_up(LARGEST_RUN_BYTES, max64(cache->slot_bytes, 1));
    for (int64_t first = 0; first < cache->slots; first += run)
        if (!pin(self->above, cache->memory + first * cache->slot_bytes,
                 cache->memory + min64(first + run, cache->slots) * cache->slot_bytes))
            return false;
    return true;
}

// First what also comes down, since such a copy to pageable memory stops the host until the card
// has caught up. Masters and moments in RAM are the CPU's alone.
static bool pin_all_resident(store *self) {
    for (state_kind kind = 0; kind < STATE_KINDS; kind++)
        if (!state_kinds[kind].lasting && self->pools[kind].resident_bytes &&
            !pin_resident(self, kind))
            return false;
    return pin_resident(self, STATE_WEIGHTS) && pin_resident(self, STATE_FROZEN) &&
           pin_experts(self);
}

static void count_pinned(store *self) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < self->above->pinned_count; i++)
        bytes += self->above->pinned[i].capacity_bytes;
    self->gpu_usage.pinned_bytes = max64(self->gpu_usage.pinned_bytes, bytes);
}

void gpu_tier_pin(store *self) {
    gpu_tier *above = self->above;
    if (!above->may_pin)
        return;
    for (const slot_pool *pool = self->pools; pool < self->pools + STATE_KINDS; pool++)
        pin(above, pool->memory, end_of_slots(pool));
    int64_t slot_runs = above->pinned_count;
    if (!pin_all_resident(self) && above->pinned_count > slot_runs)
        unpin_last(above); // the driver draws on the same allowance
    count_pinned(self);
}

void store_pin(store *self, void *memory, int64_t bytes) {
    if (self->above->may_pin && pin(self->above, memory, (char *)memory + bytes))
        count_pinned(self);
}

void gpu_tier_unpin(store *self) {
    while (self->above->pinned_count)
        unpin_last(self->above);
}
