// Tiles that data chooses, and the caches that keep them. The invariants are in internal.h.
//
// A tile that is not in its cache replaces the one that comes first by these rules, in order:
//
// 1. It is not among the tiles that are being asked for.
// 2. Its group holds more than an even share of the slots. A pass goes through the layers in a
//    circle, so without shares each layer would evict just what the next is about to ask for.
// 3. It is of the newcomer's group, or else of the nearest before that, which is needed last.
// 4. It has the fewest uses. A use counts half as much after HALF_LIFE_RUNS runs.
// 5. It was asked for longest ago.
#include "base/random.h"
#include "store/gpu_tier.h"

#include <assert.h>
#include <math.h>

#define HALF_LIFE_RUNS 8.0f
#define LARGEST_USE_WEIGHT 0x1p40f
enum { CHOSEN_READS = TRANSFERS - 8 };

typedef struct cache_entry {
    tile tile;                   // of no tensor while the slot is empty
    struct cache_entry *next;    // in its bucket, or among the emptied
    struct cache_entry *sibling; // the next in its group
    int64_t asked_at;
    float uses;
    bool expected; // it was read on a guess, and has not been used since
} cache_entry;

// ---- Placement

static bool is_served_by(const tensor *whole, state_kind kind) {
    return whole->chosen.rows && whole->chosen.cache == kind;
}

static bool fills_disk_blocks(const tensor *whole) {
    return tensor_is_aligned(whole) && whole->chosen.rows * whole->stride_bytes % IO_ALIGNMENT == 0;
}

// What a slot takes beside its tile: its entry and a bucket.
enum { SLOT_OVERHEAD_BYTES = sizeof(cache_entry) + sizeof(cache_entry *) };

void cache_measure(tensor_set set, demand *sizes) {
    for (int64_t i = 0; i < set.count; i++) {
        const tensor *whole = set.tensors[i];
        if (!whole->chosen.rows)
            continue;
        assert(state_kinds[whole->chosen.cache].role == ROLE_CACHE);
        state_demand *cache = &sizes->states[whole->chosen.cache];
        int64_t bytes = landing_bytes(whole, whole->chosen.rows, fills_disk_blocks(whole));
        cache->tile_bytes = max64(cache->tile_bytes, bytes + SLOT_OVERHEAD_BYTES);
        cache->passing = true;
    }
    for (int64_t i = 0; i < set.count; i++) {
        state_demand *cache = &sizes->states[placed_kind(set.tensors[i])];
        if (set.tensors[i]->residence == RESIDE_CACHED)
            cache->bytes += tensor_tiles(set.tensors[i]) * cache->tile_bytes;
    }
}

void cache_carve(tile_cache *self, state_kind kind, arena *memory, tensor_set set,
                 const plan *chosen) {
    *self = (tile_cache){.use_weight = 1};
    for (int64_t i = 0; i < set.count; i++)
        if (is_served_by(set.tensors[i], kind))
            self->group_count = max64(self->group_count, set.tensors[i]->chosen.group + 1);
    if (!self->group_count)
        return;
    if (chosen) {
        int64_t tile_bytes = chosen->demand.states[kind].tile_bytes;
        self->slots = chosen->states[kind].slots + chosen->states[kind].resident_bytes / tile_bytes;
        self->slot_bytes = tile_bytes - SLOT_OVERHEAD_BYTES;
        self->share = (double)chosen->states[kind].resident_bytes /
                      (double)max64(chosen->demand.states[kind].bytes, 1);
    }
    self->groups = ARENA_ARRAY(memory, cache_group, self->group_count);
    self->entries = ARENA_ARRAY(memory, cache_entry, self->slots);
    self->buckets = arena_take(memory, self->slots * (int64_t)sizeof(void *), sizeof(void *));
    // Counted without a plan, this leaves room for the alignment that any number of slots needs.
    self->memory =
        arena_take(memory, chosen ? self->slots * self->slot_bytes : IO_ALIGNMENT, IO_ALIGNMENT);
}

// ---- Finding a tile

static tile_cache *cache_of(store *self, const tensor *whole) {
    return &self->caches[whole->chosen.cache];
}

static tile *scheduled_tile(tile_choice choice) {
    return &choice.whole->tiles[tensor_tile_at(choice.whole, choice.row)];
}

static int32_t first_row_of(tile_choice choice) {
    return (int32_t)(choice.row -
                     row_in_tile(choice.whole, choice.row) % choice.whole->chosen.rows);
}

static int32_t rows_of(tile_choice choice) {
    const tensor *whole = choice.whole;
    int64_t left = tensor_held(whole, tensor_tile_at(whole, choice.row)).count -
                   row_in_tile(whole, first_row_of(choice));
    return (int32_t)min64(whole->chosen.rows, left);
}

// Some of a tensor's rows, in the memory of a tile that holds them.
static weight_view rows_in(const tile *holder, int64_t first_row, int64_t rows) {
    return weight_rows(tile_view(holder), first_row - holder->first_row, rows);
}

// A chosen tile's rows, from the memory of one tile to that of another.
static void copy_rows(const tile *to, const tile *from, const tile *chosen) {
    const weight_view copy = rows_in(to, chosen->first_row, chosen->filled_rows);
    const weight_view rows = rows_in(from, chosen->first_row, chosen->filled_rows);
    memcpy(copy.codes.data, rows.codes.data, (size_t)(rows.codes.rows * rows.codes.stride_bytes));
    if (copy.scales.data && rows.scales.data)
        memcpy(copy.scales.data, rows.scales.data,
               (size_t)(rows.scales.rows * rows.scales.stride_bytes));
}

static cache_entry **bucket_of(const store *self, const tile_cache *cache, const tensor *whole,
                               int32_t first_row) {
    uint64_t hash = random_derive((uint64_t)(whole->tiles - self->tiles), (uint64_t)first_row);
    return &cache->buckets[hash % (uint64_t)cache->slots];
}

static cache_entry *find(store *self, tile_choice choice) {
    int32_t first_row = first_row_of(choice);
    cache_entry *entry = *bucket_of(self, cache_of(self, choice.whole), choice.whole, first_row);
    while (entry && (entry->tile.whole != choice.whole || entry->tile.first_row != first_row))
        entry = entry->next;
    return entry;
}

// ---- Replacing one

static void evict(store *self, cache_entry *entry) {
    tile *piece = &entry->tile;
    tile_cache *cache = cache_of(self, piece->whole);
    assert(!piece->claims);
    wait_for_tile(self, piece);
    cache_entry **link = bucket_of(self, cache, piece->whole, piece->first_row);
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    cache_group *group = &cache->groups[piece->whole->chosen.group];
    for (link = &group->first; *link != entry;)
        link = &(*link)->sibling;
    *link = entry->sibling;
    group->slots--;
    *entry = (cache_entry){.next = cache->emptied};
    cache->emptied = entry;
}

// Rules 4 and 5, among the unclaimed tiles that were asked for before `since`.
static cache_entry *least_used(const cache_group *group, int64_t since) {
    cache_entry *least = NULL;
    for (cache_entry *each = group->first; each; each = each->sibling) {
        bool less = !least || (each->uses != least->uses ? each->uses < least->uses
                                                         : each->asked_at < least->asked_at);
        if (less && !each->tile.claims && each->asked_at < since)
            least = each;
    }
    return least;
}

// Rules 2 and 3. The newcomer counts to its group.
static cache_entry *choose_victim(const tile_cache *cache, int64_t own, int64_t since) {
    const int64_t count = cache->group_count;
    for (int64_t step = 0; step < 2 * count; step++) {
        const int64_t index = (own + 2 * count - step) % count;
        const bool has_more = (cache->groups[index].slots + (index == own)) * count > cache->slots;
        cache_entry *victim =
            has_more == (step < count) ? least_used(&cache->groups[index], since) : NULL;
        if (victim)
            return victim;
    }
    return NULL;
}

// NULL if every tile is claimed, or was asked for at `since` or later.
static cache_entry *take_slot(store *self, tile_choice choice, int64_t since) {
    tile_cache *cache = cache_of(self, choice.whole);
    if (!cache->emptied && cache->used_slots < cache->slots)
        return &cache->entries[cache->used_slots++];
    if (!cache->emptied) {
        cache_entry *victim = choose_victim(cache, choice.whole->chosen.group, since);
        if (!victim)
            return NULL;
        evict(self, victim);
    }
    cache_entry *entry = cache->emptied;
    cache->emptied = entry->next;
    return entry;
}

// Only a tile that is `needed` replaces another that is being asked for.
static cache_entry *admit(store *self, tile_choice choice, int64_t now, bool needed) {
    tile_cache *cache = cache_of(self, choice.whole);
    cache_group *group = &cache->groups[choice.whole->chosen.group];
    cache_entry *entry = take_slot(self, choice, now);
    if (!entry && !(needed && (entry = take_slot(self, choice, now + 1))))
        return NULL;
    int32_t index = (int32_t)(entry - cache->entries), first_row = first_row_of(choice);
    cache_entry **bucket = bucket_of(self, cache, choice.whole, first_row);
    *entry = (cache_entry){.tile = {.whole = choice.whole,
                                    .memory = cache->memory + index * cache->slot_bytes,
                                    .slot = index,
                                    .first_row = first_row,
                                    .filled_rows = rows_of(choice),
                                    .changed_row = UNCHANGED},
                           .next = *bucket,
                           .sibling = group->first,
                           .asked_at = now,
                           .expected = !needed};
    group->slots++;
    return *bucket = group->first = entry;
}

void cache_forget(store *self, const tile *changed) {
    const tensor *whole = changed->whole;
    tile_cache *cache = cache_of(self, whole);
    for (cache_entry *each = cache->groups[whole->chosen.group].first, *next; each; each = next) {
        next = each->sibling;
        if (each->tile.whole == whole &&
            tensor_tile_at(whole, each->tile.first_row) == changed - whole->tiles)
            evict(self, each);
    }
}

void cache_age(tile_cache *self) {
    self->use_weight *= exp2f(1 / HALF_LIFE_RUNS);
    if (self->use_weight < LARGEST_USE_WEIGHT)
        return;
    for (int64_t i = 0; i < self->used_slots; i++) {
        float *uses = &self->entries[i].uses;
        *uses = *uses < 1 ? 0 : *uses / self->use_weight; // never subnormal
    }
    self->use_weight = 1;
}

double store_cache_share(const store *self, state_kind cache) {
    return self->caches[cache].share;
}

// ---- Handing tiles out

static void load(store *self, tile *piece, tile *scheduled) {
    if (scheduled->loaded) { // its home may be behind
        wait_for_read(self, scheduled);
        copy_rows(piece, scheduled, piece);
    } else if (scheduled->filled_rows) {
        self->cache_usage[piece->whole->chosen.cache].reads++;
        start_read(self, piece);
    }
    piece->loaded = true;
}

static bool is_on_gpu(const store *self, tile_choice choice) {
    return self->above && choice.whole->residence == RESIDE_CACHED &&
           gpu_tier_has_chosen(self, scheduled_tile(choice));
}

// `sparing` leaves the disk's queue some room, so that the caller is not held up.
static bool claim(store *self, tile_choice choice, int64_t now, bool sparing) {
    if (is_on_gpu(self, choice))
        return true;
    tile *scheduled = scheduled_tile(choice);
    if (is_resident(scheduled)) {
        if (!scheduled->loaded)
            start_read(self, scheduled);
        return true;
    }
    cache_entry *entry = find(self, choice);
    if (!entry && sparing && self->reads_in_flight >= CHOSEN_READS)
        return false;
    if (!entry && !(entry = admit(self, choice, now, true)))
        return false;
    if (!entry->tile.loaded && choice.access != ACCESS_REPLACE)
        load(self, &entry->tile, scheduled);
    entry->tile.claims++;
    return true;
}

// Rule 1. Returns the time of asking.
static int64_t ask_for(store *self, const tile_choice *choices, int64_t count) {
    assert(self->turn == TURN_RUN);
    const int64_t now = ++self->clock;
    collect_finished(self);
    for (int64_t i = 0; i < count; i++) {
        cache_entry *hit = find(self, choices[i]);
        if (hit)
            hit->asked_at = now;
    }
    return now;
}

int64_t store_choose(store *self, const tile_choice *choices, int64_t count) {
    int64_t now = ask_for(self, choices, count), granted = 0;
    while (granted < count && claim(self, choices[granted], now, granted))
        granted++;
    return granted;
}

void store_expect(store *self, const tile_choice *choices, int64_t count, int64_t likely,
                  int64_t most_reads) {
    const int64_t now = ask_for(self, choices, count);
    for (int64_t i = 0; i < likely && most_reads && self->reads_in_flight < CHOSEN_READS; i++) {
        assert(!is_resident(scheduled_tile(choices[i])) && !self->above);
        cache_entry *entry = find(self, choices[i]) ? NULL : admit(self, choices[i], now, false);
        if (!entry)
            continue;
        load(self, &entry->tile, scheduled_tile(choices[i]));
        self->cache_usage[choices[i].whole->chosen.cache].vain_reads++;
        most_reads--;
    }
}

bool store_has_chosen(store *self, tile_choice choice) {
    const tile *holder = scheduled_tile(choice);
    if (is_on_gpu(self, choice))
        return true;
    if (!is_resident(holder)) {
        const cache_entry *entry = find(self, choice);
        holder = entry ? &entry->tile : NULL;
    }
    return holder && has_arrived(self, holder);
}

static weight_view acquire_chosen_in_ram(store *self, tile_choice choice) {
    tensor *whole = choice.whole;
    tile *holder = scheduled_tile(choice);
    int32_t first_row = first_row_of(choice);
    if (!is_resident(holder)) {
        cache_entry *entry = find(self, choice);
        entry->uses += cache_of(self, whole)->use_weight;
        self->cache_usage[whole->chosen.cache].vain_reads -= entry->expected;
        entry->expected = false;
        holder = &entry->tile;
    }
    if (choice.access == ACCESS_READ) {
        wait_for_read(self, holder);
    } else {
        assert(fills_disk_blocks(whole)); // or two tiles would each write back a shared block
        wait_for_tile(self, holder);
        holder->changed_row = (int32_t)min64(holder->changed_row, first_row - holder->first_row);
        holder->loaded = whole->written = true;
    }
    return rows_in(holder, choice.row, first_row + rows_of(choice) - choice.row);
}

weight_view store_acquire_chosen(store *self, tile_choice choice) {
    assert(choice.access != ACCESS_CONSUME);
    self->cache_usage[choice.whole->chosen.cache].uses++;
    if (!self->above || choice.whole->residence != RESIDE_CACHED)
        return acquire_chosen_in_ram(self, choice);
    const weight_view below =
        is_on_gpu(self, choice) ? (weight_view){0} : acquire_chosen_in_ram(self, choice);
    return gpu_tier_acquire_chosen(self, scheduled_tile(choice), below);
}

void store_release_chosen(store *self, tile_choice choice) {
    tile *scheduled = scheduled_tile(choice);
    if (is_on_gpu(self, choice)) { // it has a claim below only if it has just come from there
        cache_entry *entry = find(self, choice);
        if (entry && entry->tile.claims && !--entry->tile.claims)
            evict(self, entry);
        return;
    }
    tile *piece = is_resident(scheduled) ? scheduled : &find(self, choice)->tile;
    bool changed = choice.access != ACCESS_READ && piece->changed_row != UNCHANGED;
    if (changed)
        scheduled->filled_rows =
            (int32_t)tensor_held(choice.whole, scheduled - choice.whole->tiles).count;
    if (piece == scheduled)
        return;
    assert(piece->claims > 0);
    if (--piece->claims)
        return;
    if (piece->changed_row != UNCHANGED && scheduled->loaded) {
        wait_for_tile(self, scheduled);
        copy_rows(scheduled, piece, piece);
    }
    start_write(self, piece);
}
