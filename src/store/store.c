// The store's lifetime, its spill files, and carrying out a plan's placement.
#include "base/path.h"
#include "base/sizes.h"
#include "store/gpu_tier.h"

#include <assert.h>
#include <stdlib.h>

#define ROW_BUFFER_BYTES (512 * KIB)

tensor tensor_in_file(io_file *file, int64_t offset, dtype type, int64_t rows, int64_t columns) {
    return (tensor){.type = type,
                    .rows = rows,
                    .columns = columns,
                    .stride_bytes = columns * dtype_bytes(type),
                    .file = file,
                    .offset = offset,
                    .written = true};
}

store *store_open(io_queue *io, backend *device, const char *folder, osp_error *error) {
    store *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->folder = folder;
    self->io = io;
    self->device = device;
    return self;
}

void store_close(store *self) {
    if (!self)
        return;
    store_unplace(self);
    for (int kind = 0; kind < STATE_KINDS; kind++)
        store_forget(self, kind);
    free(self);
}

double store_waited_seconds(const store *self) {
    return self->waited_seconds;
}

int64_t store_moved_bytes(const store *self, state_kind kind) {
    return self->moved_bytes[kind];
}

static tensor at_end_of_spill(const store *self, state_kind kind, dtype type, int64_t rows,
                              int64_t columns) {
    return (tensor){.kind = kind,
                    .type = type,
                    .rows = rows,
                    .columns = columns,
                    .stride_bytes =
                        round_up(columns * dtype_bytes(type), IO_ALIGNMENT / TILE_ROW_UNIT),
                    .spilled = true,
                    .offset = self->lanes[kind].spill_bytes};
}

tensor store_new_tensor(store *self, state_kind kind, dtype type, int64_t rows, int64_t columns) {
    tensor result = at_end_of_spill(self, kind, type, rows, columns);
    self->lanes[kind].spill_bytes += round_up(rows * result.stride_bytes, IO_ALIGNMENT);
    return result;
}

tensor store_new_shard(store *self, state_kind kind, dtype type, int64_t rows, int64_t columns,
                       int64_t tile_rows, int rank, int ranks) {
    tensor result = at_end_of_spill(self, kind, type, rows, columns);
    result.tile_rows = tile_rows;
    result.shard = (shard){rank, ranks, .packed = true};
    int64_t last = tensor_tiles(&result) - 1;
    self->lanes[kind].spill_bytes +=
        last * packed_tile_bytes(&result) +
        round_up(tensor_held(&result, last).count * result.stride_bytes, IO_ALIGNMENT);
    return result;
}

void store_forget(store *self, state_kind kind) {
    assert(!self->tiles);
    if (self->lanes[kind].spill)
        io_file_close(self->lanes[kind].spill);
    self->lanes[kind] = (lane){0};
}

void store_take_back(store *self, const tensor *first) {
    self->lanes[first->kind].spill_bytes = first->offset;
}

static bool reserve_spill(store *self, state_kind kind, osp_error *error) {
    lane *home = &self->lanes[kind];
    if (!home->spill_bytes)
        return true;
    if (!home->spill && !(home->spill = io_file_open_spill(self->io, self->folder, error)))
        return false;
    if (!io_file_reserve(home->spill, home->spill_bytes, error))
        return false;
    home->reserved_bytes = home->spill_bytes;
    return true;
}

int64_t store_disk_bytes(const store *self) {
    int64_t bytes = 0;
    for (int kind = 0; kind < STATE_KINDS; kind++)
        bytes += self->lanes[kind].reserved_bytes;
    return bytes;
}

// Of memory. A tile of a model file, or a rank's rows of a tile, may start anywhere in a disk
// block.
static int64_t tile_bytes(const tensor *whole, int64_t index) {
    bool aligned = whole->shard.ranks ? whole->shard.packed : whole->spilled;
    int64_t rows = max64(tensor_held(whole, index).count, 1);
    return round_up(rows * whole->stride_bytes, IO_ALIGNMENT) + (aligned ? 0 : IO_ALIGNMENT);
}

static int64_t all_tile_bytes(const tensor *whole) {
    int64_t last = tensor_tiles(whole) - 1;
    return last * tile_bytes(whole, 0) + tile_bytes(whole, last);
}

static void carve_tables(store *self, arena *memory, tensor_set set) {
    self->tile_count = 0;
    self->row_buffer_bytes = ROW_BUFFER_BYTES;
    for (int64_t i = 0; i < set.count; i++) {
        self->tile_count += tensor_tiles(set.tensors[i]);
        self->row_buffer_bytes = max64(self->row_buffer_bytes, 2 * set.tensors[i]->stride_bytes);
    }
    self->stage_visits = 3 * self->tile_count + set.extra_visits;
    self->visit_capacity = 2 * self->stage_visits + VISITS_AHEAD;
    self->tiles = ARENA_ARRAY(memory, tile, self->tile_count);
    self->visits = ARENA_ARRAY(memory, visit, self->visit_capacity);
    self->row_buffer = arena_take(memory, self->row_buffer_bytes, IO_ALIGNMENT);
    // No kind has use for more slots than there are tiles.
    slot *slots = ARENA_ARRAY(memory, slot, self->tile_count);
    self->lanes[0].slots = slots;
    if (self->device->gpu)
        gpu_tier_carve(self, memory);
    arena_take(memory, 0, IO_ALIGNMENT);
}

void store_measure(const store *self, tensor_set set, demand *sizes) {
    for (int64_t i = 0; i < set.count; i++) {
        const tensor *whole = set.tensors[i];
        state_demand *state = &sizes->states[whole->kind];
        state->tile_bytes = max64(state->tile_bytes, tile_bytes(whole, 0));
        state->spill_bytes = self->lanes[whole->kind].spill_bytes;
        state->passing |= whole->residence == RESIDE_NEVER;
        state->bytes += whole->residence == RESIDE_NEVER ? 0 : all_tile_bytes(whole);
        state->idle_bytes += whole->residence == RESIDE_LAST ? all_tile_bytes(whole) : 0;
    }
    store counted = {.device = self->device};
    arena tables = {0};
    carve_tables(&counted, &tables, set);
    sizes->fixed_bytes += tables.used_bytes;
}

// Of memory that it could yet be given.
static int64_t wanted_bytes(const store *self, const tensor *whole, int64_t index) {
    return self->above && gpu_tier_keeps(self, &whole->tiles[index]) ? 0 : tile_bytes(whole, index);
}

int64_t choose_resident(store *self, tensor_set set, state_kind kind, residence order,
                        bool may_spread, int64_t room_bytes, tile_keeper *keep) {
    int64_t total = 0, seen = 0, taken = 0;
    for (int64_t i = 0; i < set.count; i++) {
        const tensor *whole = set.tensors[i];
        for (int64_t j = 0;
             whole->kind == kind && whole->residence == order && j < tensor_tiles(whole); j++)
            total += wanted_bytes(self, whole, j);
    }
    bool spread = may_spread && order == RESIDE_SPREAD && room_bytes < total;
    for (int64_t i = 0; i < set.count; i++) {
        tensor *whole = set.tensors[i];
        for (int64_t j = 0;
             whole->kind == kind && whole->residence == order && j < tensor_tiles(whole); j++) {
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

bool store_place(store *self, tensor_set set, const plan *chosen, osp_error *error) {
    assert(!self->tiles);
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const state_demand *state = &chosen->demand.states[kind];
        if (chosen->states[kind].resident_bytes < state->bytes && !reserve_spill(self, kind, error))
            return false;
    }
    arena tables = {0};
    carve_tables(self, &tables, set);
    if (!arena_map(&self->memory,
                   tables.used_bytes + chosen->memory_bytes - chosen->demand.fixed_bytes, error))
        return false;
    carve_tables(self, &self->memory, set);

    tile *next_tile = self->tiles;
    int64_t tiles_of_kind[STATE_KINDS] = {0};
    for (int64_t i = 0; i < set.count; i++) {
        tensor *whole = set.tensors[i];
        whole->tiles = next_tile;
        tiles_of_kind[whole->kind] += tensor_tiles(whole);
        for (int64_t index = 0; index < tensor_tiles(whole); index++) {
            int64_t filled = whole->written ? tensor_held(whole, index).count : 0;
            *next_tile++ = (tile){.whole = whole,
                                  .slot = -1,
                                  .filled_rows = (int32_t)filled,
                                  .changed_row = UNCHANGED};
        }
    }
    if (self->above && !gpu_tier_place(self, set, chosen, error))
        return false;
    slot *next_slot = self->lanes[0].slots;
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        lane *each = &self->lanes[kind];
        each->slots = next_slot;
        each->slot_count = min64(chosen->states[kind].slots, tiles_of_kind[kind]);
        each->slot_bytes = chosen->demand.states[kind].tile_bytes;
        each->slot_memory =
            arena_take(&self->memory, each->slot_count * each->slot_bytes, IO_ALIGNMENT);
        next_slot += each->slot_count;
        int64_t room_bytes = chosen->states[kind].resident_bytes;
        for (int order = 0; order < RESIDE_NEVER; order++)
            room_bytes = choose_resident(self, set, kind, order, true, room_bytes, keep_in_ram);
    }
    if (self->above)
        gpu_tier_pin(self);
    return true;
}

static bool outlives_placement(const store *self, const tile *piece) {
    return is_lasting(piece->whole->kind) &&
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
}
