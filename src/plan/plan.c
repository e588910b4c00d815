#include "plan/plan.h"

#include "base/sizes.h"
#include "plan/gpu_plan.h"

#include <math.h>

#define DISK_SECONDS_PER_REQUEST 50e-6
#define NETWORK_BYTES_PER_SECOND 2e9
#define WRITE_COST 1.5 // in time, against a read
#define EXPOSED 0.2    // as in plan_pass_seconds

// Writing also wears the drive, however well it is hidden: a terabyte a day uses a common SSD up in
// two years.
#define WEARING_BYTES_PER_SECOND (1e12 / 86400)
// So much slower a plan is taken if it expects to write nothing, and again if it needs no spill
// file.
#define PRICE_OF_SPILLING 1.01
#define PRICE_FOR_ONE_ROW 1.03

// Slots beyond those in use: first enough to overlap at all, then to keep the disk's queue full
// while the cores are busy with something else.
enum { OVERLAP_SLOTS = 1, QUEUE_SLOTS = 4, DEEP_SLOTS = 16 };
#define DEEP_BYTES (64 * MIB)

static int64_t held_bytes(const state_demand *state, placement place) {
    return place.resident_bytes + place.slots * (state->tile_bytes + SLOT_RECORD_BYTES);
}

static bool is_whole(const state_demand *state, placement place) {
    return place.resident_bytes == state->bytes;
}

static placement whole(const state_demand *state, int64_t slots) {
    return (placement){state->bytes, state->passing ? slots : 0};
}

// A state so small that its slots would be larger is simply resident.
static placement streamed(const state_demand *state, int64_t slots) {
    bool small = !state->on_disk && !state->passing && state->bytes <= slots * state->tile_bytes;
    return small ? whole(state, slots) : (placement){0, slots};
}

static traffic traffic_of(const state_demand *state, placement place) {
    bool held = state->holding_slots && place.slots >= state->holding_slots;
    return held ? state->moved_when_held : state->moved;
}

static double cost_of(traffic moved) {
    return moved.reads + WRITE_COST * moved.writes;
}

static bool try_to_place(plan *self, int kind, placement place) {
    const state_demand *state = &self->demand.states[kind];
    int64_t extra = held_bytes(state, place) - held_bytes(state, self->states[kind]);
    if (self->memory_bytes + extra > self->budget_bytes)
        return false;
    self->states[kind] = place;
    self->memory_bytes += extra;
    return true;
}

static void try_slots(plan *self, int kind, int64_t slots) {
    const state_demand *state = &self->demand.states[kind];
    if (self->states[kind].slots && self->states[kind].slots < slots)
        try_to_place(self, kind, streamed(state, slots));
}

// Large tiles, such as a block's activations, take long enough to use that one ahead is plenty.
static void deepen(plan *self, int64_t slots_ahead, int64_t most_bytes) {
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const state_demand *state = &self->demand.states[kind];
        if (state->least_slots) {
            int64_t ahead = min64(slots_ahead * state->least_slots, most_bytes / state->tile_bytes);
            try_slots(self, kind, state->least_slots + ahead);
        }
    }
}

// Of the states that could use more memory, the one that moves the most for each byte that it
// holds.
static int find_busiest(const plan *self, const bool done[STATE_KINDS]) {
    int best = -1;
    double best_cost = 0;
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const state_demand *state = &self->demand.states[kind];
        double cost = cost_of(traffic_of(state, self->states[kind]));
        if (!done[kind] && !state->on_disk && !is_whole(state, self->states[kind]) &&
            (best < 0 || cost > best_cost))
            best = kind, best_cost = cost;
    }
    return best;
}

// Gives what is left to the busiest states, each of which may keep so many of its idle bytes.
static void make_resident(plan *self, bool only_written, int64_t idle_bytes) {
    bool done[STATE_KINDS];
    for (int kind = 0; kind < STATE_KINDS; kind++)
        done[kind] = only_written && !(self->demand.states[kind].moved.writes > 0);
    for (int kind; (kind = find_busiest(self, done)) >= 0; done[kind] = true) {
        const state_demand *state = &self->demand.states[kind];
        placement place = self->states[kind];
        int64_t wanted = state->bytes - max64(state->idle_bytes - idle_bytes, 0);
        if (wanted == state->bytes && try_to_place(self, kind, whole(state, place.slots)))
            continue;
        int64_t spare = round_down(self->budget_bytes - self->memory_bytes, state->tile_bytes);
        place.resident_bytes += min64(max64(wanted - place.resident_bytes, 0), spare);
        try_to_place(self, kind, place);
    }
}

static double streamed_bytes(const state_demand *state, placement place) {
    return (double)max64(state->bytes - state->idle_bytes - place.resident_bytes, 0);
}

static double overlapped(double one, double other, double exposed) {
    return fmax(one, other) + exposed * fmin(one, other);
}

// The rest of the pass cannot hide the update's traffic, however long it computes.
double plan_pass_seconds(const plan *self, double compute, double disk, double exposed) {
    const double later = 1 - self->demand.update_window;
    const double later_compute = later * compute;
    const double later_disk = later * (1 - self->update_traffic) * disk;
    return overlapped(compute - later_compute, disk - later_disk, exposed) +
           overlapped(later_compute, later_disk, exposed);
}

static void estimate(plan *self) {
    double disk_seconds = 0, update_seconds = 0, stalled_seconds = 0;
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const state_demand *state = &self->demand.states[kind];
        placement place = self->states[kind];
        if (is_whole(state, place))
            continue;
        traffic moved = traffic_of(state, place);
        double bytes = streamed_bytes(state, place);
        double seconds =
            bytes * cost_of(moved) *
            (1 / DISK_BYTES_PER_SECOND + DISK_SECONDS_PER_REQUEST / (double)state->tile_bytes);
        self->disk_bytes += state->spill_bytes;
        self->read_bytes += bytes * moved.reads;
        self->written_bytes += bytes * moved.writes;
        disk_seconds += seconds;
        update_seconds += state_kinds[kind].role == ROLE_OPTIMIZER ? seconds : 0;
        stalled_seconds +=
            seconds * (state->urgent + pow((double)state->least_slots / (double)place.slots, 2));
    }
    const double compute_seconds = overlapped(
        self->demand.compute_seconds, self->demand.sent_bytes / NETWORK_BYTES_PER_SECOND, EXPOSED);
    self->update_traffic = disk_seconds > 0 ? update_seconds / disk_seconds : 0;
    self->seconds =
        self->demand.passes *
        (plan_pass_seconds(self, compute_seconds, disk_seconds, EXPOSED) + stalled_seconds);
}

static void choose_slots(plan *self, bool hold) {
    deepen(self, OVERLAP_SLOTS, self->budget_bytes);
    deepen(self, QUEUE_SLOTS, DEEP_BYTES);
    for (int kind = 0; hold && kind < STATE_KINDS; kind++)
        try_slots(self, kind, self->demand.states[kind].holding_slots);
    deepen(self, DEEP_SLOTS, min64(DEEP_BYTES, self->budget_bytes / 16));
}

static void spend_the_rest(plan *self) {
    make_resident(self, false, 0);
    make_resident(self, false, INT64_MAX);
    estimate(self);
}

// A small budget has to rewrite all trained state in each step. Were a plan to give up speed to
// write less than that, a larger budget could be slower.
static double wear_of(const plan *self) {
    double trained_bytes = 0;
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const state_demand *state = &self->demand.states[kind];
        trained_bytes +=
            state_kinds[kind].model_state && state->moved.writes > 0 ? (double)state->bytes : 0;
    }
    const double bytes = fmax(self->written_bytes, trained_bytes) * self->demand.passes;
    return fmax(bytes / self->seconds / WEARING_BYTES_PER_SECOND, 1);
}

// Where writing wears the drive, a quarter of the writes is worth twice the time.
static double price(const plan *self) {
    const double spilling =
        self->demand.geometry.batch == 1 ? PRICE_FOR_ONE_ROW : PRICE_OF_SPILLING;
    return self->seconds * cbrt(wear_of(self)) * (self->written_bytes > 0 ? spilling : 1) *
           (self->disk_bytes ? spilling : 1);
}

static bool is_better(const plan *self, const plan *other) {
    if (max64(self->disk_bytes, other->disk_bytes) > self->free_disk_bytes &&
        self->disk_bytes != other->disk_bytes)
        return self->disk_bytes < other->disk_bytes;
    return price(self) < price(other);
}

static void keep_better(plan *best, const plan *candidate) {
    if (!plan_fits(best) || is_better(candidate, best))
        *best = *candidate;
}

// One way moves the fewest bytes. The other serves written state first, with the room for a KV
// cache to grow into that adds a 64th to the reads.
static void consider_orders(plan *best, plan quick) {
    plan sparing = quick;
    spend_the_rest(&quick);
    keep_better(best, &quick);
    if (!quick.disk_bytes)
        return;
    make_resident(&sparing, true,
                  (int64_t)fmin(quick.read_bytes / 64, (double)quick.budget_bytes / 16));
    spend_the_rest(&sparing);
    keep_better(best, &sparing);
}

void plan_consider(plan *best, const demand *offer) {
    plan least = {.gpu = best->gpu,
                  .demand = *offer,
                  .budget_bytes = best->budget_bytes,
                  .free_disk_bytes = best->free_disk_bytes};
    bool fits_gpu = !least.gpu.budget_bytes || gpu_plan_consider(&least.gpu, &least.demand);
    best->gpu.minimum_bytes = least.gpu.minimum_bytes;
    if (!fits_gpu)
        return;
    offer = &least.demand;
    least.memory_bytes = offer->fixed_bytes;
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        least.states[kind] = streamed(&offer->states[kind], offer->states[kind].least_slots);
        least.memory_bytes += held_bytes(&offer->states[kind], least.states[kind]);
    }
    if (!best->minimum_bytes || least.memory_bytes < best->minimum_bytes)
        best->minimum_bytes = least.memory_bytes;
    least.minimum_bytes = best->minimum_bytes;
    for (int hold = 0; hold < 2 && least.memory_bytes <= least.budget_bytes; hold++) {
        plan candidate = least;
        choose_slots(&candidate, hold);
        consider_orders(best, candidate);
    }
}

bool plan_fits(const plan *self) {
    return self->memory_bytes > 0;
}

double plan_written_bytes(const plan *self, state_kind kind) {
    const state_demand *state = &self->demand.states[kind];
    return streamed_bytes(state, self->states[kind]) * traffic_of(state, self->states[kind]).writes;
}

double plan_all_written_bytes(const plan *self) {
    return self->written_bytes * self->demand.passes;
}
