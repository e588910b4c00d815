#include "unit.h"

#include "base/random.h"
#include "base/sizes.h"
#include "plan/plan.h"

static state_demand state_of(int64_t tiles, int64_t tile_bytes, traffic moved) {
    return (state_demand){.bytes = tiles * tile_bytes,
                          .spill_bytes = moved.writes > 0 ? tiles * tile_bytes : 0,
                          .tile_bytes = tile_bytes,
                          .least_slots = 2,
                          .moved = moved};
}

// 4 GiB that is only read, and 4 GiB that is also written.
static demand two_states(void) {
    demand offer = {.fixed_bytes = 30 * MIB, .compute_seconds = 10, .passes = 1};
    offer.states[STATE_FROZEN] = state_of(1024, 4 * MIB, (traffic){1, 0});
    offer.states[STATE_MOMENTS] = state_of(1024, 4 * MIB, (traffic){1, 1});
    return offer;
}

static plan planned(const demand *offer, int64_t budget_bytes) {
    plan best = {.budget_bytes = budget_bytes, .free_disk_bytes = INT64_MAX};
    plan_consider(&best, offer);
    return best;
}

static void the_minimum_is_exact(void **state) {
    (void)state;
    demand offer = two_states();
    int64_t minimum = 30 * MIB + 4 * (4 * MIB + SLOT_RECORD_BYTES);
    plan tight = planned(&offer, minimum), refused = planned(&offer, minimum - 1);
    assert_true(plan_fits(&tight));
    assert_false(plan_fits(&refused));
    assert_int_equal(refused.minimum_bytes, minimum);
}

static void written_state_gets_memory_first(void **state) {
    (void)state;
    demand offer = two_states();
    plan best = planned(&offer, 5 * GIB);
    assert_int_equal(best.states[STATE_MOMENTS].resident_bytes, 4 * GIB);
    assert_int_equal(best.states[STATE_MOMENTS].slots, 0);
    assert_in_range(best.states[STATE_FROZEN].resident_bytes, 900 * MIB, GIB);
    assert_int_equal(best.disk_bytes, 0);
}

static void state_asked_to_be_on_disk_stays_there(void **state) {
    (void)state;
    demand offer = two_states();
    offer.states[STATE_MOMENTS].on_disk = true;
    plan best = planned(&offer, 100 * GIB);
    assert_int_equal(best.states[STATE_MOMENTS].resident_bytes, 0);
    assert_int_equal(best.states[STATE_FROZEN].resident_bytes, 4 * GIB);
}

static void a_slower_geometry_wins_if_the_disk_is_too_small(void **state) {
    (void)state;
    demand fast = two_states(), frugal = two_states();
    frugal.compute_seconds = 100;
    frugal.states[STATE_MOMENTS] = state_of(256, 4 * MIB, (traffic){1, 1});
    plan best = {.budget_bytes = 256 * MIB, .free_disk_bytes = 2 * GIB};
    plan_consider(&best, &fast);
    plan_consider(&best, &frugal);
    assert_int_equal(best.disk_bytes, GIB);
}

static void random_demands_stay_within_the_budget_and_use_it(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        demand offer = {.fixed_bytes = 20 * MIB, .compute_seconds = 1, .passes = 1};
        int64_t total = offer.fixed_bytes;
        for (int kind = 0; kind < STATE_KINDS; kind++) {
            uint64_t key = random_derive(seed, (uint64_t)kind);
            offer.states[kind] =
                state_of(1 + (int64_t)(key % 500), (1 + (int64_t)(key >> 16) % 64) * 64 * KIB,
                         (traffic){1, (double)(key >> 40 & 1)});
            total += offer.states[kind].bytes;
        }
        int64_t minimum = planned(&offer, 1).minimum_bytes;
        int64_t budget =
            minimum + (int64_t)(random_uniform(random_derive(seed, 99)) * (double)total);
        plan best = planned(&offer, budget);
        int64_t held = offer.fixed_bytes;
        for (int kind = 0; kind < STATE_KINDS; kind++)
            held += best.states[kind].resident_bytes +
                    best.states[kind].slots * (offer.states[kind].tile_bytes + SLOT_RECORD_BYTES);
        assert_int_equal(held, best.memory_bytes);
        assert_in_range(held, min64(budget, total) - 4 * MIB, budget);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_minimum_is_exact),
        cmocka_unit_test(written_state_gets_memory_first),
        cmocka_unit_test(state_asked_to_be_on_disk_stays_there),
        cmocka_unit_test(a_slower_geometry_wins_if_the_disk_is_too_small),
        cmocka_unit_test(random_demands_stay_within_the_budget_and_use_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
