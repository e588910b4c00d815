// The GPU's share of a placement. It is chosen first; RAM and disk then get what is left.
#include "plan/gpu_plan.h"

#include "base/sizes.h"

#include <math.h>

// PCIe 4 with 16 lanes, in each direction, and what a CPU's update reads and writes in RAM.
#define BUS_BYTES_PER_SECOND 24e9
#define UPDATE_BYTES_PER_SECOND 40e9
#define SECONDS_PER_TILE 15e-6 // to launch its work

// One to copy while one is in use, and one since tiles differ in size.
enum { SLOTS_AHEAD = 2 };

static bool is_optimizer_state(int kind) {
    return state_kinds[kind].role == ROLE_OPTIMIZER;
}

// A table that is only looked up stays below, and sends its rows.
static int64_t useful_bytes(const state_demand *state, int kind) {
    return state->bytes - (state_kinds[kind].role == ROLE_WEIGHTS ? state->idle_bytes : 0);
}

static bool try_to_place(gpu_plan *self, const demand *offer, int kind, placement place) {
    const placement old = self->states[kind];
    int64_t extra = place.resident_bytes - old.resident_bytes +
                    (place.slots - old.slots) * offer->states[kind].tile_bytes;
    if (self->memory_bytes + extra > self->budget_bytes)
        return false;
    self->states[kind] = place;
    self->memory_bytes += extra;
    return true;
}

static void try_slots(gpu_plan *self, const demand *offer, int kind, int64_t slots) {
    if (self->states[kind].slots && self->states[kind].slots < slots)
        try_to_place(self, offer, kind, (placement){self->states[kind].resident_bytes, slots});
}

static bool try_whole(gpu_plan *self, const demand *offer, int kind) {
    const state_demand *state = &offer->states[kind];
    int64_t bytes = useful_bytes(state, kind);
    bool streams = state->passing || bytes < state->bytes;
    return !state->off_gpu &&
           try_to_place(self, offer, kind,
                        (placement){bytes, streams ? state->least_slots + 1 : 0});
}

static void make_resident(gpu_plan *self, const demand *offer, int kind, int64_t most_bytes) {
    const state_demand *state = &offer->states[kind];
    placement place = self->states[kind];
    if (state->off_gpu || place.resident_bytes >= most_bytes ||
        (most_bytes == useful_bytes(state, kind) && try_whole(self, offer, kind)))
        return;
    int64_t spare = round_down(self->budget_bytes - self->memory_bytes, state->tile_bytes);
    place.resident_bytes = min64(most_bytes, place.resident_bytes + spare);
    try_to_place(self, offer, kind, place);
}

// A tile's update runs where its state is, so the three kinds get the same share, and only once
// all the weights are there.
static void place_optimizer(gpu_plan *self, const demand *offer) {
    const state_demand *states = offer->states;
    if (states[STATE_MOMENTS].off_gpu || !states[STATE_MOMENTS].bytes ||
        self->states[STATE_WEIGHTS].resident_bytes < states[STATE_WEIGHTS].bytes)
        return;
    gpu_plan all = *self;
    int64_t bytes = 0;
    bool whole = true;
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        if (!is_optimizer_state(kind))
            continue;
        bytes += states[kind].bytes;
        whole = whole && try_whole(&all, offer, kind);
    }
    if (whole) {
        *self = all;
        return;
    }
    double share = (double)(self->budget_bytes - self->memory_bytes) / (double)bytes;
    for (int kind = 0; kind < STATE_KINDS; kind++)
        if (is_optimizer_state(kind) && states[kind].bytes)
            make_resident(
                self, offer, kind,
                round_down((int64_t)(share * (double)states[kind].bytes), states[kind].tile_bytes));
}

static void estimate(gpu_plan *self, const demand *offer) {
    double update_seconds = 0, stalled_seconds = 0, compute_seconds = offer->compute_seconds;
    self->updates_on_host =
        offer->states[STATE_GRADIENTS].bytes > self->states[STATE_GRADIENTS].resident_bytes ||
        offer->states[STATE_MOMENTS].bytes > self->states[STATE_MOMENTS].resident_bytes;
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const state_demand *state = &offer->states[kind];
        const placement place = self->states[kind];
        if (!state->bytes)
            continue;
        double used = (double)(state->bytes - state->idle_bytes);
        double below = fmax(used - (double)place.resident_bytes, 0);
        bool held = state->holding_slots && place.slots >= state->holding_slots;
        double up = below * (held ? state->moved_when_held : state->moved).reads;
        double down = below * state->moved.writes;
        compute_seconds += SECONDS_PER_TILE * used / (double)state->tile_bytes * state->moved.reads;
        if (is_optimizer_state(kind)) {
            update_seconds += 2 * below / UPDATE_BYTES_PER_SECOND;
            up -= below;
            down = kind == STATE_GRADIENTS ? down : 0;
        } else if (kind == STATE_WEIGHTS) {
            up += self->updates_on_host ? (double)place.resident_bytes : 0;
            down = 0;
        }
        self->uploaded_bytes += fmax(up, 0);
        self->downloaded_bytes += down;
        if (place.slots == state->least_slots || state->urgent)
            stalled_seconds += (fmax(up, 0) + down) / BUS_BYTES_PER_SECOND;
    }
    double bus_seconds = fmax(self->uploaded_bytes, self->downloaded_bytes) / BUS_BYTES_PER_SECOND;
    double longest = fmax(compute_seconds, fmax(bus_seconds, update_seconds));
    self->seconds =
        0.8 * longest + 0.2 * (compute_seconds + bus_seconds + update_seconds) + stalled_seconds;
}

// In the order of how often a byte would otherwise cross the bus.
static void spend(gpu_plan *self, const demand *offer, bool hold) {
    static const state_kind order[] = {
        STATE_STREAM, STATE_ACCUMULATORS, STATE_KV,     STATE_GATHERED,     STATE_WEIGHTS,
        STATE_FROZEN, STATE_ACTIVATIONS,  STATE_LOGITS, STATE_EXPERT_CACHE, STATE_FACTOR_CACHE};
    const state_demand *states = offer->states;
    for (int ahead = 1; ahead <= SLOTS_AHEAD; ahead++)
        for (int kind = 0; kind < STATE_KINDS; kind++)
            if (!(is_optimizer_state(kind) && state_kinds[kind].lasting)) // those never stream
                try_slots(self, offer, kind, states[kind].least_slots + ahead);
    for (int kind = 0; hold && kind < STATE_KINDS; kind++)
        if (state_kinds[kind].role != ROLE_WORKING)
            try_slots(self, offer, kind, states[kind].holding_slots);
    for (int i = 0; i < COUNT_OF(order); i++)
        make_resident(self, offer, order[i], states[order[i]].bytes - states[order[i]].idle_bytes);
    make_resident(self, offer, STATE_KV, states[STATE_KV].bytes);
    place_optimizer(self, offer);
    estimate(self, offer);
}

// The store may fall short of a partial share by less than a tile.
static void leave_the_rest(const gpu_plan *self, demand *offer) {
    offer->compute_seconds = self->seconds;
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        state_demand *state = &offer->states[kind];
        int64_t above = self->states[kind].resident_bytes;
        if (!above)
            continue;
        bool whole = above == useful_bytes(state, kind);
        if (kind == STATE_WEIGHTS && self->updates_on_host) {
            state->moved = whole ? (traffic){1, 1} : state->moved;
            state->holding_slots = whole ? 0 : state->holding_slots;
            continue;
        }
        state->bytes -= whole ? above : max64(above - state->tile_bytes, 0);
        state->idle_bytes = min64(state->idle_bytes, state->bytes);
        state->passing |= state_kinds[kind].lasting; // on their way from a file, or to one
    }
}

bool gpu_plan_consider(gpu_plan *self, demand *offer) {
    gpu_plan least = {.budget_bytes = INT64_MAX, .memory_bytes = offer->gpu_fixed_bytes};
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const state_demand *state = &offer->states[kind];
        state_role role = state_kinds[kind].role;
        bool small = role == ROLE_WORKING && state->bytes <= state->least_slots * state->tile_bytes;
        if ((role != ROLE_CACHE || state->bytes) && (!small || !try_whole(&least, offer, kind)))
            try_to_place(&least, offer, kind, (placement){0, state->least_slots});
    }
    const bool stays = offer->geometry.stays_on_gpu;
    if (!stays && (!self->minimum_bytes || least.memory_bytes < self->minimum_bytes))
        self->minimum_bytes = least.memory_bytes;
    if (least.memory_bytes > self->budget_bytes)
        return false;
    least.budget_bytes = self->budget_bytes;
    least.minimum_bytes = self->minimum_bytes;
    gpu_plan holding = *self = least;
    spend(self, offer, false);
    spend(&holding, offer, true);
    if (holding.seconds < self->seconds)
        *self = holding;
    if (stays && self->uploaded_bytes + self->downloaded_bytes > 0)
        return false;
    leave_the_rest(self, offer);
    return true;
}
