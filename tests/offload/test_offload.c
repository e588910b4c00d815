// osp_optimizer against AdamW's formulas in fp64, under budgets and faults.
#include "unit.h"

#include "base/pool.h"
#include "base/random.h"
#include "base/sizes.h"
#include "faults.h"
#include "offload/optimizer.h"

#include <math.h>

// Besides a thread's stack, which a sanitizer makes larger.
#define TIGHT_BYTES (3 * MIB + POOL_STACK_BYTES)

enum { TENSORS = 4, MOST = 150001, STEPS = 3 };
static const osp_flat_tensor SHAPES[TENSORS] = {
    {MOST, OSP_F32}, {1, OSP_BF16}, {MOST - 999, OSP_BF16}, {8192, OSP_F16}};
static const size_t ALL[TENSORS] = {0, 1, 2, 3};

typedef struct {
    float weights[TENSORS][MOST], gradients[TENSORS][MOST]; // 16-bit ones use the first half
    float saved[TENSORS][STATE_PARTS][MOST];
    int windows_left; // before a callback refuses; negative for never
} host;

static host first, second;

static float get(const void *data, int which, int64_t i) {
    const uint16_t *halves = data;
    osp_type type = SHAPES[which].type;
    return type == OSP_F32    ? ((const float *)data)[i]
           : type == OSP_BF16 ? bf16_to_float(halves[i])
                              : f16_to_float(halves[i]);
}

// Multiples of 1/128, which every type holds.
static float drawn(int which, int step, int64_t i) {
    return (float)(random_derive((uint64_t)which * 100 + step, (uint64_t)i) % 255) / 128 - 1;
}

static void draw(float *data, int which, int step) {
    for (int64_t i = 0; i < SHAPES[which].elements; i++) {
        float value = drawn(which, step, i);
        uint16_t half =
            SHAPES[which].type == OSP_BF16 ? bf16_from_float(value) : f16_from_float(value);
        if (SHAPES[which].type == OSP_F32)
            data[i] = value;
        else
            memcpy((char *)data + 2 * i, &half, sizeof half);
    }
}

static bool move_window(host *self, const osp_window *window, bool fill) {
    float(*saved)[MOST] = self->saved[window->item];
    void *shown[] = {window->weights, window->gradient, window->first_moment, window->second_moment,
                     window->master};
    float *held[] = {self->weights[window->item], self->gradients[window->item], saved[0], saved[1],
                     saved[2]};
    int64_t bytes = window->weights ? dtype_bytes(dtype_of(SHAPES[window->item].type)) : 4;
    for (int i = 0; i < COUNT_OF(shown); i++) {
        char *place = (char *)held[i] + window->first * bytes;
        if (shown[i])
            memcpy(fill ? shown[i] : place, fill ? place : shown[i],
                   (size_t)(window->elements * bytes));
    }
    return self->windows_left-- != 0;
}

static bool fill(void *context, const osp_window *window) {
    return move_window(context, window, true);
}

static bool drain(void *context, const osp_window *window) {
    return move_window(context, window, false);
}

static void reset(host *self) {
    memset(self, 0, sizeof *self);
    self->windows_left = -1;
    for (int i = 0; i < TENSORS; i++)
        draw(self->weights[i], i, 0);
}

static osp_optimizer *open_in(const char *folder, int64_t budget_bytes, const io_calls *calls) {
    osp_error error;
    osp_heap *heap = heap_open((heap_settings){budget_bytes, 1, folder, 1}, NULL, calls, &error);
    assert_non_null(heap);
    osp_optimizer *result = osp_optimizer_open_in(heap, &error);
    assert_non_null(result);
    osp_heap_close(heap);
    return result;
}

static bool step(osp_optimizer *optimizer, host *self, int number, bool windowed,
                 osp_error *error) {
    osp_update updates[TENSORS];
    for (int i = 0; i < TENSORS; i++) {
        draw(self->gradients[i], i, number);
        updates[i] = (osp_update){(size_t)i,
                                  number,
                                  0.01,
                                  0.9,
                                  0.99,
                                  1e-6,
                                  0.1,
                                  1,
                                  .weights = windowed ? NULL : self->weights[i],
                                  self->gradients[i],
                                  SHAPES[i].type};
    }
    return osp_optimizer_step(optimizer, updates, TENSORS, &(osp_mover){self, fill, drain}, error);
}

static bool save(osp_optimizer *optimizer, host *self, osp_error *error) {
    return osp_optimizer_save(optimizer, ALL, TENSORS, &(osp_mover){self, .drain = drain}, error);
}

static double expected_weight(int which, int64_t i, int steps) {
    double w = drawn(which, 0, i), m = 0, v = 0, m_bias = 1, v_bias = 1;
    for (int number = 1; number <= steps; number++) {
        double g = drawn(which, number, i);
        m = 0.9 * m + 0.1 * g, m_bias *= 0.9;
        v = 0.99 * v + 0.01 * g * g, v_bias *= 0.99;
        w -= 0.01 * (0.1 * w + m / (1 - m_bias) / (sqrt(v / (1 - v_bias)) + 1e-6));
    }
    return w;
}

static void steps_are_adamw_in_every_placement(void **state) {
    osp_error error;
    reset(&first);
    osp_optimizer *ample = open_in(*state, GIB, &io_system_calls);
    assert_true(osp_optimizer_add(ample, SHAPES, TENSORS, &error));
    for (int number = 1; number <= STEPS; number++)
        assert_true(step(ample, &first, number, false, &error));
    assert_true(save(ample, &first, &error));
    assert_int_equal(osp_optimizer_measure(ample).disk_bytes, 0);
    osp_optimizer_close(ample);
    for (int t = 0; t < TENSORS; t++)
        for (int64_t i = 0; i < SHAPES[t].elements; i++) {
            float value = t ? first.saved[t][MASTER_WEIGHTS][i] : first.weights[t][i];
            assert_true(fabs(value - expected_weight(t, i, STEPS)) < 5e-7);
            assert_true(fabsf(get(first.weights[t], t, i) - value) <= fabsf(value) / 256 + 1e-7f);
        }

    // Through windows, on disk, growing, and moved to another optimizer after each step.
    reset(&second);
    for (int number = 1; number <= STEPS; number++) {
        osp_optimizer *tight = open_in(*state, TIGHT_BYTES, &io_system_calls);
        assert_true(osp_optimizer_add(tight, SHAPES, 1, &error));
        assert_true(osp_optimizer_add(tight, SHAPES + 1, TENSORS - 1, &error));
        assert_true(number == 1 || osp_optimizer_load(tight, ALL, TENSORS,
                                                      &(osp_mover){&second, fill, NULL}, &error));
        assert_true(step(tight, &second, number, true, &error));
        assert_true(osp_optimizer_add(tight, SHAPES, 1, &error));
        assert_true(save(tight, &second, &error));
        osp_optimizer_usage used = osp_optimizer_measure(tight);
        assert_true(used.disk_read_bytes > 0 && used.memory_bytes <= TIGHT_BYTES);
        osp_optimizer_close(tight);
    }
    assert_memory_equal(first.weights, second.weights, sizeof first.weights);
    assert_memory_equal(first.saved, second.saved, sizeof first.saved);
}

static void a_refusal_changes_nothing(void **state) {
    osp_error error;
    reset(&first);
    osp_optimizer *optimizer = open_in(*state, MIB, &io_system_calls);
    assert_false(osp_optimizer_add(optimizer, SHAPES, TENSORS, &error));
    assert_int_equal(error.status, OSP_ERROR_BUDGET);
    osp_optimizer_close(optimizer);

    optimizer = open_in(*state, TIGHT_BYTES, &io_system_calls);
    assert_false(step(optimizer, &first, 1, false, &error));
    assert_string_equal(error.message, "there is no tensor 0");
    assert_false(osp_optimizer_add(optimizer, &(osp_flat_tensor){0, OSP_F32}, 1, &error));
    assert_false(osp_optimizer_add(optimizer, &(osp_flat_tensor){1024 * GIB, OSP_F32}, 1, &error));
    assert_int_equal(error.status, OSP_ERROR_BUDGET);
    assert_true(osp_optimizer_add(optimizer, SHAPES, TENSORS, &error));
    assert_true(osp_optimizer_measure(optimizer).disk_bytes < 4 * MIB);
    assert_false(step(optimizer, &first, 0, false, &error));
    assert_false(step(optimizer, &first, 2, false, &error));
    assert_false(save(optimizer, &first, &error));
    assert_int_equal(error.status, OSP_ERROR_USAGE);
    assert_true(step(optimizer, &first, 1, false, &error));
    assert_true(fabs(first.weights[0][7] - expected_weight(0, 7, 1)) < 5e-7);
    osp_optimizer_close(optimizer);
}

static void only_a_stopped_save_leaves_it_usable(void **state) {
    osp_error error;
    reset(&first);
    osp_optimizer *optimizer = open_in(*state, TIGHT_BYTES, &io_system_calls);
    assert_true(osp_optimizer_add(optimizer, SHAPES, TENSORS, &error));
    assert_true(step(optimizer, &first, 1, true, &error));
    first.windows_left = 1;
    assert_false(save(optimizer, &first, &error));
    assert_int_equal(error.status, OSP_ERROR_STOPPED);
    assert_true(step(optimizer, &first, 2, true, &error));
    assert_true(fabs(first.weights[0][MOST - 1] - expected_weight(0, MOST - 1, 2)) < 5e-7);
    first.windows_left = 2;
    assert_false(step(optimizer, &first, 3, true, &error));
    assert_false(save(optimizer, &first, &error));
    assert_contains(error.message, "lost earlier");
    osp_optimizer_close(optimizer);
}

// The weights may then be at either of two steps, but never stepped by a tile of garbage.
static void a_disk_fault_is_reported_and_spoils_no_weight(void **state) {
    for (int64_t failing = 1;; failing += 1 + failing / 3) {
        osp_error error;
        faults fault = {.failing_call = failing};
        io_calls calls = faulty_calls(&fault);
        reset(&first);
        osp_optimizer *optimizer = open_in(*state, TIGHT_BYTES, &calls);
        int done = 0;
        bool going = osp_optimizer_add(optimizer, SHAPES, TENSORS, &error);
        while (going && done < STEPS && (going = step(optimizer, &first, done + 1, false, &error)))
            done++;
        osp_optimizer_close(optimizer);
        if (going) {
            assert_true(failing > 20);
            return;
        }
        assert_contains(error.message, "No space left");
        for (int64_t i = 0; i < MOST; i += 101)
            assert_true(fabs(first.weights[0][i] - expected_weight(0, i, done)) < 5e-7 ||
                        fabs(first.weights[0][i] - expected_weight(0, i, done + 1)) < 5e-7);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(steps_are_adamw_in_every_placement),
        scratch_test(a_refusal_changes_nothing),
        scratch_test(only_a_stopped_save_leaves_it_usable),
        scratch_test(a_disk_fault_is_reported_and_spoils_no_weight),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
