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

static char *end_of_slots(const lane *kind) {
    return kind->slot_memory + kind->slot_count * kind->slot_bytes;
}

// A kind's resident tiles follow its slots, in the order of their residence. The last are only
// looked up.
static bool pin_resident(store *self, state_kind kind) {
    int64_t run_bytes = min64(LARGEST_RUN_BYTES, self->memory.capacity_bytes / 32);
    char *start = end_of_slots(&self->lanes[kind]);
    for (residence order = 0; order <= RESIDE_LAST; order++) {
        for (tile *piece = self->tiles; piece < self->tiles + self->tile_count; piece++) {
            if (piece->whole->kind != kind || piece->whole->residence != order || !piece->memory)
                continue;
            if (order == RESIDE_LAST)
                return pin(self->above, start, piece->memory);
            if (piece->memory - start < run_bytes)
                continue;
            if (!pin(self->above, start, piece->memory))
                return false;
            start = piece->memory;
        }
    }
    bool last = kind == STATE_KINDS - 1;
    return pin(self->above, start,
               last ? self->memory.base + self->memory.used_bytes
                    : self->lanes[kind + 1].slot_memory);
}

// First what also comes down, since such a copy to pageable memory stops the host until the card
// has caught up. Masters and moments in RAM are the CPU's alone.
static bool pin_all_resident(store *self) {
    for (state_kind kind = STATE_GRADIENTS; kind < STATE_KINDS; kind++)
        if (!pin_resident(self, kind))
            return false;
    return pin_resident(self, STATE_WEIGHTS) && pin_resident(self, STATE_FROZEN);
}

void gpu_tier_pin(store *self) {
    gpu_tier *above = self->above;
    if (!above->may_pin)
        return;
    for (const lane *kind = self->lanes; kind < self->lanes + STATE_KINDS; kind++)
        pin(above, kind->slot_memory, end_of_slots(kind));
    int64_t slot_runs = above->pinned_count, bytes = 0;
    if (!pin_all_resident(self) && above->pinned_count > slot_runs)
        unpin_last(above); // the driver draws on the same allowance
    for (int64_t i = 0; i < above->pinned_count; i++)
        bytes += above->pinned[i].capacity_bytes;
    self->gpu_usage.pinned_bytes = max64(self->gpu_usage.pinned_bytes, bytes);
}

void gpu_tier_unpin(store *self) {
    while (self->above->pinned_count)
        unpin_last(self->above);
}
