// The store's state, and its invariants:
//
// 1. The schedule is a queue of visits, in the order in which they will be acquired. Each kind has
//    a cursor; its visits before the cursor have a claim on their tile, and those after have none.
// 2. A claimed tile has memory: its own if it is resident, else a slot. The claim ends on release.
// 3. Claims are made in order within a kind, so a visit waits only for earlier visits' slots, and
//    the plan's least_slots rules out deadlock.
// 4. A tile has at most one transfer in flight. Nobody sees a tile that is being read, or changes
//    one that is being written.
// 5. A streamed tile that is changed and unclaimed is being written. So the home of a tile that is
//    not loaded holds its value.
// 6. A slot changes tiles only when its tile is unclaimed, unchanged and not in flight.
//
// A tile that data chooses lies within one scheduled tile. If that is resident, it is used in
// place. Otherwise it gets a slot in its cache, where 2, 4, 5 and 6 hold for it too, and:
//
// 7. An unclaimed chosen tile holds what its scheduled tile does. A change to the chosen tile is
//    copied into the other, if that is loaded; a change to the scheduled tile evicts it.
// 8. Transfers of the same disk block are in flight together only if all are reads.
#pragma once

#include "backend/gpu.h"
#include "store/store.h"

enum {
    TRANSFERS = 48,
    READS_AHEAD = 24, // of those; the rest are kept for writes
    VISITS_AHEAD = 1024,
    UNCHANGED = INT32_MAX,
};

// The smallest budget has one of these for every tile of every expert, so it is kept small.
typedef struct tile {
    tensor *whole;
    char *memory;
    int32_t slot; // -1 if it has none
    int32_t claims;
    int32_t first_row; // in the tensor
    int32_t filled_rows;
    int32_t changed_row; // the first that differs from its home, or UNCHANGED
    uint8_t transfer;    // one more than the index of the one in flight; 0 if none is
    bool loaded;         // `memory` holds its value, or is being read into
    bool consumed;
} tile;

typedef struct transfer {
    io_request request;
    io_request scales; // of no bytes if the tile has none
    tile *tile;        // NULL when free
    int64_t serial;
} transfer;

typedef struct {
    tile *tile;
    int64_t used_at;
} slot;
_Static_assert(sizeof(slot) <= SLOT_RECORD_BYTES, "the plan counts a slot");

typedef struct {
    io_file *file;
    int64_t bytes, reserved_bytes;
} spill_file;

// The slots that one kind's scheduled tiles stream through.
typedef struct {
    slot *slots;
    char *memory;
    int64_t count, slot_bytes;
    int64_t resident_bytes; // of the kind's resident tiles in RAM, which follow its slots
} slot_pool;

typedef struct {
    struct cache_entry *first;
    int64_t slots;
} cache_group;

typedef struct {
    struct cache_entry *entries, **buckets; // one of each for a slot
    char *memory;
    int64_t slots, slot_bytes;
    int64_t used_slots;          // the others have never held a tile
    struct cache_entry *emptied; // a list of those that no longer do
    cache_group *groups;
    int64_t group_count;
    float use_weight; // of a use now; it grows, so that earlier ones need not shrink
    double share;     // as store_cache_share
} tile_cache;

typedef struct {
    uint32_t tile : 30;
    uint32_t access : 2;
} visit;

struct store {
    io_queue *io;
    backend *device;
    const char *folder;
    spill_file spills[STATE_KINDS];
    osp_error failure;
    double waited_seconds;
    int64_t moved_bytes[STATE_KINDS];
    cache_usage cache_usage[STATE_KINDS];

    arena memory;
    tile *tiles;
    int64_t tile_count;
    slot *slots;
    slot_pool pools[STATE_KINDS];
    tile_cache caches[STATE_KINDS];

    visit *visits; // a ring
    int64_t visit_capacity;
    int64_t next_visit, visit_count; // counted from the start of the run
    int64_t cursors[STATE_KINDS];
    turn turn;

    transfer transfers[TRANSFERS];
    int reads_in_flight, transfers_in_flight;
    int64_t clock;

    struct gpu_tier *above; // NULL unless placed on a GPU
    bool on_host;
    gpu_usage gpu_usage;
};

static inline transfer *transfer_of(store *self, const tile *piece) {
    return &self->transfers[piece->transfer - 1];
}

static inline bool transfer_is_done(const transfer *moving) {
    return io_is_done(&moving->request) && (!moving->scales.bytes || io_is_done(&moving->scales));
}

static inline bool has_arrived(store *self, const tile *piece) {
    return piece->loaded && (!piece->transfer || transfer_is_done(transfer_of(self, piece)));
}

static inline matrix tile_codes(const tile *piece, void *data, int64_t rows) {
    return tensor_codes(piece->whole, piece->first_row, data, rows);
}

static inline bool has_failed(const store *self) {
    return self->failure.status != OSP_OK;
}

// Of a row among those that its tile holds.
static inline int64_t row_in_tile(const tensor *whole, int64_t row) {
    int64_t index = tensor_tile_at(whole, row);
    return row - tensor_first_row(whole, index) - tensor_held(whole, index).first;
}

// The kind whose memory holds the tensor's tiles.
static inline state_kind placed_kind(const tensor *whole) {
    return whole->residence == RESIDE_CACHED ? whole->chosen.cache : whole->kind;
}

// From one section of a spilled tensor to the next.
static inline int64_t spilled_section_bytes(const tensor *whole) {
    return round_up(tensor_section_rows(whole) * whole->stride_bytes, IO_ALIGNMENT);
}

// From one tile of a packed shard to the next.
static inline int64_t packed_tile_bytes(const tensor *whole) {
    return round_up(tensor_held(whole, 0).count * whole->stride_bytes, IO_ALIGNMENT);
}

// Whether each scheduled tile starts at a disk block. A model file's, or a rank's rows, may not.
static inline bool tensor_is_aligned(const tensor *whole) {
    return whole->shard.ranks ? whole->shard.packed : whole->spilled;
}

static inline bool is_resident(const tile *piece) {
    return piece->memory && piece->slot < 0;
}

// ---- store.c

// Makes the kind's spill file, with room for all its tensors.
bool reserve_spill(store *self, state_kind kind, osp_error *error);

// ---- cache.c

// Gives each cache the size of its largest tile.
void cache_measure(tensor_set set, demand *sizes);
// Without a plan, it counts only what does not depend on the number of slots.
void cache_carve(tile_cache *self, state_kind kind, arena *memory, tensor_set set,
                 const plan *chosen);
// Invariant 7.
void cache_forget(store *self, const tile *changed);
// After each run.
void cache_age(tile_cache *self);

// ---- placement.c, schedule.c, rows.c: RAM and disk, as a GPU's tier uses them

// Up to `count` slots for the set's tiles of one kind, with their table at `slots`.
slot_pool slot_pool_carve(arena *memory, slot *slots, tensor_set set, state_kind kind,
                          int64_t count, int64_t slot_bytes);
typedef void tile_keeper(store *self, tile *piece, int64_t bytes);
// Gives `room_bytes` to the tiles of one kind and residence, and returns what is left.
int64_t choose_resident(store *self, tensor_set set, state_kind kind, residence order,
                        bool may_spread, int64_t room_bytes, tile_keeper *keep);
matrix acquire_in_ram(store *self, tensor *whole, int64_t index, tile_access access, int64_t kept,
                      int64_t filled);
void release_in_ram(store *self, tile *piece);
void move_rows(store *self, tensor *whole, const int32_t *rows, matrix other, bool write);

// ---- landing.c

// The memory for so many rows and their scales. `aligned` says that they start at a disk block.
int64_t landing_bytes(const tensor *whole, int64_t rows, bool aligned);
// Where a tile's rows start in its memory, which begins with the disk block that holds them.
char *tile_data(const tile *piece);
// Its scales, if its memory were at `memory`. They lie alike in RAM and on a GPU.
matrix tile_scales(const tile *piece, char *memory);
// Its filled rows, in RAM.
weight_view tile_view(const tile *piece);
// For the disk blocks that hold its filled rows from `first_row` on. A spill file is left out.
io_request tile_request(const tile *piece, int64_t first_row);
io_request tile_scales_request(const tile *piece);
// Once both have been read: puts what they brought where tile_view has it.
void tile_settle(const tile *piece);

// ---- transfer.c ----

// Reads the filled rows into a tile that has memory.
void start_read(store *self, tile *piece);
void start_write(store *self, tile *piece);
// Invariant 5.
void write_behind(store *self, tile *piece);
void wait_for_tile(store *self, tile *piece);
// Lets a write go on, since the caller only looks.
void wait_for_read(store *self, tile *piece);
void wait_for_oldest(store *self);
void wait_for_all(store *self);
void collect_finished(store *self);
