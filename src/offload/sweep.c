// Stepping, saving and loading. Each is a sweep over the tiles of a list of tensors, in which a
// stage of the store is one tile.
#include "backend/adam.h"
#include "base/sizes.h"
#include "offload/optimizer.h"

#include <math.h>

typedef struct sweep sweep;
// `window` says which elements the tile holds. False stops the sweep.
typedef bool tile_work(const sweep *job, osp_window window, matrix state);

struct sweep {
    osp_optimizer *optimizer;
    const osp_mover *mover;
    tile_access access;
    tile_work *work;
    size_t count;
    const osp_update *updates; // of a step; or
    const size_t *tensors;     // of a save or a load

    struct position {
        size_t item;
        int64_t tile;
    } next[TURNS];
    bool stopped;
};

static size_t tensor_index(const sweep *job, size_t item) {
    return job->updates ? job->updates[item].tensor : job->tensors[item];
}

static flat_tensor *tensor_of(const sweep *job, size_t item) {
    return tensor_at(job->optimizer, tensor_index(job, item));
}

static tile_access access_of(const sweep *job, size_t item) {
    return job->updates && job->updates[item].step == 1 ? ACCESS_REPLACE : job->access;
}

static void visit_next_tile(void *context, int64_t stage) {
    (void)stage;
    sweep *job = context;
    store *tiles = job->optimizer->store;
    struct position *next = &job->next[store_turn(tiles)];
    flat_tensor *flat = tensor_of(job, next->item);
    matrix state = store_acquire(tiles, &flat->state, next->tile, access_of(job, next->item));
    if (store_turn(tiles) == TURN_RUN && !store_has_failed(tiles)) {
        int64_t first = next->tile * flat->state.tile_rows * flat->columns;
        int64_t elements = min64(state.rows * flat->columns, flat->elements - first);
        job->stopped =
            !job->work(job, (osp_window){next->item, first, .elements = elements}, state);
    }
    store_release(tiles, &flat->state, next->tile);
    if (++next->tile == tensor_tiles(&flat->state))
        *next = (struct position){.item = next->item + 1};
}

static bool was_stopped(void *context) {
    return ((const sweep *)context)->stopped;
}

static bool run_sweep(sweep *job, osp_error *error) {
    osp_optimizer *self = job->optimizer;
    if (!optimizer_is_usable(self, error))
        return false;
    int64_t tiles = 0;
    for (size_t i = 0; i < job->count; i++) {
        if (tensor_index(job, i) >= (size_t)tensor_count(self))
            return FAIL(error, OSP_ERROR_USAGE, "there is no tensor %zu", tensor_index(job, i));
        if (access_of(job, i) != ACCESS_REPLACE && !tensor_of(job, i)->state.written)
            return FAIL(error, OSP_ERROR_USAGE, "tensor %zu has had no first step, and no load",
                        tensor_index(job, i));
        tiles += tensor_tiles(&tensor_of(job, i)->state);
    }
    osp_observer watcher = {.context = job, .should_stop = was_stopped};
    if (store_run(self->store, tiles, visit_next_tile, job, &watcher, error))
        return true;
    if (job->access != ACCESS_READ || store_has_failed(self->store))
        self->failure = *error;
    return false;
}

static float *window_part(const osp_optimizer *self, int part) {
    return (float *)(void *)self->window.base + part * self->plan.demand.geometry.tile_elements;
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

// Steps the first `columns` of some rows.
static void step_rows(backend *device, const adam_step *step, matrix state, matrix weights,
                      matrix gradient, int64_t columns) {
    matrix parts[STATE_PARTS];
    for (int part = 0; part < state_parts(weights.type); part++)
        parts[part] = matrix_columns(state, part * weights.columns, columns);
    weights.columns = gradient.columns = columns;
    if (weights.type == DTYPE_F32)
        device->ops.adam(device, step, (master){weights, NO_MATRIX}, parts[FIRST_MOMENT],
                         parts[SECOND_MOMENT], gradient);
    else
        device->ops.adam_mirrored(device, step, parts[MASTER_WEIGHTS], weights, parts[FIRST_MOMENT],
                                  parts[SECOND_MOMENT], gradient);
}

static bool step_tile(const sweep *job, osp_window window, matrix state) {
    backend *device = job->optimizer->device;
    const osp_update *update = &job->updates[window.item];
    const flat_tensor *flat = tensor_of(job, window.item);
    dtype gradient_type = dtype_of(update->gradient_type);
    if (update->weights) {
        window.weights = (char *)update->weights + window.first * dtype_bytes(flat->type);
        window.gradient = (char *)update->gradient + window.first * dtype_bytes(gradient_type);
    } else {
        window.weights = window_part(job->optimizer, 0);
        window.gradient = window_part(job->optimizer, 1);
        if (!job->mover->fill(job->mover->context, &window))
            return false;
    }
    if (update->step == 1) // a master of zero gives way to its weight
        device->ops.zero(device, state);

    adam_step step = step_of(update);
    int64_t rows = window.elements / flat->columns, left = window.elements % flat->columns;
    matrix weights = matrix_dense(window.weights, flat->type, rows, flat->columns);
    matrix gradient = matrix_dense(window.gradient, gradient_type, rows, flat->columns);
    step_rows(device, &step, matrix_rows(state, 0, rows), weights, gradient, flat->columns);
    if (left)
        step_rows(device, &step, matrix_rows(state, rows, 1), matrix_rows(weights, rows, 1),
                  matrix_rows(gradient, rows, 1), left);
    return update->weights || job->mover->drain(job->mover->context, &window);
}

// The first rule that an update breaks, or NULL. NaN breaks each rule.
static const char *broken_rule(const osp_update *update, const osp_mover *mover) {
    if (update->step < 1)
        return "steps count from 1";
    if (!(update->beta1 >= 0 && update->beta1 < 1 && update->beta2 >= 0 && update->beta2 < 1))
        return "each beta must be at least 0 and below 1";
    if (!isfinite(update->learning_rate + update->weight_decay + update->epsilon +
                  update->gradient_scale))
        return "the learning rate, weight decay, epsilon and gradient scale must be finite";
    if ((unsigned)update->gradient_type > OSP_F16)
        return "the gradient's type must be an osp_type";
    if (update->weights ? !update->gradient : !(mover && mover->fill && mover->drain))
        return "it needs weights and a gradient, or a mover that fills and drains";
    return NULL;
}

bool osp_optimizer_step(osp_optimizer *self, const osp_update *updates, size_t count,
                        const osp_mover *mover, osp_error *error) {
    for (size_t i = 0; i < count; i++) {
        const char *rule = broken_rule(&updates[i], mover);
        if (rule)
            return FAIL(error, OSP_ERROR_USAGE, "cannot step tensor %zu: %s", updates[i].tensor,
                        rule);
    }
    sweep job = {self, mover, ACCESS_UPDATE, step_tile, count, .updates = updates};
    return run_sweep(&job, error);
}

// ---- Saving and loading ----

static osp_window with_state(const sweep *job, osp_window window) {
    window.first_moment = window_part(job->optimizer, FIRST_MOMENT);
    window.second_moment = window_part(job->optimizer, SECOND_MOMENT);
    if (state_parts(tensor_of(job, window.item)->type) > MASTER_WEIGHTS)
        window.master = window_part(job->optimizer, MASTER_WEIGHTS);
    return window;
}

// Whole rows are copied: the window has room for the padding of the last.
static void copy_state(const sweep *job, size_t item, matrix state) {
    backend *device = job->optimizer->device;
    const flat_tensor *flat = tensor_of(job, item);
    for (int part = 0; part < state_parts(flat->type); part++) {
        matrix stored = matrix_columns(state, part * flat->columns, flat->columns);
        matrix shown =
            matrix_dense(window_part(job->optimizer, part), DTYPE_F32, state.rows, flat->columns);
        bool out = job->access == ACCESS_READ;
        device->ops.convert(device, out ? shown : stored, out ? stored : shown);
    }
}

static bool save_tile(const sweep *job, osp_window window, matrix state) {
    window = with_state(job, window);
    copy_state(job, window.item, state);
    return job->mover->drain(job->mover->context, &window);
}

static bool load_tile(const sweep *job, osp_window window, matrix state) {
    window = with_state(job, window);
    if (!job->mover->fill(job->mover->context, &window))
        return false;
    copy_state(job, window.item, state);
    return true;
}

bool osp_optimizer_save(osp_optimizer *self, const size_t *tensors, size_t count,
                        const osp_mover *mover, osp_error *error) {
    if (!mover || !mover->drain)
        return FAIL(error, OSP_ERROR_USAGE, "saving needs a mover that drains");
    sweep job = {self, mover, ACCESS_READ, save_tile, count, .tensors = tensors};
    return run_sweep(&job, error);
}

bool osp_optimizer_load(osp_optimizer *self, const size_t *tensors, size_t count,
                        const osp_mover *mover, osp_error *error) {
    if (!mover || !mover->fill)
        return FAIL(error, OSP_ERROR_USAGE, "loading needs a mover that fills");
    sweep job = {self, mover, ACCESS_REPLACE, load_tile, count, .tensors = tensors};
    return run_sweep(&job, error);
}
