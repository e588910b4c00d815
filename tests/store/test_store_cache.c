// Which chosen tiles stay in their cache, as seen by what is read from the disk.
#include "unit.h"

#include "store/store.h"

enum { GROUPS = 2, ROWS = 64, COLUMNS = IO_ALIGNMENT / sizeof(float) };

typedef struct {
    io_queue *io;
    backend *device;
    store *tiles;
    tensor groups[GROUPS]; // a chosen tile is one row
} bench;

static void fill(void *context, int64_t stage) {
    bench *self = context;
    store_acquire(self->tiles, &self->groups[stage], 0, ACCESS_REPLACE);
    store_release(self->tiles, &self->groups[stage], 0);
}

static void place(bench *self, int groups, int64_t cache_slots) {
    tensor *list[GROUPS];
    for (int i = 0; i < GROUPS; i++) {
        list[i] = &self->groups[i];
        list[i]->tile_rows = ROWS;
        list[i]->chosen.rows = 1;
        list[i]->chosen.cache = STATE_ROW_CACHE;
        list[i]->chosen.group = i % groups;
    }
    plan chosen = {0};
    store_measure(self->tiles, (tensor_set){list, GROUPS, 0}, &chosen.demand);
    chosen.states[STATE_WEIGHTS].slots = 1;
    chosen.states[STATE_ROW_CACHE].slots = cache_slots;
    chosen.memory_bytes = chosen.demand.fixed_bytes +
                          chosen.demand.states[STATE_WEIGHTS].tile_bytes +
                          cache_slots * chosen.demand.states[STATE_ROW_CACHE].tile_bytes;
    OK(store_place(self->tiles, (tensor_set){list, GROUPS, 0}, &chosen, &error));
}

// With everything on disk, and nothing in memory.
static void open_bench(bench *self, const char *folder, int groups, int64_t cache_slots) {
    OK(self->io = io_open(&io_system_calls, NULL, &error));
    OK(self->device = cpu_backend_open(1, &error));
    OK(self->tiles = store_open(self->io, self->device, folder, &error));
    for (int i = 0; i < GROUPS; i++)
        self->groups[i] = store_new_tensor(self->tiles, STATE_WEIGHTS, DTYPE_F32, ROWS, COLUMNS);
    place(self, groups, cache_slots);
    OK(store_run(self->tiles, GROUPS, fill, self, NULL, &error) && store_save(self->tiles, &error));
    store_unplace(self->tiles);
    place(self, groups, cache_slots);
}

static void close_bench(bench *self) {
    store_close(self->tiles);
    self->device->close(self->device);
    io_close(self->io);
}

// Asks for the rows together, one digit each, and returns how many had to be read.
static int64_t misses(bench *self, int group, const char *digits) {
    tile_choice choices[10];
    int64_t count = (int64_t)strlen(digits), before = store_moved_bytes(self->tiles, STATE_WEIGHTS);
    for (int64_t i = 0; i < count; i++)
        choices[i] = (tile_choice){&self->groups[group], digits[i] - '0', ACCESS_READ};
    for (int64_t done = 0; done < count;) {
        int64_t end = done + store_choose(self->tiles, choices + done, count - done);
        for (; done < end; done++) {
            store_acquire_chosen(self->tiles, choices[done]);
            store_release_chosen(self->tiles, choices[done]);
        }
    }
    return (store_moved_bytes(self->tiles, STATE_WEIGHTS) - before) / IO_ALIGNMENT;
}

static void pass_runs(bench *self, int runs) {
    for (int i = 0; i < runs; i++)
        OK(store_run(self->tiles, 0, NULL, NULL, NULL, &error));
}

static void as_many_are_claimed_and_read_together_as_there_are_slots(void **state) {
    bench self;
    open_bench(&self, *state, 1, 3);
    tile_choice choices[5];
    for (int i = 0; i < COUNT_OF(choices); i++)
        choices[i] = (tile_choice){&self.groups[0], i, ACCESS_READ};
    int64_t before = store_moved_bytes(self.tiles, STATE_WEIGHTS);
    assert_int_equal(store_choose(self.tiles, choices, 5), 3);
    assert_int_equal(store_moved_bytes(self.tiles, STATE_WEIGHTS) - before, 3 * IO_ALIGNMENT);
    assert_int_equal(store_choose(self.tiles, choices + 3, 2), 0);
    store_release_chosen(self.tiles, choices[1]);
    assert_int_equal(store_choose(self.tiles, choices + 3, 2), 1);
    close_bench(&self);
}

static void a_tile_that_is_being_asked_for_stays(void **state) {
    bench self;
    open_bench(&self, *state, 1, 2);
    assert_int_equal(misses(&self, 0, "0111"), 2);
    assert_int_equal(misses(&self, 0, "20"), 1);
    close_bench(&self);
}

static void the_least_used_goes_and_old_uses_fade(void **state) {
    bench self;
    open_bench(&self, *state, 1, 2);
    misses(&self, 0, "0000");
    for (const char *const *row = (const char *[]){"1", "2", "3", NULL}; *row; row++)
        assert_int_equal(misses(&self, 0, *row), 1);
    assert_int_equal(misses(&self, 0, "0"), 0);
    pass_runs(&self, 32); // four half-lives
    assert_int_equal(misses(&self, 0, "4") + misses(&self, 0, "5"), 2);
    assert_int_equal(misses(&self, 0, "45"), 0);
    close_bench(&self);
}

static void a_group_keeps_its_share_whatever_the_others_ask_for(void **state) {
    bench self;
    open_bench(&self, *state, 2, 4);
    assert_int_equal(misses(&self, 0, "0123"), 4); // room that is free is anybody's
    assert_int_equal(misses(&self, 0, "0123"), 0);
    assert_int_equal(misses(&self, 1, "01"), 2);
    for (const char *const *row = (const char *[]){"44", "55", "66", "77", NULL}; *row; row++)
        assert_int_equal(misses(&self, 0, *row), 1);
    assert_int_equal(misses(&self, 1, "01"), 0);
    close_bench(&self);
}

static void uses_keep_their_order_through_a_long_run(void **state) {
    bench self;
    open_bench(&self, *state, 1, 3);
    for (int run = 0; run < 2000; run++) {
        assert_int_equal(misses(&self, 0, "001"), run ? 0 : 2);
        assert_int_equal(misses(&self, 0, run % 2 ? "2" : "3"), 1);
        pass_runs(&self, 1);
    }
    close_bench(&self);
}

static void an_expected_tile_is_read_early_and_counts_as_vain_until_it_is_used(void **state) {
    bench self;
    open_bench(&self, *state, 1, 3);
    misses(&self, 0, "1114");
    tile_choice choices[5];
    for (int i = 0; i < COUNT_OF(choices); i++)
        choices[i] = (tile_choice){&self.groups[0], i, ACCESS_READ};
    store_expect(self.tiles, choices, 5, 3, 1);
    assert_int_equal(store_cache_usage(self.tiles, STATE_ROW_CACHE).vain_reads, 1);
    store_expect(self.tiles, choices, 5, 3, 3); // 2 could only replace one of the others
    assert_int_equal(misses(&self, 0, "014"), 0);
    assert_int_equal(store_cache_usage(self.tiles, STATE_ROW_CACHE).reads, 3);
    assert_int_equal(store_cache_usage(self.tiles, STATE_ROW_CACHE).vain_reads, 0);
    close_bench(&self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(as_many_are_claimed_and_read_together_as_there_are_slots),
        scratch_test(a_tile_that_is_being_asked_for_stays),
        scratch_test(the_least_used_goes_and_old_uses_fade),
        scratch_test(a_group_keeps_its_share_whatever_the_others_ask_for),
        scratch_test(uses_keep_their_order_through_a_long_run),
        scratch_test(an_expected_tile_is_read_early_and_counts_as_vain_until_it_is_used),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
