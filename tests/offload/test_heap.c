// osp_heap against plain memory: under pressure, with faults, and in what it reads.
#include "unit.h"

#include "base/pool.h"
#include "base/random.h"
#include "faults.h"
#include "offload/heap.h"

#include <stdlib.h>
#include <sys/resource.h>

#define TIGHT_BYTES (3 * MIB + POOL_STACK_BYTES)

static osp_heap *open_in(const char *folder, int64_t budget_bytes, const io_calls *calls) {
    osp_heap *heap;
    OK(heap = heap_open((heap_settings){budget_bytes, 1, folder, 1}, NULL, calls, &error));
    return heap;
}

static osp_array *new_array(osp_heap *heap, osp_array_form form) {
    osp_array *array;
    OK(array = osp_array_new(heap, &form, &error));
    return array;
}

static char *noise(uint64_t key, int64_t bytes) {
    char *data = malloc((size_t)bytes);
    for (int64_t i = 0; i < bytes; i++)
        data[i] = (char)(random_derive(key, (uint64_t)i) % 61); // as floats, all are finite
    return data;
}

// The next of a run of random numbers, below `bound`.
static int64_t draw(uint64_t *key, int64_t bound) {
    return (int64_t)((*key = random_derive(*key, 0)) % (uint64_t)bound);
}

enum { ARRAYS = 12, MOST = 700001, SPAN = 200000 };

typedef struct {
    osp_array *array;
    char *copy;
    int64_t bytes;
} twin;

static void renew(twin *self, osp_heap *heap, const char *path, const char *file, uint64_t *key) {
    osp_array_free(self->array);
    self->bytes = 2 + draw(key, MOST - 2);
    int64_t cut = 1 + draw(key, self->bytes - 1);
    osp_source sources[] = {{path, draw(key, MOST), cut, OSP_F32},
                            {path, draw(key, MOST), self->bytes - cut, OSP_F32}};
    osp_array_form form = {self->bytes, (osp_use)draw(key, ARRAY_USES), draw(key, 2) * 40000,
                           sources,     (size_t)draw(key, 2) * 2,       OSP_F32};
    osp_error error;
    while (!(self->array = osp_array_new(heap, &form, &error)))
        assert_contains(error.message, "No space left");
    memset(self->copy, 0, MOST);
    for (size_t i = 0; i < form.source_count; i++)
        memcpy(self->copy + (i ? cut : 0), file + sources[i].offset, (size_t)sources[i].bytes);
}

// Returns whether the call succeeded.
static bool use_at_random(twin *self, const char *file, uint64_t *key, osp_error *error) {
    static char got[SPAN];
    int64_t first = draw(key, self->bytes), bytes = 1 + draw(key, min64(SPAN, self->bytes - first));
    osp_span span = {self->array, first, bytes, .write = draw(key, 2)};
    const char *fresh = file + draw(key, MOST);
    char *place = (char *)osp_array_address(self->array) + first;
    switch (draw(key, 4)) {
    case 0:
        if (!osp_pin(&span, 1, error))
            return false;
        assert_true(!memcmp(place, self->copy + first, (size_t)bytes));
        if (span.write)
            memcpy(place, memcpy(self->copy + first, fresh, (size_t)bytes), (size_t)bytes);
        osp_unpin(&span, 1);
        return true;
    case 1:
        if (!osp_array_read(self->array, &first, 1, bytes, got, error))
            return false;
        assert_true(!memcmp(got, self->copy + first, (size_t)bytes));
        return true;
    case 2:
        memcpy(self->copy + first, fresh, (size_t)bytes);
        while (!osp_array_write(self->array, first, bytes, fresh, error))
            assert_contains(error->message, "No space left");
        return true;
    default:
        osp_prefetch(&span, 1);
        return true;
    }
}

static void arrays_hold_their_values_through_pressure_and_faults(void **state) {
    char *file = noise(1, 2 * (int64_t)MOST);
    path_text path = path_join(*state, "weights");
    put_file(path.text, file, 2 * (size_t)MOST);
    faults fault = {0};
    io_calls calls = faulty_calls(&fault);
    osp_heap *heap = open_in(*state, TIGHT_BYTES, &calls);
    twin twins[ARRAYS] = {0};
    uint64_t key = 7;
    int failures = 0;
    for (int i = 0; i < ARRAYS; i++) {
        twins[i].copy = malloc(MOST);
        renew(&twins[i], heap, path.text, file, &key);
    }
    for (int round = 0; round < 2000; round++) {
        twin *chosen = &twins[draw(&key, ARRAYS)];
        osp_error error;
        if (round % 40 == 0) {
            while (heap->in_flight) // the I/O threads read the plan
                transfers_await_oldest(heap);
            fault.failing_call = fault.count + 1 + draw(&key, 30);
        }
        if (!draw(&key, 50)) {
            renew(chosen, heap, path.text, file, &key);
        } else if (!use_at_random(chosen, file, &key, &error)) {
            assert_contains(error.message, "No space left");
            failures++;
        }
    }
    osp_heap_usage usage = osp_heap_measure(heap);
    assert_true(failures > 10 && usage.disk_written_bytes > 10 * MIB);
    assert_true(usage.peak_memory_bytes <= TIGHT_BYTES && usage.disk_bytes < 3 * ARRAYS * MOST);
    for (int i = 0; i < ARRAYS; i++) {
        osp_array_free(twins[i].array);
        free(twins[i].copy);
    }
    assert_int_equal(osp_heap_measure(heap).disk_bytes, 0);
    osp_heap_close(heap);
    free(file);
}

static void sources_are_converted_as_they_are_read(void **state) {
    enum { COUNT = 30011, OFFSET = 13 };
    char *file = noise(2, 4 * COUNT + OFFSET), *got = malloc((size_t)4 * COUNT);
    path_text path = path_join(*state, "weights");
    put_file(path.text, file, 4 * COUNT + OFFSET);
    osp_heap *heap = open_in(*state, TIGHT_BYTES, &io_system_calls);
    for (osp_type from = OSP_F32; from <= OSP_F16; from++)
        for (osp_type to = OSP_F32; to <= OSP_F16; to++) {
            int64_t size = dtype_bytes(dtype_of(to)), from_size = dtype_bytes(dtype_of(from));
            osp_source source = {path.text, OFFSET, COUNT * size, from};
            osp_array *array =
                new_array(heap, (osp_array_form){COUNT * size, .sources = &source, 1, .type = to});
            OK(osp_array_read(array, &(int64_t){0}, 1, COUNT * size, got, &error));
            for (int64_t i = 0; i < COUNT; i++) {
                char wanted[4];
                number_store(wanted, dtype_of(to),
                             number_load(file + OFFSET + i * from_size, dtype_of(from)));
                assert_memory_equal(got + i * size, wanted, (size_t)size);
            }
            osp_array_free(array);
        }
    osp_heap_close(heap);
    free(file);
    free(got);
}

static void a_large_source_is_read_in_place_and_can_change(void **state) {
    enum { BYTES = (5 << 20) - 6, OFFSET = 8190, RUN = 150000 };
    static char got[RUN];
    char *file = noise(4, OFFSET + BYTES), *values = file + OFFSET;
    path_text path = path_join(*state, "weights");
    put_file(path.text, file, OFFSET + BYTES);
    osp_heap *heap = open_in(*state, TIGHT_BYTES, &io_system_calls);
    osp_source source = {path.text, OFFSET, BYTES, OSP_BF16};
    osp_array *array =
        new_array(heap, (osp_array_form){BYTES, .sources = &source, 1, .type = OSP_BF16});
    for (int pass = 0; pass < 2; pass++) { // from the file, and then from the spill file
        for (int64_t first = 0; first < BYTES; first += RUN) {
            osp_span span = {array, first, min64(RUN, BYTES - first), .write = true};
            char *place = (char *)osp_array_address(array) + first;
            OK(osp_pin(&span, 1, &error));
            assert_true(!memcmp(place, values + first, (size_t)span.bytes));
            place[0] = ++values[first];
            osp_unpin(&span, 1);
        }
        assert_int_equal(heap->touched_slots, 0);
    }
    for (int64_t first = 0; first + RUN <= BYTES; first += RUN) {
        OK(osp_array_read(array, &first, 1, RUN, got, &error));
        assert_true(!memcmp(got, values + first, RUN));
    }
    osp_array_free(array);
    osp_heap_close(heap);
    free(file);
}

enum { LAYERS = 64, LAYER_BYTES = 256 << 10 };

static void make_layers(osp_heap *heap, const char *folder, osp_array **layers, int64_t part) {
    char *file = noise(3, LAYER_BYTES);
    path_text path = path_join(folder, "weights");
    put_file(path.text, file, LAYER_BYTES);
    osp_source source = {path.text, 0, LAYER_BYTES, OSP_F32};
    for (int i = 0; i < LAYERS; i++)
        layers[i] =
            new_array(heap, (osp_array_form){LAYER_BYTES, OSP_WEIGHTS, part, &source, 1, OSP_F32});
    free(file);
}

static void touch(osp_span span) {
    OK(osp_pin(&span, 1, &error));
    osp_unpin(&span, 1);
}

static void free_all(osp_heap *heap, osp_array **arrays, int count) {
    osp_heap_close(heap); // it lasts as long as they do
    for (int i = 0; i < count; i++)
        osp_array_free(arrays[i]);
}

// More than a pass may leave out and still echo the last.
static void touch_new_gradients(osp_heap *heap) {
    for (int i = 0; i < 10; i++) {
        osp_array *gradient = new_array(heap, (osp_array_form){1, .use = OSP_GRADIENTS});
        touch(span_of_all(gradient));
        osp_array_free(gradient);
    }
}

// Least-recently-used eviction would read every layer in every forward pass.
static void a_pass_that_repeats_is_read_ahead_and_keeps_what_fits(void **state) {
    for (int turns = 1; turns <= 2; turns++) {
        osp_heap *heap = open_in(*state, 14 * MIB + POOL_STACK_BYTES, &io_system_calls);
        osp_array *layers[LAYERS];
        make_layers(heap, *state, layers, 0);
        osp_heap_usage before = {0};
        for (int pass = 0; pass < 8; pass++) {
            if (pass == 4)
                before = osp_heap_measure(heap);
            for (int i = 0; i < turns * LAYERS; i++)
                touch(span_of_all(layers[i < LAYERS ? i : 2 * LAYERS - 1 - i]));
        }
        osp_heap_usage after = osp_heap_measure(heap);
        int64_t read = after.disk_read_bytes - before.disk_read_bytes;
        assert_in_range(read / 4 / turns, 3 * MIB, 10 * MIB);
        assert_true(after.read_ahead_bytes - before.read_ahead_bytes > read * 3 / 4);
        free_all(heap, layers, LAYERS);
    }
}

static void gradients_between_weights_do_not_stop_the_reading_ahead(void **state) {
    enum { PIECES = 4, PIECE_BYTES = LAYER_BYTES / PIECES };
    osp_heap *heap = open_in(*state, 8 * MIB + POOL_STACK_BYTES, &io_system_calls);
    osp_array *layers[LAYERS];
    make_layers(heap, *state, layers, 0);
    osp_heap_usage before = {0};
    for (int pass = 0; pass < 4; pass++)
        for (int i = 0; i < 2 * LAYERS; i++) {
            if (i == LAYERS)
                before = osp_heap_measure(heap);
            osp_array *layer = layers[i < LAYERS ? i : 2 * LAYERS - 1 - i];
            for (int64_t piece = 0; piece < PIECES; piece++)
                touch((osp_span){layer, piece * PIECE_BYTES, .bytes = PIECE_BYTES});
            if (i >= LAYERS)
                touch_new_gradients(heap);
        }
    osp_heap_usage after = osp_heap_measure(heap);
    int64_t read = after.disk_read_bytes - before.disk_read_bytes;
    assert_in_range(read, MIB, LAYERS * LAYER_BYTES);
    assert_in_range(after.read_ahead_bytes - before.read_ahead_bytes, read * 9 / 10, read);
    free_all(heap, layers, LAYERS);
}

static int64_t page_faults(void) {
    struct rusage usage;
    assert_int_equal(getrusage(RUSAGE_SELF, &usage), 0);
    return usage.ru_minflt;
}

// From Linux 5.7 on.
static bool frames_can_move(void) {
    arena probe;
    OK(arena_map(&probe, 2 * (int64_t)HUGE_PAGE_BYTES, &error));
    bool moved = arena_move(&probe, 0, &probe, HUGE_PAGE_BYTES, HUGE_PAGE_BYTES, true);
    arena_unmap(&probe);
    return moved;
}

static void pages_that_stream_reuse_each_others_ram(void **state) {
    osp_heap *heap = open_in(*state, 8 * MIB + POOL_STACK_BYTES, &io_system_calls);
    osp_array *layers[LAYERS];
    make_layers(heap, *state, layers, 0);
    int64_t faults_before = 0, read_before = 0;
    for (int pass = 0; pass < 8; pass++) {
        if (pass == 4)
            faults_before = page_faults(), read_before = osp_heap_measure(heap).disk_read_bytes;
        for (int i = 0; i < LAYERS; i++)
            touch(span_of_all(layers[i]));
    }
    int64_t pages_read = (osp_heap_measure(heap).disk_read_bytes - read_before) / PAGE_BYTES;
    int64_t faults_since = page_faults() - faults_before;
    bool can_move = heap->moved_frames > 0;
    free_all(heap, layers, LAYERS);
    assert_int_equal(can_move, frames_can_move());
    if (!can_move)
        skip();
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    skip(); // their own shadow memory faults too
#endif
    assert_in_range(faults_since, 0, pages_read / 4);
}

static void a_steps_gradients_leave_their_ram_to_the_next(void **state) {
    enum { BYTES = 4 << 20 };
    static char values[BYTES];
    osp_heap *heap = open_in(*state, 64 * MIB, &io_system_calls);
    osp_optimizer *optimizer;
    OK((optimizer = osp_optimizer_open_in(heap, &error)));
    int64_t moved_frames = 0;
    for (int step = 0; step < 2; step++) {
        osp_array *gradient = new_array(heap, (osp_array_form){BYTES, .use = OSP_GRADIENTS});
        OK(osp_array_write(gradient, 0, BYTES, values, &error));
        moved_frames = heap->moved_frames;
        osp_array_free(gradient);
    }
    const int64_t page_bytes = heap->layout.page_bytes;
    osp_optimizer_close(optimizer);
    assert_int_equal(heap->idle.bytes, 0);
    osp_heap_close(heap);
    if (!frames_can_move())
        skip();
    assert_int_equal(moved_frames, BYTES / page_bytes);
}

static void only_chosen_parts_and_asked_rows_are_read(void **state) {
    osp_heap *heap = open_in(*state, 12 * MIB + POOL_STACK_BYTES, &io_system_calls);
    osp_array *layers[LAYERS];
    make_layers(heap, *state, layers, LAYER_BYTES / 4);
    for (int pass = 0; pass < 3; pass++)
        for (int i = 0; i < LAYERS; i++)
            touch((osp_span){layers[i], i % 4 * LAYER_BYTES / 4, .bytes = LAYER_BYTES / 4});
    assert_int_equal(osp_heap_measure(heap).disk_read_bytes, LAYERS * LAYER_BYTES / 4);
    char rows[2][100];
    OK(osp_array_read(layers[0], (int64_t[]){100000, 200000}, 2, 100, rows, &error));
    assert_int_equal(osp_heap_measure(heap).disk_read_bytes,
                     LAYERS * LAYER_BYTES / 4 + 2 * IO_ALIGNMENT);
    free_all(heap, layers, LAYERS);
}

static void a_refused_budget_names_one_that_does(void **state) {
    for (int64_t bytes = 2 * MIB; bytes < 100 * MIB; bytes = bytes * 5 / 2) {
        osp_error refusal;
        osp_heap *heap = open_in(*state, TIGHT_BYTES, &io_system_calls);
        osp_span span = span_of_all(new_array(heap, (osp_array_form){.bytes = bytes}));
        assert_false(osp_pin(&span, 1, &refusal) || span.held);
        assert_int_equal(refusal.status, OSP_ERROR_BUDGET);
        assert_false(osp_heap_borrow(heap, 1));
        free_all(heap, &span.array, 1);

        int64_t named = strtol(strrchr(refusal.message, ';') + 1, NULL, 10) * MIB;
        heap = open_in(*state, named, &io_system_calls);
        span.array = new_array(heap, (osp_array_form){.bytes = bytes});
        OK(osp_heap_require(heap, bytes, &error));
        touch(span);
        assert_true(named < 2 * bytes + 2 * TIGHT_BYTES);
        free_all(heap, &span.array, 1);
    }
}

// The steps of test_offload.c, which checks them against the formulas, are the reference.
static void deferred_steps_give_the_bits_of_immediate_ones(void **state) {
    enum { COUNT = 300007, BYTES = 2 * COUNT, STEPS = 4 };
    osp_heap *heap = open_in(*state, TIGHT_BYTES, &io_system_calls);
    osp_optimizer *optimizer;
    OK(optimizer = osp_optimizer_open_in(heap, &error));
    osp_flat_tensor both[] = {{COUNT, OSP_BF16}, {COUNT, OSP_BF16}};
    OK(osp_optimizer_add(optimizer, both, 2, &error));
    char *wanted = noise(4, BYTES), *got = malloc(BYTES);
    osp_array *weights = new_array(heap, (osp_array_form){BYTES, .part_bytes = 20000});
    OK(osp_array_write(weights, 0, BYTES, wanted, &error));
    for (int step = 1; step <= STEPS; step++) {
        char *slopes = noise(10 + (uint64_t)step, BYTES);
        osp_update update = {0, step, 0.01, 0.9, 0.99, 1e-6, 0.1, 1, wanted, slopes, OSP_BF16};
        OK(osp_optimizer_step(optimizer, &update, 1, NULL, &error));
        osp_array *gradient = new_array(heap, (osp_array_form){BYTES, .use = OSP_GRADIENTS});
        OK(osp_array_write(gradient, 0, BYTES, slopes, &error));
        update.tensor = 1;
        OK(osp_optimizer_step_arrays(optimizer, &update, &weights, &gradient, 1, &error));
        assert_int_equal(weights->update.stale_pages, weights->page_count);
        if (step == 2) // the step has to have seen the old gradient
            OK(osp_array_write(gradient, 0, BYTES, wanted, &error));
        osp_array_free(gradient);
        OK(osp_array_read(weights, &(int64_t){COUNT}, 1, 1000, got, &error));
        assert_memory_equal(got, wanted + COUNT, 1000);
        free(slopes);
    }
    osp_optimizer_close(optimizer); // what it has deferred still happens
    OK(osp_array_read(weights, &(int64_t){0}, 1, BYTES, got, &error));
    assert_true(!memcmp(got, wanted, BYTES));
    assert_int_equal(osp_heap_measure(heap).array_bytes, round_up(BYTES, IO_ALIGNMENT));
    free_all(heap, &weights, 1);
    free(wanted);
    free(got);
}

static void a_cache_knows_what_it_holds_and_is_never_written(void **state) {
    osp_heap *heap = open_in(*state, TIGHT_BYTES, &io_system_calls);
    osp_array *cache = new_array(heap, (osp_array_form){.bytes = 16 * MIB});
    int64_t page_bytes = cache->page_bytes;
    osp_span span = {cache, page_bytes + 1, .bytes = 2 * page_bytes};
    OK(osp_pin(&span, 1, &error));
    osp_set_filled(span, true); // it covers only the middle one of its three pages
    osp_span lacking = osp_unfilled(span);
    assert_int_equal(lacking.first, page_bytes);
    assert_int_equal(lacking.bytes, 3 * page_bytes);
    osp_set_filled(lacking, true);
    assert_int_equal(osp_unfilled(span).bytes, 0);
    osp_set_filled((osp_span){cache, 3 * page_bytes, .bytes = 1}, false);
    assert_int_equal(osp_unfilled(span).first, 3 * page_bytes);
    osp_unpin(&span, 1);

    int64_t kept_bytes = 0;
    for (int pass = 0; pass < 2; pass++)
        for (int64_t first = 4 * page_bytes; first < cache->bytes; first += page_bytes) {
            span = (osp_span){cache, first, .bytes = page_bytes};
            char *place = (char *)osp_array_address(cache) + first;
            OK(osp_pin(&span, 1, &error));
            if (osp_unfilled(span).bytes)
                *place = 1;
            else
                kept_bytes += page_bytes;
            osp_set_filled(span, true);
            assert_int_equal(*place, 1);
            osp_unpin(&span, 1);
        }
    assert_true(kept_bytes < TIGHT_BYTES);
    assert_int_equal(osp_heap_measure(heap).disk_written_bytes, 0);
    free_all(heap, &cache, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(arrays_hold_their_values_through_pressure_and_faults),
        scratch_test(sources_are_converted_as_they_are_read),
        scratch_test(a_large_source_is_read_in_place_and_can_change),
        scratch_test(a_pass_that_repeats_is_read_ahead_and_keeps_what_fits),
        scratch_test(gradients_between_weights_do_not_stop_the_reading_ahead),
        scratch_test(pages_that_stream_reuse_each_others_ram),
        scratch_test(a_steps_gradients_leave_their_ram_to_the_next),
        scratch_test(only_chosen_parts_and_asked_rows_are_read),
        scratch_test(a_cache_knows_what_it_holds_and_is_never_written),
        scratch_test(a_refused_budget_names_one_that_does),
        scratch_test(deferred_steps_give_the_bits_of_immediate_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
