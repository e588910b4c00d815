// An optimizer's lifetime, and the arrays of its state.
#include "offload/optimizer.h"

#include "io/disk.h"

#include <stdlib.h>

#define MOST_ELEMENTS ((int64_t)1 << 44)

osp_optimizer *osp_optimizer_open_in(osp_heap *heap, osp_error *error) {
    osp_optimizer *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    heap_lock(self->heap = heap);
    heap->references++;
    heap->optimizers++;
    heap_unlock(heap);
    return self;
}

static void keep_only(osp_optimizer *self, int64_t count) {
    for (int64_t i = count; i < tensor_count(self); i++)
        for (int part = 0; part < STATE_PARTS; part++)
            array_release(tensor_at(self, (size_t)i)->state[part]);
    buffer_truncate(&self->tensors, (size_t)count * sizeof(flat_tensor));
}

void osp_optimizer_close(osp_optimizer *optimizer) {
    if (!optimizer)
        return;
    osp_heap *heap = optimizer->heap;
    heap_lock(heap);
    keep_only(optimizer, 0);
    frames_release_idle(heap);
    heap->optimizers--;
    heap->references--;
    heap_unlock(heap);
    buffer_free(&optimizer->tensors);
    free(optimizer);
}

bool optimizer_is_usable(const osp_optimizer *self, osp_error *error) {
    return self->failure.status == OSP_OK ||
           FAIL(error, OSP_ERROR_USAGE, "the optimizer's state was lost earlier: %s",
                self->failure.message);
}

osp_optimizer_usage osp_optimizer_measure(const osp_optimizer *optimizer) {
    osp_heap_usage heap = osp_heap_measure(optimizer->heap);
    return (osp_optimizer_usage){.offload_dir = heap.offload_dir,
                                 .budget_bytes = heap.budget_bytes,
                                 .memory_bytes = heap.peak_memory_bytes,
                                 .disk_bytes = heap.disk_bytes,
                                 .disk_read_bytes = heap.disk_read_bytes,
                                 .disk_written_bytes = heap.disk_written_bytes};
}

static bool check_tensors(const osp_heap *heap, const osp_flat_tensor *tensors, size_t count,
                          osp_error *error) {
    int64_t bytes = 0;
    for (const osp_flat_tensor *given = tensors; given < tensors + count; given++) {
        if (given->elements < 1 || given->elements > MOST_ELEMENTS ||
            (unsigned)given->type > OSP_F16)
            return FAIL(error, OSP_ERROR_USAGE,
                        "a tensor has from 1 to 2^44 elements of an osp_type, not %lld of type %d",
                        (long long)given->elements, (int)given->type);
        bytes += 4 * given->elements * state_parts(dtype_of(given->type));
        bytes = min64(bytes, (int64_t)1 << 56);
    }
    return heap_check_budget(heap, heap->required_bytes, bytes, error);
}

static bool append_tensor(osp_optimizer *self, osp_flat_tensor given, osp_error *error) {
    BUFFER_PUSH(&self->tensors, flat_tensor, {given.elements, .type = dtype_of(given.type)});
    if (!buffer_check(&self->tensors, error))
        return false;
    flat_tensor *flat = tensor_at(self, (size_t)tensor_count(self) - 1);
    osp_array_form form = {.bytes = 4 * given.elements, .use = OSP_OPTIMIZER_STATE};
    for (int part = 0; part < state_parts(flat->type); part++)
        if (!(flat->state[part] = array_new(self->heap, &form, error)))
            return false;
    return true;
}

// A disk that is too small is found now, and not in the middle of a step.
static bool reserve_disk(const osp_optimizer *self, osp_error *error) {
    const char *folder = self->heap->folder.text;
    int64_t bytes = 0;
    for (size_t i = 0; i < (size_t)tensor_count(self); i++)
        for (int part = 0; part < state_parts(tensor_at(self, i)->type); part++)
            if (tensor_at(self, i)->state[part]->spill_offset < 0)
                bytes += round_up(tensor_at(self, i)->state[part]->bytes, IO_ALIGNMENT);
    if (!disk_allows_spills(folder, error) ||
        !disk_require(folder, bytes, "the optimizer's state", error))
        return false;
    for (size_t i = 0; i < (size_t)tensor_count(self); i++)
        for (int part = 0; part < state_parts(tensor_at(self, i)->type); part++)
            if (!spill_reserve(tensor_at(self, i)->state[part], error))
                return false;
    return true;
}

bool osp_optimizer_add(osp_optimizer *self, const osp_flat_tensor *tensors, size_t count,
                       osp_error *error) {
    if (!optimizer_is_usable(self, error))
        return false;
    if (!count)
        return true;
    heap_lock(self->heap);
    int64_t before = tensor_count(self);
    bool done = check_tensors(self->heap, tensors, count, error);
    for (size_t i = 0; done && i < count; i++)
        done = append_tensor(self, tensors[i], error);
    done = done && (heap_fits_all(self->heap) || reserve_disk(self, error));
    if (!done)
        keep_only(self, before);
    heap_unlock(self->heap);
    return done;
}
