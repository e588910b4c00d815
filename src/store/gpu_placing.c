// Carrying out the GPU's share of a plan, in one allocation.
#include "base/sizes.h"
#include "store/gpu_tier.h"

#define PACKED_ROWS_BYTES (512 * KIB)

void gpu_tier_carve(store *self, arena *memory, tensor_set set) {
    int64_t packed_bytes = PACKED_ROWS_BYTES;
    for (int64_t i = 0; i < set.count; i++)
        packed_bytes = max64(packed_bytes, set.tensors[i]->columns * (int64_t)sizeof(float));
    gpu_tier *above = self->above = ARENA_ARRAY(memory, gpu_tier, 1);
    gpu_tile *tiles = ARENA_ARRAY(memory, gpu_tile, self->tile_count);
    slot *slots = ARENA_ARRAY(memory, slot, self->tile_count);
    arena *pinned = ARENA_ARRAY(memory, arena, self->tile_count + STATE_KINDS + 1);
    char *packed_rows = arena_take(memory, packed_bytes, CACHE_LINE_BYTES);
    if (above)
        *above = (gpu_tier){.card = self->device->gpu,
                            .tiles = tiles,
                            .slots = slots,
                            .pinned = pinned,
                            .packed_rows = packed_rows,
                            .packed_bytes = packed_bytes};
}

static void keep_on_card(store *self, tile *piece, int64_t bytes) {
    *copy_of(self, piece) =
        (gpu_tile){.memory = arena_take(&self->above->memory, bytes, IO_ALIGNMENT),
                   .changed_row = UNCHANGED,
                   .resident = true,
                   .current = {!piece->filled_rows, !piece->filled_rows}};
}

static void place_kind(store *self, tensor_set set, const plan *chosen, state_kind kind,
                       slot *slots) {
    gpu_tier *above = self->above;
    above->pools[kind] =
        slot_pool_carve(&above->memory, slots, set, kind, chosen->gpu.states[kind].slots,
                        round_down(chosen->demand.states[kind].tile_bytes, IO_ALIGNMENT));
    // The optimizer's three kinds fill from the front, so that they keep the same tiles.
    bool spread = state_kinds[kind].role != ROLE_OPTIMIZER;
    int64_t room_bytes = chosen->gpu.states[kind].resident_bytes;
    for (int order = 0; order < RESIDE_LAST; order++)
        room_bytes = choose_resident(self, set, kind, order, spread, room_bytes, keep_on_card);
    choose_resident(self, set, kind, RESIDE_CACHED, false, room_bytes, keep_on_card);
}

bool gpu_tier_place(store *self, tensor_set set, const plan *chosen, osp_error *error) {
    gpu_tier *above = self->above;
    int64_t bytes = chosen->gpu.memory_bytes - above->card->own_bytes;
    above->memory = (arena){above->card->allocate(above->card, bytes, error), bytes, 0};
    if (!above->memory.base)
        return false;
    arena_take(&above->memory, chosen->demand.gpu_fixed_bytes - above->card->own_bytes, 1);
    for (int64_t i = 0; i < self->tile_count; i++)
        above->tiles[i].changed_row = UNCHANGED;
    slot *slots = above->slots;
    for (int kind = 0; kind < STATE_KINDS; slots += above->pools[kind++].count)
        place_kind(self, set, chosen, kind, slots);
    above->weights_stay_below = chosen->gpu.updates_on_host;
    above->may_pin = !chosen->demand.unpinned;
    self->gpu_usage.peak_bytes = max64(self->gpu_usage.peak_bytes, chosen->gpu.memory_bytes);
    return true;
}

void gpu_tier_unplace(store *self) {
    gpu_tier *above = self->above;
    if (above->memory.base)
        above->card->release(above->card, above->memory.base);
    gpu_tier_unpin(self);
    self->above = NULL;
}

bool gpu_tier_keeps(const store *self, const tile *piece) {
    return copy_of(self, piece)->resident &&
           !(piece->whole->kind == STATE_WEIGHTS && self->above->weights_stay_below);
}

bool gpu_tier_has_changed(const store *self, const tile *piece) {
    return copy_of(self, piece)->changed_row != UNCHANGED;
}

void gpu_tier_disown(store *self, const tile *piece) {
    copy_of(self, piece)->changed_row = UNCHANGED;
}

// A visit by the CPU brings a change down.
static void save_tile(void *context, int64_t index) {
    store *self = context;
    tile *piece = &self->tiles[index];
    if (!state_kinds[piece->whole->kind].lasting || !gpu_tier_has_changed(self, piece))
        return;
    store_enter_host(self);
    store_acquire(self, piece->whole, piece - piece->whole->tiles, ACCESS_REPLACE);
    store_release(self, piece->whole, piece - piece->whole->tiles);
    store_leave_host(self);
}

bool gpu_tier_save(store *self, osp_error *error) {
    return store_run(self, self->tile_count, save_tile, self, NULL, error);
}

bool store_map_workspace(store *self, arena *memory, osp_error *error) {
    if (!self->above)
        return arena_map(memory, memory->used_bytes, error);
    *memory = (arena){self->above->memory.base, memory->used_bytes, 0};
    return true;
}

void store_unmap_workspace(store *self, arena *memory) {
    if (!self->device->gpu)
        arena_unmap(memory);
}

tier store_tier(const store *self, const tensor *whole, int64_t index) {
    const tile *piece = &whole->tiles[index];
    if (self->above && copy_of(self, piece)->resident)
        return TIER_GPU;
    return is_resident(piece) ? TIER_RAM : TIER_DISK;
}

backend *store_enter_host(store *self) {
    self->on_host = true;
    return self->turn != TURN_RUN ? (backend *)&idle_backend : backend_on_host(self->device);
}

void store_leave_host(store *self) {
    self->on_host = false;
}

gpu_usage store_gpu_usage(const store *self) {
    return self->gpu_usage;
}
