// Seeded random accesses to a spilled tensor, scheduled and chosen, against a plain array.
#include "unit.h"

#include "base/random.h"
#include "store/store.h"

#include <errno.h>
#include <stdatomic.h>

enum { TILES = 23, ROWS = TILES * TILE_ROW_UNIT - 5, COLUMNS = 37, STAGES = 600, VISITS = 4 };

typedef struct {
    io_calls calls;
    atomic_int transfers_left; // before one fails; negative for never
    io_queue *io;
    backend *device;
    store *tiles;
    tensor whole;
    float expected[ROWS][COLUMNS];
    uint64_t seed;
    int wrong;
} bench;

static ssize_t failing_write(void *context, int descriptor, const void *data, size_t bytes,
                             off_t offset) {
    if (atomic_fetch_sub(&((bench *)context)->transfers_left, 1) != 0)
        return io_system_calls.pwrite(NULL, descriptor, data, bytes, offset);
    errno = ENOSPC;
    return -1;
}

typedef struct {
    int64_t resident_tiles, slots, tile_rows, cache_slots;
} layout;

static void place(bench *self, layout how) {
    tensor *list = &self->whole;
    self->whole.tile_rows = how.tile_rows;
    self->whole.residence = RESIDE_SPREAD;
    self->whole.chosen.rows = tensor_block_rows(&self->whole);
    self->whole.chosen.cache = STATE_ROW_CACHE;
    plan chosen = {0};
    store_measure(self->tiles, (tensor_set){&list, 1, 0}, &chosen.demand);
    int64_t tile_bytes = chosen.demand.states[STATE_MOMENTS].tile_bytes;
    chosen.states[STATE_MOMENTS] = (placement){how.resident_tiles * tile_bytes, how.slots};
    chosen.states[STATE_ROW_CACHE].slots = how.cache_slots;
    chosen.memory_bytes = chosen.demand.fixed_bytes +
                          (how.resident_tiles + how.slots) * tile_bytes +
                          how.cache_slots * chosen.demand.states[STATE_ROW_CACHE].tile_bytes;
    OK(store_place(self->tiles, (tensor_set){&list, 1, 0}, &chosen, &error));
}

static void open_bench(bench *self, const char *folder, uint64_t seed) {
    osp_error error;
    *self = (bench){.calls = io_system_calls, .transfers_left = -1, .seed = seed};
    self->calls.context = self;
    self->calls.pwrite = failing_write;
    assert_non_null(self->io = io_open(&self->calls, NULL, &error));
    assert_non_null(self->device = cpu_backend_open(1, &error));
    assert_non_null(self->tiles = store_open(self->io, self->device, folder, &error));
    self->whole = store_new_tensor(self->tiles, STATE_MOMENTS, DTYPE_F32, ROWS, COLUMNS);
}

static void close_bench(bench *self) {
    store_close(self->tiles);
    self->device->close(self->device);
    io_close(self->io);
}

static void touch_row(bench *self, float *row, int64_t index, tile_access access, uint64_t key) {
    for (int j = 0; j < COLUMNS; j++) {
        self->wrong += access != ACCESS_REPLACE && row[j] != self->expected[index][j];
        if (access != ACCESS_READ)
            row[j] = self->expected[index][j] =
                (float)(random_derive(key, (uint64_t)(index * COLUMNS + j)) >> 44);
    }
}

static void touch_tile(bench *self, int64_t tile, tile_access access, uint64_t key) {
    matrix rows = store_acquire(self->tiles, &self->whole, tile, access);
    for (int64_t i = 0; i < rows.rows && store_turn(self->tiles) == TURN_RUN; i++)
        touch_row(self, matrix_row(rows, i), tile * self->whole.tile_rows + i, access, key);
    store_release(self->tiles, &self->whole, tile);
}

static void fill(void *context, int64_t stage) {
    touch_tile(context, stage, ACCESS_REPLACE, 0);
}

static void check(void *context, int64_t stage) {
    touch_tile(context, stage, ACCESS_READ, 0);
}

static void touch_scattered_rows(bench *self, uint64_t key) {
    static float values[ROWS][COLUMNS];
    int32_t rows[ROWS], count = 0;
    for (int32_t row = 0; row < ROWS; row++)
        if (random_derive(key, (uint64_t)row) % 7 == 0)
            rows[count++] = row;
    matrix copy = matrix_dense(values, DTYPE_F32, count, COLUMNS);
    store_read_rows(self->tiles, &self->whole, rows, copy);
    for (int32_t i = 0; i < count && store_turn(self->tiles) == TURN_RUN; i++)
        touch_row(self, values[i], rows[i], ACCESS_UPDATE, key);
    store_write_rows(self->tiles, &self->whole, rows, copy);
}

// Several tiles are claimed at once, some of them twice, and the last only to be read ahead.
static void touch_chosen_tiles(bench *self, uint64_t key) {
    tile_choice choices[6];
    for (int i = 0; i < COUNT_OF(choices); i++) {
        uint64_t drawn = random_derive(key, (uint64_t)i);
        tile_access access = (tile_access)((drawn >> 32) % 3);
        int64_t unit = access == ACCESS_REPLACE ? self->whole.chosen.rows : 1;
        choices[i] = (tile_choice){&self->whole, round_down((int64_t)(drawn % ROWS), unit), access};
    }
    int64_t granted = store_choose(self->tiles, choices, COUNT_OF(choices));
    assert_true(granted > 0);
    for (int64_t i = 0; i < min64(granted, COUNT_OF(choices) - 1); i++) {
        matrix rows = store_acquire_chosen(self->tiles, choices[i]).codes;
        for (int64_t row = 0; row < rows.rows; row++)
            touch_row(self, matrix_row(rows, row), choices[i].row + row, choices[i].access, key);
    }
    for (int64_t i = 0; i < granted; i++)
        store_release_chosen(self->tiles, choices[i]);
}

static void touch_at_random(void *context, int64_t stage) {
    bench *self = context;
    for (int64_t i = 0; i < VISITS; i++) {
        uint64_t key = random_derive(self->seed, (uint64_t)(stage * VISITS + i));
        if (key % 97 == 0)
            touch_scattered_rows(self, key);
        else if (key % 5 == 0 && store_turn(self->tiles) == TURN_RUN)
            touch_chosen_tiles(self, key);
        else if (key % 5)
            touch_tile(self, (int64_t)(key >> 8) % tensor_tiles(&self->whole),
                       (tile_access)((key >> 32) % 3), key);
    }
}

static void values_survive_every_placement(void **state) {
    static bench self;
    static const layout layouts[] = {{0, 1, 32, 1},   {0, 3, 64, 2},  {9, 2, 32, 7},
                                     {0, 30, 32, 60}, {4, 5, 96, 20}, {0, 2, 32, 60}};
    osp_error error;
    open_bench(&self, *state, 1);
    place(&self, (layout){5, 2, 32, 2});
    assert_true(store_run(self.tiles, TILES, fill, &self, NULL, &error));
    for (int i = 0; i < COUNT_OF(layouts); i++, self.seed++) {
        assert_true(store_save(self.tiles, &error));
        store_unplace(self.tiles);
        place(&self, layouts[i]);
        assert_true(store_run(self.tiles, STAGES, touch_at_random, &self, NULL, &error));
        assert_true(store_run(self.tiles, tensor_tiles(&self.whole), check, &self, NULL, &error));
    }
    assert_int_equal(self.wrong, 0);
    assert_true(io_bytes_read(self.io) > 0);
    close_bench(&self);
}

static bool stop_at_once(void *context) {
    (void)context;
    return true;
}

static void a_stopped_run_leaves_the_store_usable(void **state) {
    static bench self;
    osp_error error;
    open_bench(&self, *state, 2);
    place(&self, (layout){3, 6, 32, 9});
    assert_true(store_run(self.tiles, TILES, fill, &self, NULL, &error));
    for (; self.seed < 50; self.seed++) {
        assert_false(store_run(self.tiles, STAGES, touch_at_random, &self,
                               &(osp_observer){.should_stop = stop_at_once}, &error));
        assert_int_equal(error.status, OSP_ERROR_STOPPED);
    }
    assert_true(store_run(self.tiles, TILES, check, &self, NULL, &error));
    assert_int_equal(self.wrong, 0);
    close_bench(&self);
}

static void a_failed_write_is_reported_ever_after(void **state) {
    static bench self;
    for (int failing = 0; failing < 90; failing += 5) {
        osp_error error;
        open_bench(&self, *state, 3);
        place(&self, (layout){0, 4, 32, 5});
        self.transfers_left = failing;
        assert_false(store_run(self.tiles, TILES, fill, &self, NULL, &error) &&
                     store_run(self.tiles, STAGES, touch_at_random, &self, NULL, &error));
        assert_contains(error.message, "No space left");
        assert_false(store_run(self.tiles, TILES, check, &self, NULL, &error));
        assert_false(store_save(self.tiles, &error));
        close_bench(&self);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(values_survive_every_placement),
        scratch_test(a_stopped_run_leaves_the_store_usable),
        scratch_test(a_failed_write_is_reported_ever_after),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
