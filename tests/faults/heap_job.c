#include "jobs.h"

#include "base/pool.h"
#include "base/sizes.h"
#include "offload/heap.h"
#include "unit.h"

#define SOURCE "weights.bf16"
#define BUDGET_BYTES (11 * MIB / 4 + POOL_STACK_BYTES) // a sanitizer's stacks are larger
enum { PIECE = 16 * 1024, ELEMENTS = 20 * PIECE, BYTES = 4 * ELEMENTS };

void heap_job_prepare(void) {
    static uint16_t halves[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++)
        halves[i] = bf16_from_float((float)(i % 251));
    put_file(SOURCE, (char *)halves, sizeof halves);
}

// The gradient is the weights, a piece at a time.
static bool differentiate(osp_array *weights, osp_array *gradient, osp_error *error) {
    for (int64_t first = 0; first < BYTES; first += 4 * PIECE) {
        osp_span spans[] = {{weights, first, 4 * PIECE, .write = false},
                            {gradient, first, 4 * PIECE, .write = true}};
        if (!osp_pin(spans, 2, error))
            return false;
        memcpy((char *)osp_array_address(gradient) + first,
               (char *)osp_array_address(weights) + first, 4 * PIECE);
        osp_unpin(spans, 2);
    }
    return true;
}

static bool step(osp_heap *heap, osp_optimizer *optimizer, osp_array *weights, int64_t number,
                 osp_error *error) {
    const osp_update update = {.step = number,
                               .learning_rate = 0.1,
                               .beta1 = 0.9,
                               .beta2 = 0.99,
                               .epsilon = 1e-8,
                               .gradient_scale = 1};
    osp_array *gradient =
        osp_array_new(heap, &(osp_array_form){BYTES, .use = OSP_GRADIENTS}, error);
    const bool done = gradient && differentiate(weights, gradient, error) &&
                      osp_optimizer_step_arrays(optimizer, &update, &weights, &gradient, 1, error);
    if (gradient)
        osp_array_free(gradient);
    return done;
}

// By element, since windows may be cut anywhere.
static bool hash_moments(void *context, const osp_window *window) {
    for (int64_t i = round_up(window->first, 97) - window->first; i < window->elements; i += 97)
        outcome_hash(context, &window->second_moment[i], sizeof(float));
    return true;
}

static bool hash_state(osp_optimizer *optimizer, osp_array *weights, outcome *result) {
    static char values[BYTES];
    if (!osp_array_read(weights, &(int64_t){0}, 1, BYTES, values, &result->error))
        return false;
    outcome_hash(result, values, BYTES);
    return osp_optimizer_save(optimizer, &(size_t){0}, 1,
                              &(osp_mover){result, .drain = hash_moments}, &result->error);
}

bool train_in_heap(osp_engine *none, outcome *result) {
    (void)none;
    osp_error *error = &result->error;
    const osp_array_form form = {BYTES, OSP_WEIGHTS,
                                 .sources = &(osp_source){SOURCE, 0, BYTES, OSP_BF16},
                                 .source_count = 1};
    osp_heap *heap =
        heap_open((heap_settings){BUDGET_BYTES, 1, "work/spill", 1}, NULL, &io_system_calls, error);
    if (!heap)
        return false;
    osp_array *weights = osp_array_new(heap, &form, error);
    osp_optimizer *optimizer = weights ? osp_optimizer_open_in(heap, error) : NULL;
    const bool done =
        optimizer &&
        osp_optimizer_add(optimizer, &(osp_flat_tensor){ELEMENTS, OSP_F32}, 1, error) &&
        step(heap, optimizer, weights, 1, error) && step(heap, optimizer, weights, 2, error) &&
        hash_state(optimizer, weights, result);
    osp_optimizer_close(optimizer);
    if (weights)
        osp_array_free(weights);
    osp_heap_close(heap);
    return done;
}
