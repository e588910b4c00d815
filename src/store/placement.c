// Carrying out a plan: which tiles are resident, and the slots of the others.
#include "store/gpu_tier.h"

#include <assert.h>

// Of memory, which holds whole disk blocks.
static int64_t tile_bytes(const tensor *whole, int64_t index) {
    return landing_bytes(whole, max64(tensor_held(whole, index).count, 1),
                         tensor_is_aligned(whole));
}

// Of the tiles [first, last] of one section.
static int64_t section_bytes(const tensor *whole, int64_t first, int64_t last) {
    return (last - first) * tile_bytes(whole, first) + tile_bytes(whole, last);
}

static int64_t all_tile_bytes(const tensor *whole) {
    const int64_t full = tensor_sections(whole) - 1, each = tensor_section_tiles(whole);
    return full * section_bytes(whole, 0, each - 1) +
           section_bytes(whole, full * each, tensor_tiles(whole) - 1);
}

static int64_t planned_slots(const plan *chosen) {
    int64_t slots = 0;
    for (int kind = 0; kind < STATE_KINDS; kind++)
        slots += chosen->states[kind].slots;
    return slots;
}

// Without a plan, it counts the fixed bytes.
static void carve_tables(store *self, arena *memory, tensor_set set, const plan *chosen) {
    int64_t scheduled = self->tile_count = 0;
    for (int64_t i = 0; i < set.count; i++) {
        self->tile_count += tensor_tiles(set.tensors[i]);
        scheduled += set.tensors[i]->residence == RESIDE_CACHED ? 0 : tensor_tiles(set.tensors[i]);
    }
    int64_t stage_visits = set.stage_visits ? set.stage_visits : 3 * scheduled;
    self->visit_capacity = 2 * stage_visits + VISITS_AHEAD;
    self->tiles = ARENA_ARRAY(memory, tile, self->tile_count);
    self->visits = ARENA_ARRAY(memory, visit, self->visit_capacity);
    // The plan pays for these records, which may push what follows on to the next disk block.
    self->slots = ARENA_ARRAY(
        memory, slot, chosen ? planned_slots(chosen) : IO_ALIGNMENT / (int64_t)sizeof(slot));
    if (self->device->gpu)
        gpu_tier_carve(self, memory, set);
    for (int kind = 0; kind < STATE_KINDS; kind++)
        if (state_kinds[kind].role == ROLE_CACHE)
            cache_carve(&self->caches[kind], kind, memory, set, chosen);
    arena_take(memory, 0, IO_ALIGNMENT);
}

void store_measure(const store *self, tensor_set set, demand *sizes) {
    for (int64_t i = 0; i < set.count; i++) {
        const tensor *whole = set.tensors[i];
        state_demand *state = &sizes->states[whole->kind];
        if (whole->residence == RESIDE_CACHED)
            continue;
        state->tile_bytes = max64(state->tile_bytes, tile_bytes(whole, 0));
        state->spill_bytes = self->spills[whole->kind].bytes;
        state->passing |= whole->residence == RESIDE_NEVER;
        state->bytes += whole->residence == RESIDE_NEVER ? 0 : all_tile_bytes(whole);
        state->idle_bytes += whole->residence == RESIDE_LAST ? all_tile_bytes(whole) : 0;
    }
    cache_measure(set, sizes);
    store counted = {.device = self->device};
    arena tables = {0};
    carve_tables(&counted, &tables, set, NULL);
    sizes->fixed_bytes += tables.used_bytes;
}

// Of memory that it could yet be given.
static int64_t wanted_bytes(const store *self, const tensor *whole, int64_t index) {
    return self->above && gpu_tier_keeps(self, &whole->tiles[index]) ? 0 : tile_bytes(whole, index);
}

// The first tile of every tensor, then the second of each, and so on.
static int64_t keep_fronts(store *self, tensor_set set, state_kind kind, int64_t room_bytes,
                           tile_keeper *keep) {
    for (int64_t index = 0, tiles = 1; index < tiles; index++) {
        for (int64_t i = 0; i < set.count; i++) {
            tensor *whole = set.tensors[i];
            if (whole->kind != kind || whole->residence != RESIDE_FRONT ||
                index >= tensor_tiles(whole))
                continue;
            tiles = max64(tiles, tensor_tiles(whole));
            int64_t bytes = wanted_bytes(self, whole, index);
            if (bytes > room_bytes)
                return room_bytes;
            if (bytes)
                keep(self, &whole->tiles[index], bytes);
            room_bytes -= bytes;
        }
    }
    return room_bytes;
}

// How many tiles a tensor has, if it is of that kind and residence.
static int64_t tiles_in_turn(const tensor *whole, state_kind kind, residence order) {
    return placed_kind(whole) == kind && whole->residence == order ? tensor_tiles(whole) : 0;
}

int64_t choose_resident(store *self, tensor_set set, state_kind kind, residence order,
                        bool may_spread, int64_t room_bytes, tile_keeper *keep) {
    if (order == RESIDE_FRONT)
        return keep_fronts(self, set, kind, room_bytes, keep);
    int64_t total = 0, seen = 0, taken = 0;
    for (int64_t i = 0; i < set.count; i++)
        for (int64_t j = 0; j < tiles_in_turn(set.tensors[i], kind, order); j++)
            total += wanted_bytes(self, set.tensors[i], j);
    bool spread = may_spread && order == RESIDE_SPREAD && room_bytes < total;
    for (int64_t i = 0; i < set.count; i++) {
        tensor *whole = set.tensors[i];
        for (int64_t j = 0; j < tiles_in_turn(whole, kind, order); j++) {
            int64_t bytes = wanted_bytes(self, whole, j);
            seen += bytes;
            double due = spread ? (double)seen / (double)total : 1;
            if (bytes && (double)(taken + bytes) <= due * (double)room_bytes) {
                keep(self, &whole->tiles[j], bytes);
                taken += bytes;
            }
        }
    }
    return room_bytes - taken;
}

static void keep_in_ram(store *self, tile *piece, int64_t bytes) {
    piece->memory = arena_take(&self->memory, bytes, IO_ALIGNMENT);
}

static void list_tiles(store *self, tensor_set set) {
    tile *next = self->tiles;
    for (int64_t i = 0; i < set.count; i++) {
        tensor *whole = set.tensors[i];
        whole->tiles = next;
        for (int64_t index = 0; index < tensor_tiles(whole); index++) {
            portion held = tensor_held(whole, index);
            *next++ = (tile){.whole = whole,
                             .slot = -1,
                             .first_row = (int32_t)(tensor_first_row(whole, index) + held.first),
                             .filled_rows = whole->written ? (int32_t)held.count : 0,
                             .changed_row = UNCHANGED};
        }
    }
}

slot_pool slot_pool_carve(arena *memory, slot *slots, tensor_set set, state_kind kind,
                          int64_t count, int64_t slot_bytes) {
    int64_t tiles = 0;
    for (int64_t i = 0; i < set.count; i++)
        tiles += placed_kind(set.tensors[i]) == kind ? tensor_tiles(set.tensors[i]) : 0;
    count = min64(count, tiles);
    return (slot_pool){slots, arena_take(memory, count * slot_bytes, IO_ALIGNMENT), count,
                       .slot_bytes = slot_bytes};
}

bool store_place(store *self, tensor_set set, const plan *chosen, osp_error *error) {
    assert(!self->tiles);
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const state_demand *state = &chosen->demand.states[kind];
        if (chosen->states[kind].resident_bytes < state->bytes && !reserve_spill(self, kind, error))
            return false;
    }
    arena tables = {0};
    carve_tables(self, &tables, set, NULL);
    if (!arena_map(&self->memory,
                   tables.used_bytes + chosen->memory_bytes - chosen->demand.fixed_bytes, error))
        return false;
    carve_tables(self, &self->memory, set, chosen);
    list_tiles(self, set);
    if (self->above && !gpu_tier_place(self, set, chosen, error))
        return false;
    slot *slots = self->slots;
    for (int kind = 0; kind < STATE_KINDS; slots += self->pools[kind++].count) {
        if (state_kinds[kind].role == ROLE_CACHE)
            continue;
        self->pools[kind] =
            slot_pool_carve(&self->memory, slots, set, kind, chosen->states[kind].slots,
                            chosen->demand.states[kind].tile_bytes);
        const int64_t start = self->memory.used_bytes;
        int64_t room_bytes = chosen->states[kind].resident_bytes;
        for (int order = 0; order < RESIDE_NEVER; order++)
            room_bytes = choose_resident(self, set, kind, order, true, room_bytes, keep_in_ram);
        self->pools[kind].resident_bytes = self->memory.used_bytes - start;
    }
    assert(slots <= self->slots + planned_slots(chosen));
    if (self->above)
        gpu_tier_pin(self);
    return true;
}

static bool outlives_placement(const store *self, const tile *piece) {
    return state_kinds[piece->whole->kind].lasting &&
           (piece->changed_row != UNCHANGED || (self->above && gpu_tier_has_changed(self, piece)));
}

void store_disown(store *self, state_kind kind) {
    for (tile *piece = self->tiles; piece < self->tiles + self->tile_count; piece++) {
        if (piece->whole->kind != kind)
            continue;
        piece->changed_row = UNCHANGED;
        if (self->above)
            gpu_tier_disown(self, piece);
    }
}

bool store_save(store *self, osp_error *error) {
    // Room first: a full disk then loses nothing, and the job can go on as it was placed.
    bool reserved[STATE_KINDS] = {0};
    for (int64_t i = 0; i < self->tile_count; i++) {
        state_kind kind = self->tiles[i].whole->kind;
        if (outlives_placement(self, &self->tiles[i]) && !reserved[kind] &&
            !(reserved[kind] = reserve_spill(self, kind, error)))
            return false;
    }
    if (self->above && !gpu_tier_save(self, error))
        return false;
    for (int64_t i = 0; i < self->tile_count; i++)
        if (outlives_placement(self, &self->tiles[i]))
            start_write(self, &self->tiles[i]);
    wait_for_all(self);
    if (has_failed(self))
        *error = self->failure;
    return !has_failed(self);
}

void store_unplace(store *self) {
    wait_for_all(self);
    if (self->above)
        gpu_tier_unplace(self);
    for (int64_t i = 0; self->tiles && i < self->tile_count; i++)
        self->tiles[i].whole->tiles = NULL;
    arena_unmap(&self->memory);
    self->tiles = NULL;
    self->tile_count = 0;
    memset(self->caches, 0, sizeof self->caches);
}
