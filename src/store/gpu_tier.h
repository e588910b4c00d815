// A GPU's memory, as the tier above RAM. To the rest of the store it is one more user of tiles.
//
// A visit only queues its copies and never waits for them, so the host runs ahead of the card, and
// a tile is on its way as soon as the slot's last user is done. Invariants:
//
// 1. A tile is resident on the card, or passes through one of its kind's slots there.
// 2. A passing tile's value is below: a change is sent down when the tile is released. Its copy
//    stays good, and spares the next upload, until the slot is taken.
// 3. A resident tile is fetched from below once, and again only after the CPU has changed it. A
//    change made on the card stays there until the CPU asks for the tile, or it is saved.
// 4. Whether a visit needs the tier below follows from earlier visits alone, so its rehearsal
//    decides alike.
// 5. While a copy uses a slot in RAM, its tile keeps one more claim.
// 6. Ops on a tile follow its copies, and copies follow the ops on that memory. A resident tile
//    seldom moves in the run that used it, so those ops get a mark only then.
#pragma once

#include "store/internal.h"

// Adds the tier's tables to those that `memory` holds or counts.
void gpu_tier_carve(store *self, arena *memory, tensor_set set);
// After the tiles are listed, and before any gets RAM.
bool gpu_tier_place(store *self, tensor_set set, const plan *chosen, osp_error *error);
// After they have it.
void gpu_tier_pin(store *self);
void gpu_tier_unplace(store *self);
// Whether a tile needs no RAM of its own.
bool gpu_tier_keeps(const store *self, const tile *piece);
bool gpu_tier_has_changed(const store *self, const tile *piece);
void gpu_tier_disown(store *self, const tile *piece);
// Sends the changed tiles that outlive the placement down.
bool gpu_tier_save(store *self, osp_error *error);

matrix gpu_tier_acquire(store *self, tensor *whole, int64_t index, tile_access access, int64_t kept,
                        int64_t filled);
void gpu_tier_release(store *self, tensor *whole, int64_t index);
// For a tile of a RESIDE_CACHED tensor. `below` is its value in RAM, unless the card has it.
bool gpu_tier_has_chosen(const store *self, const tile *piece);
weight_view gpu_tier_acquire_chosen(store *self, tile *piece, weight_view below);
int64_t gpu_tier_hold_limit(const store *self, state_kind kind);
// Waits for the oldest copy that uses one of a kind's slots in RAM. False if there is none.
bool gpu_tier_give_back(store *self, state_kind kind);
// Makes a failure of the card the store's.
void gpu_tier_check(store *self);
// Waits for all queues, and forgets rehearsals of stages that did not run.
void gpu_tier_end_run(store *self);
void gpu_tier_move_rows(store *self, tensor *whole, const int32_t *rows, matrix other, bool write);

// ---- Shared by the tier's own files

enum { LOANS = 256 };
enum { UNMARKED = -1 }; // a tile's `used`: ops of this run have used it, and no mark says when

typedef struct {
    char *memory;
    gpu_mark used, uploaded, downloaded;
    int32_t holds, holds_below;
    int32_t changed_row; // the first that differs from below, or UNCHANGED
    bool resident;
    bool current[TURNS]; // `memory` has its value, or will before any later op
} gpu_tile;

// Invariant 5.
typedef struct {
    tile *tile;
    gpu_mark until;
} loan;

typedef struct gpu_tier {
    gpu *card;
    arena memory;
    bool may_pin, weights_stay_below;
    arena *pinned; // runs of the store's RAM
    int64_t pinned_count;
    char *packed_rows; // chosen rows on their way, side by side
    int64_t packed_bytes;
    slot *slots;
    slot_pool pools[STATE_KINDS];
    gpu_tile *tiles;   // beside the store's
    loan loans[LOANS]; // oldest first
    int loan_count;
    int64_t chosen_uploads; // which take their cache's slots in turn
} gpu_tier;

void gpu_tier_unpin(store *self);

static inline gpu_tile *copy_of(const store *self, const tile *piece) {
    return &self->above->tiles[piece - self->tiles];
}
