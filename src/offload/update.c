// Adam for flat tensors, at once or a page at a time.
//
// Clipping needs every gradient before any update, so an update that ran in the step would leave
// the cores waiting for the disk. Instead the step marks the weights' pages stale, and each is
// updated when the next pass pins it, with its gradient and its state read ahead beside it.
#include "offload/heap.h"

// The threads share a tensor by rows of so many.
enum { ROW_ELEMENTS = 4096 };

void adam_apply(backend *device, const adam_step *step, int64_t elements, void *weights, dtype type,
                const void *gradient, dtype gradient_type, void *const *state) {
    for (int64_t done = 0, rows, columns; done < elements; done += rows * columns) {
        columns = min64(elements - done, ROW_ELEMENTS);
        rows = (elements - done) / columns;
        matrix values =
            matrix_dense((char *)weights + done * dtype_bytes(type), type, rows, columns);
        matrix slopes = matrix_dense((char *)gradient + done * dtype_bytes(gradient_type),
                                     gradient_type, rows, columns);
        matrix parts[STATE_PARTS];
        for (int part = 0; part < state_parts(type); part++)
            parts[part] = matrix_dense((float *)state[part] + done, DTYPE_F32, rows, columns);
        if (type == DTYPE_F32)
            device->ops.adam(device, step, (master){values, NO_MATRIX}, parts[FIRST_MOMENT],
                             parts[SECOND_MOMENT], slopes);
        else
            device->ops.adam_mirrored(device, step, parts[MASTER_WEIGHTS], values,
                                      parts[FIRST_MOMENT], parts[SECOND_MOMENT], slopes);
    }
}

static void enlist(osp_array *operand, osp_array *weights) {
    operand->references++;
    operand->awaited_by = weights;
}

void update_defer(osp_array *weights, pending_update update) {
    update.stale_pages = weights->page_count;
    weights->update = update;
    weights->references++;
    enlist(update.gradient, weights);
    for (int part = 0; part < state_parts(update.type); part++)
        enlist(update.state[part], weights);
    FOR_EACH_PAGE (each, span_of_all(weights)) {
        each->stale = true;
    }
}

static void discharge(osp_array *operand) {
    operand->awaited_by = NULL;
    array_release(operand);
}

void update_end(osp_array *weights) {
    pending_update ended = weights->update;
    weights->update = (pending_update){0};
    discharge(ended.gradient);
    for (int part = 0; part < state_parts(ended.type); part++)
        discharge(ended.state[part]);
    array_release(weights);
}

size_t update_operands(page *stale, osp_span spans[2 + STATE_PARTS]) {
    const pending_update *update = &stale->array->update;
    int64_t size = dtype_bytes(update->type), gradient_size = dtype_bytes(update->gradient_type);
    int64_t first = page_offset(stale) / size, elements = page_length(stale) / size;
    size_t count = 0;
    spans[count++] = (osp_span){stale->array, first * size, elements * size, .write = true};
    spans[count++] =
        (osp_span){update->gradient, first * gradient_size, .bytes = elements * gradient_size};
    for (int part = 0; part < state_parts(update->type); part++)
        spans[count++] = (osp_span){update->state[part], first * 4, elements * 4, .write = true};
    return count;
}

// A gradient that only its update still holds need not be written once it is used.
static void spare_writing(osp_span gradient) {
    FOR_EACH_PAGE (each, gradient) {
        if (gradient.array->references == 1 && span_covers(gradient, each) && !each->transfers)
            each->dirty = false;
    }
}

static bool settle_page(page *stale, osp_span ahead, osp_error *error) {
    osp_heap *heap = stale->array->heap;
    pending_update *update = &stale->array->update;
    osp_span spans[2 + STATE_PARTS];
    size_t count = update_operands(stale, spans);
    if (!heap_fits_all(heap) && read_spans_ahead(&ahead, 1))
        read_history_ahead(heap);
    if (!spans_hold(spans, count, HOLD_PLAIN, error))
        return false;
    void *data[2 + STATE_PARTS] = {0};
    for (size_t i = 0; i < count; i++)
        data[i] = array_data(spans[i].array) + spans[i].first;
    adam_apply(heap->device, &update->step, spans->bytes / dtype_bytes(update->type), data[0],
               update->type, data[1], update->gradient_type, data + 2);
    stale->stale = false;
    update->stale_pages--;
    for (size_t i = 1; i < count; i++)
        span_leave_behind(spans[i]);
    spare_writing(spans[1]);
    spans_let_go(spans, count);
    return true;
}

bool update_settle(osp_span weights, osp_error *error) {
    osp_array *array = weights.array;
    if (!array->update.stale_pages)
        return true;
    FOR_EACH_PAGE (each, weights) {
        int64_t first = page_offset(each);
        osp_span rest = {array, first, .bytes = weights.first + weights.bytes - first};
        if (each->stale && !settle_page(each, rest, error))
            return false;
    }
    if (!array->update.stale_pages)
        update_end(array);
    return true;
}

bool update_settle_all(osp_array *array, osp_error *error) {
    osp_array *weights = array->awaited_by ? array->awaited_by : array;
    weights->references++; // its update may hold the last one
    bool settled = update_settle(span_of_all(weights), error);
    array_release(weights);
    return settled;
}
