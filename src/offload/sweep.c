// Stepping, saving and loading. Each is a sweep over the state of a list of tensors, a window at a
// time. The heap's lock is let go for each call of a mover, which may itself use the heap.
#include "backend/adam.h"
#include "offload/optimizer.h"

#include <math.h>

enum { WINDOWS_AHEAD = 16 };

typedef struct sweep sweep;
// `window` has the state's pinned memory. False stops the sweep.
typedef bool window_work(const sweep *job, osp_window window);

struct sweep {
    osp_optimizer *optimizer;
    const osp_mover *mover;
    enum { SWEEP_STEP, SWEEP_SAVE, SWEEP_LOAD } purpose;
    window_work *work;
    size_t count;
    const osp_update *updates; // of a step; or
    const size_t *tensors;     // of a save or a load
    osp_array *passage;        // for weights and gradients that a mover brings
};

static size_t tensor_index(const sweep *job, size_t item) {
    return job->updates ? job->updates[item].tensor : job->tensors[item];
}

static flat_tensor *tensor_of(const sweep *job, size_t item) {
    return tensor_at(job->optimizer, tensor_index(job, item));
}

static bool starts_afresh(const sweep *job, size_t item) {
    return job->purpose == SWEEP_LOAD || (job->updates && job->updates[item].step == 1);
}

static int64_t window_elements(const osp_heap *heap) {
    return 2 * heap->layout.page_bytes / (int64_t)sizeof(float);
}

static size_t state_spans(const sweep *job, osp_window window, osp_span *spans) {
    const flat_tensor *flat = tensor_of(job, window.item);
    for (int part = 0; part < state_parts(flat->type); part++)
        spans[part] = (osp_span){flat->state[part], 4 * window.first, 4 * window.elements,
                                 .write = job->purpose != SWEEP_SAVE};
    return (size_t)state_parts(flat->type);
}

// The window after this one. Past the last, its item is the count.
static osp_window next_window(const sweep *job, osp_window window) {
    window.first += window.elements;
    if (window.first == tensor_of(job, window.item)->elements)
        window = (osp_window){.item = window.item + 1};
    if (window.item < job->count)
        window.elements = min64(window_elements(job->optimizer->heap),
                                tensor_of(job, window.item)->elements - window.first);
    return window;
}

static void read_windows_ahead(const sweep *job, osp_window window) {
    osp_span spans[WINDOWS_AHEAD * STATE_PARTS];
    size_t count = 0;
    for (int i = 0; i < WINDOWS_AHEAD && window.item < job->count; i++) {
        count += state_spans(job, window, spans + count);
        window = next_window(job, window);
    }
    (void)read_spans_ahead(spans, count);
}

static bool visit(const sweep *job, osp_window window, osp_error *error) {
    osp_span spans[STATE_PARTS] = {0};
    size_t count = state_spans(job, window, spans);
    read_windows_ahead(job, window);
    if (!spans_hold(spans, count, HOLD_PLAIN, error))
        return false;
    float *parts[STATE_PARTS] = {0};
    for (size_t part = 0; part < count; part++) {
        parts[part] = (float *)osp_array_address(spans[part].array) + window.first;
        span_leave_behind(spans[part]);
    }
    window.first_moment = parts[FIRST_MOMENT];
    window.second_moment = parts[SECOND_MOMENT];
    window.master = parts[MASTER_WEIGHTS];
    bool done = job->work(job, window) || stopped_on_request(error);
    spans_let_go(spans, count);
    return done;
}

// Whatever fails here has changed nothing.
static bool prepare(const sweep *job, osp_error *error) {
    if (!optimizer_is_usable(job->optimizer, error))
        return false;
    for (size_t i = 0; i < job->count; i++) {
        if (tensor_index(job, i) >= (size_t)tensor_count(job->optimizer))
            return FAIL(error, OSP_ERROR_USAGE, "there is no tensor %zu", tensor_index(job, i));
        if (!starts_afresh(job, i) && !tensor_of(job, i)->started)
            return FAIL(error, OSP_ERROR_USAGE, "tensor %zu has had no first step, and no load",
                        tensor_index(job, i));
        if (!update_settle_all(tensor_of(job, i)->state[FIRST_MOMENT], error))
            return false;
    }
    return true;
}

static void forget_earlier_state(const sweep *job) {
    for (size_t i = 0; i < job->count; i++) {
        flat_tensor *flat = tensor_of(job, i);
        for (int part = 0; starts_afresh(job, i) && part < state_parts(flat->type); part++)
            array_clear(flat->state[part]); // a master of zero gives way to its weight
        flat->started = true;
    }
}

static bool visit_all(const sweep *job, osp_error *error) {
    forget_earlier_state(job);
    for (osp_window window = {0}; window.item < job->count;) {
        window = next_window(job, window);
        if (window.item < job->count && !visit(job, window, error)) {
            if (job->purpose != SWEEP_SAVE)
                job->optimizer->failure = *error;
            return false;
        }
    }
    return true;
}

static bool run_sweep(sweep *job, osp_error *error) {
    osp_heap *heap = job->optimizer->heap;
    heap_lock(heap);
    bool done = prepare(job, error) && visit_all(job, error);
    heap_unlock(heap);
    return done;
}

static bool call_mover(const sweep *job, bool fill, osp_window window) {
    heap_unlock(job->optimizer->heap);
    bool done = (fill ? job->mover->fill : job->mover->drain)(job->mover->context, &window);
    heap_lock(job->optimizer->heap);
    return done;
}

// ---- Stepping ----

static adam_step step_of(const osp_update *update) {
    adam_settings adam = {.beta1 = update->beta1,
                          .beta2 = update->beta2,
                          .epsilon = update->epsilon,
                          .weight_decay = update->weight_decay,
                          .bias_correction = true};
    return adam_step_at(&adam, update->step, update->learning_rate, update->gradient_scale, false);
}

static bool step_window(const sweep *job, osp_window window) {
    osp_heap *heap = job->optimizer->heap;
    const osp_update *update = &job->updates[window.item];
    dtype type = tensor_of(job, window.item)->type, gradient_type = dtype_of(update->gradient_type);
    void *state[] = {window.first_moment, window.second_moment, window.master};
    window.first_moment = window.second_moment = window.master = NULL;
    if (update->weights) {
        window.weights = (char *)update->weights + window.first * dtype_bytes(type);
        window.gradient = (char *)update->gradient + window.first * dtype_bytes(gradient_type);
    } else {
        window.weights = osp_array_address(job->passage);
        window.gradient = (float *)window.weights + window_elements(heap);
        if (!call_mover(job, true, window))
            return false;
    }
    adam_step step = step_of(update);
    adam_apply(heap->device, &step, window.elements, window.weights, type, window.gradient,
               gradient_type, state);
    return update->weights || call_mover(job, false, window);
}

// The first rule that an update's numbers break, or NULL. NaN breaks each rule.
static const char *broken_rule(const osp_update *update) {
    if (update->step < 1)
        return "steps count from 1";
    if (!(update->beta1 >= 0 && update->beta1 < 1 && update->beta2 >= 0 && update->beta2 < 1))
        return "each beta must be at least 0 and below 1";
    if (!isfinite(update->learning_rate + update->weight_decay + update->epsilon +
                  update->gradient_scale))
        return "the learning rate, weight decay, epsilon and gradient scale must be finite";
    if ((unsigned)update->gradient_type > OSP_F16)
        return "the gradient's type must be an osp_type";
    return NULL;
}

static bool check_rule(const osp_update *update, const char *rule, osp_error *error) {
    return !rule ||
           FAIL(error, OSP_ERROR_USAGE, "cannot step tensor %zu: %s", update->tensor, rule);
}

bool osp_optimizer_step(osp_optimizer *self, const osp_update *updates, size_t count,
                        const osp_mover *mover, osp_error *error) {
    bool moved = false;
    for (const osp_update *update = updates; update < updates + count; update++) {
        const char *rule = broken_rule(update);
        if (update->weights ? !update->gradient : !(mover && mover->fill && mover->drain))
            rule = "it needs weights and a gradient, or a mover that fills and drains";
        if (!check_rule(update, rule, error))
            return false;
        moved |= !update->weights;
    }
    sweep job = {self, mover, SWEEP_STEP, step_window, count, .updates = updates};
    if (!moved)
        return run_sweep(&job, error);
    osp_array_form form = {.bytes = 2 * window_elements(self->heap) * (int64_t)sizeof(float)};
    if (!(job.passage = osp_array_new(self->heap, &form, error)))
        return false;
    osp_span passage = span_of_all(job.passage);
    bool done = osp_pin(&passage, 1, error) && run_sweep(&job, error);
    osp_unpin(&passage, 1);
    osp_array_free(job.passage);
    return done;
}

static bool check_arrays(const sweep *job, size_t item, const osp_array *weights,
                         const osp_array *gradient, osp_error *error) {
    const osp_update *update = &job->updates[item];
    const flat_tensor *flat = tensor_of(job, item);
    const char *rule = broken_rule(update);
    if (weights->heap != job->optimizer->heap || gradient->heap != weights->heap ||
        weights == gradient)
        rule = "its weights and its gradient must be two arrays of the optimizer's heap";
    else if (weights->bytes != flat->elements * dtype_bytes(flat->type) ||
             gradient->bytes != flat->elements * dtype_bytes(dtype_of(update->gradient_type)))
        rule = "an array is not of its size";
    return check_rule(update, rule, error);
}

static bool is_pinned(osp_array *array) {
    FOR_EACH_PAGE (each, span_of_all(array)) {
        if (each->pins)
            return true;
    }
    return false;
}

// An array is part of one update at a time, and two items may share one.
static bool settle_operands(osp_array *weights, osp_array *gradient, osp_error *error) {
    return update_settle_all(weights, error) && update_settle_all(gradient, error);
}

static bool defer(const sweep *job, size_t item, osp_array *weights, osp_array *gradient,
                  osp_error *error) {
    const flat_tensor *flat = tensor_of(job, item);
    if (!settle_operands(weights, gradient, error) ||
        !update_settle_all(flat->state[FIRST_MOMENT], error))
        return false;
    pending_update update = {step_of(&job->updates[item]), flat->type,
                             dtype_of(job->updates[item].gradient_type), .gradient = gradient};
    memcpy(update.state, flat->state, sizeof update.state);
    update_defer(weights, update);
    // Whoever has pinned an array sees it without asking again.
    bool waits = !heap_fits_all(weights->heap) && !is_pinned(weights) && !is_pinned(gradient);
    return waits || update_settle_all(weights, error);
}

bool osp_optimizer_step_arrays(osp_optimizer *self, const osp_update *updates,
                               osp_array *const *weights, osp_array *const *gradients, size_t count,
                               osp_error *error) {
    sweep job = {self, .purpose = SWEEP_STEP, .count = count, .updates = updates};
    heap_lock(self->heap);
    bool done = prepare(&job, error);
    for (size_t i = 0; done && i < count; i++)
        done = check_arrays(&job, i, weights[i], gradients[i], error) &&
               settle_operands(weights[i], gradients[i], error);
    if (done)
        forget_earlier_state(&job);
    for (size_t i = 0; done && i < count; i++)
        if (!(done = defer(&job, i, weights[i], gradients[i], error)))
            self->failure = *error;
    heap_unlock(self->heap);
    return done;
}

bool osp_optimizer_settle(osp_optimizer *self, osp_error *error) {
    heap_lock(self->heap);
    bool done = true;
    for (size_t i = 0; done && i < (size_t)tensor_count(self); i++)
        done = update_settle_all(tensor_at(self, i)->state[FIRST_MOMENT], error);
    heap_unlock(self->heap);
    return done;
}

// ---- Saving and loading ----

static bool move_state(const sweep *job, osp_window window) {
    return call_mover(job, job->purpose == SWEEP_LOAD, window);
}

bool osp_optimizer_save(osp_optimizer *self, const size_t *tensors, size_t count,
                        const osp_mover *mover, osp_error *error) {
    if (!mover || !mover->drain)
        return FAIL(error, OSP_ERROR_USAGE, "saving needs a mover that drains");
    sweep job = {self, mover, SWEEP_SAVE, move_state, count, .tensors = tensors};
    return run_sweep(&job, error);
}

bool osp_optimizer_load(osp_optimizer *self, const size_t *tensors, size_t count,
                        const osp_mover *mover, osp_error *error) {
    if (!mover || !mover->fill)
        return FAIL(error, OSP_ERROR_USAGE, "loading needs a mover that fills");
    sweep job = {self, mover, SWEEP_LOAD, move_state, count, .tensors = tensors};
    return run_sweep(&job, error);
}
