// Rehearsing stages, reading ahead of them, and handing out their tiles.
#include "base/sizes.h"
#include "store/gpu_tier.h"

#include <assert.h>

static visit *visit_at(const store *self, int64_t position) {
    return &self->visits[position % self->visit_capacity];
}

static void leave_slot(slot_pool *pool, tile *piece) {
    pool->slots[piece->slot] = (slot){0};
    piece->slot = -1;
    piece->memory = NULL;
    piece->loaded = false;
}

// The least recently claimed slot that invariant 6 allows.
static bool take_slot(slot_pool *pool, tile *piece) {
    slot *best = NULL;
    for (slot *each = pool->slots; each < pool->slots + pool->count; each++) {
        bool busy = each->tile && (each->tile->claims || each->tile->transfer);
        if (!busy && (!best || each->used_at < best->used_at))
            best = each;
    }
    if (!best)
        return false;
    if (best->tile)
        leave_slot(pool, best->tile);
    best->tile = piece;
    piece->slot = (int32_t)(best - pool->slots);
    piece->memory = pool->memory + piece->slot * pool->slot_bytes;
    return true;
}

static bool claim(store *self, state_kind kind) {
    slot_pool *pool = &self->pools[kind];
    visit next = *visit_at(self, self->cursors[kind]);
    tile *piece = &self->tiles[next.tile];
    // An earlier claim leaves the value in memory for this one.
    bool must_read = !piece->loaded && !piece->claims && next.access != ACCESS_REPLACE;
    if (must_read &&
        (self->reads_in_flight >= READS_AHEAD || self->transfers_in_flight == TRANSFERS))
        return false;
    if (!piece->memory && !take_slot(pool, piece))
        return false;
    if (must_read)
        start_read(self, piece);
    if (piece->slot >= 0)
        pool->slots[piece->slot].used_at = ++self->clock;
    piece->claims++;
    self->cursors[kind]++;
    return true;
}

static bool seek_next_visit(store *self, state_kind kind) {
    int64_t *cursor = &self->cursors[kind];
    *cursor = max64(*cursor, self->next_visit);
    while (*cursor < self->visit_count &&
           self->tiles[visit_at(self, *cursor)->tile].whole->kind != kind)
        ++*cursor;
    return *cursor < self->visit_count;
}

// Claims the visits that can be claimed, soonest first.
static void read_ahead(store *self) {
    bool stuck[STATE_KINDS] = {0};
    collect_finished(self);
    for (;;) {
        int soonest = -1;
        for (int kind = 0; kind < STATE_KINDS; kind++) {
            stuck[kind] = stuck[kind] || !seek_next_visit(self, kind);
            if (!stuck[kind] && (soonest < 0 || self->cursors[kind] < self->cursors[soonest]))
                soonest = kind;
        }
        if (soonest < 0)
            return;
        stuck[soonest] = !claim(self, soonest);
    }
}

matrix acquire_in_ram(store *self, tensor *whole, int64_t index, tile_access access, int64_t kept,
                      int64_t filled) {
    assert(whole->tiles && index < tensor_tiles(whole));
    tile *piece = &whole->tiles[index];
    matrix view = tile_codes(piece, self->memory.base, filled);
    if (self->turn != TURN_RUN) {
        assert(self->visit_count - self->next_visit < self->visit_capacity);
        *visit_at(self, self->visit_count++) = (visit){(uint32_t)(piece - self->tiles), access};
        return view;
    }

    assert(self->next_visit < self->visit_count);
    visit expected = *visit_at(self, self->next_visit);
    assert(&self->tiles[expected.tile] == piece && expected.access == access);
    for (read_ahead(self); self->cursors[whole->kind] <= self->next_visit; read_ahead(self))
        if (!self->above || !gpu_tier_give_back(self, whole->kind))
            wait_for_oldest(self);
    self->next_visit++;
    (access == ACCESS_READ ? wait_for_read : wait_for_tile)(self, piece);
    if (access != ACCESS_READ && whole->chosen.rows)
        cache_forget(self, piece);

    piece->loaded = true;
    piece->consumed = access == ACCESS_CONSUME;
    if (access == ACCESS_UPDATE || access == ACCESS_REPLACE) {
        assert(whole->spilled);
        if (access == ACCESS_REPLACE || kept)
            piece->filled_rows = (int32_t)filled;
        piece->changed_row = (int32_t)min64(piece->changed_row, kept);
        whole->written = true;
    }
    view.data = tile_data(piece);
    return view;
}

static matrix acquire(store *self, tensor *whole, int64_t index, tile_access access, int64_t kept,
                      int64_t filled) {
    if (self->turn == TURN_SURVEY)
        return tile_codes(&whole->tiles[index], self->memory.base, filled);
    return (self->above ? gpu_tier_acquire : acquire_in_ram)(self, whole, index, access, kept,
                                                             filled);
}

matrix store_acquire(store *self, tensor *whole, int64_t index, tile_access access) {
    return acquire(self, whole, index, access, 0, tensor_held(whole, index).count);
}

weight_view store_acquire_weight(store *self, tensor *whole, int64_t index) {
    const tile *piece = &whole->tiles[index];
    const matrix codes = store_acquire(self, whole, index, ACCESS_READ);
    const bool in_ram = self->turn == TURN_RUN && (!self->above || self->on_host);
    return (weight_view){codes, tile_scales(piece, in_ram ? piece->memory : codes.data)};
}

matrix store_fill(store *self, tensor *whole, int64_t index, int64_t kept, int64_t filled) {
    return acquire(self, whole, index, kept ? ACCESS_UPDATE : ACCESS_REPLACE, kept, filled);
}

void release_in_ram(store *self, tile *piece) {
    assert(piece->claims > 0);
    piece->claims--;
    if (piece->consumed) {
        piece->filled_rows = 0;
        piece->changed_row = UNCHANGED;
        if (piece->slot >= 0 && !piece->claims)
            leave_slot(&self->pools[piece->whole->kind], piece);
    }
    write_behind(self, piece);
    read_ahead(self);
}

void store_release(store *self, tensor *whole, int64_t index) {
    if (self->turn != TURN_RUN)
        return;
    if (self->above)
        gpu_tier_release(self, whole, index);
    else
        release_in_ram(self, &whole->tiles[index]);
}

int64_t store_hold_limit(const store *self, state_kind kind) {
    int64_t slots = self->pools[kind].count;
    return min64(slots ? max64(slots / 3, 1) : INT64_MAX,
                 self->above ? gpu_tier_hold_limit(self, kind) : INT64_MAX);
}

bool store_has_arrived(store *self, const tensor *whole, int64_t index) {
    return has_arrived(self, &whole->tiles[index]);
}

// The next stage is always rehearsed before this one runs, so that a tile which both use is claimed
// again before it is released, and stays.
static bool wants_rehearsal(const store *self, int64_t stages_ahead) {
    int64_t queued = self->visit_count - self->next_visit;
    return stages_ahead < 2 || queued < VISITS_AHEAD;
}

// Withdraws the claims of stages that will not run.
static void abandon_schedule(store *self) {
    for (; self->next_visit < self->visit_count; self->next_visit++) {
        tile *piece = &self->tiles[visit_at(self, self->next_visit)->tile];
        if (self->next_visit < self->cursors[piece->whole->kind]) {
            piece->claims--;
            write_behind(self, piece);
        }
    }
}

static bool run(store *self, int64_t stages, store_stage *stage, void *context, bool through,
                const osp_observer *observer, osp_error *error) {
    bool going = true;
    for (int64_t index = 0, rehearsed = 0;
         index < stages && going && (through || !has_failed(self)); index++) {
        self->turn = TURN_REHEARSAL;
        while (rehearsed < stages && wants_rehearsal(self, rehearsed - index))
            stage(context, rehearsed++);
        self->turn = TURN_RUN;
        read_ahead(self);
        stage(context, index);
        if (self->above)
            gpu_tier_check(self);
        going = may_continue(observer, error);
    }
    if (self->above)
        gpu_tier_end_run(self);
    abandon_schedule(self);
    for (int kind = 0; kind < STATE_KINDS; kind++)
        cache_age(&self->caches[kind]);
    if (has_failed(self))
        *error = self->failure;
    return going && !has_failed(self);
}

bool store_run(store *self, int64_t stages, store_stage *stage, void *context,
               const osp_observer *observer, osp_error *error) {
    return run(self, stages, stage, context, false, observer, error);
}

bool store_run_through(store *self, int64_t stages, store_stage *stage, void *context,
                       osp_error *error) {
    return run(self, stages, stage, context, true, NULL, error);
}

void store_survey(store *self, int64_t stages, store_stage *stage, void *context) {
    self->turn = TURN_SURVEY;
    for (int64_t index = 0; index < stages; index++)
        stage(context, index);
    self->turn = TURN_RUN;
}

turn store_turn(const store *self) {
    return self->turn;
}

bool store_has_failed(const store *self) {
    return has_failed(self);
}

void store_fail(store *self, const osp_error *cause) {
    self->failure = *cause;
}
