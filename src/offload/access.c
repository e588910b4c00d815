// Pinning spans of arrays, and copying to and from them.
#include "offload/heap.h"

static bool check_span(osp_span span, osp_error *error) {
    return span_is_valid(span) ||
           FAIL(error, OSP_ERROR_USAGE, "%lld bytes from byte %lld are not within an array of %lld",
                (long long)span.bytes, (long long)span.first, (long long)span.array->bytes);
}

// Invariant 5.
static bool settle_for(osp_span span, osp_error *error) {
    osp_array *array = span.array;
    return (!span.write || !array->awaited_by || update_settle_all(array, error)) &&
           update_settle(span, error);
}

static bool refuse_for_room(osp_heap *heap, const osp_span *spans, size_t count, osp_error *error) {
    if (!heap_check_failure(heap, error))
        return false;
    int64_t bytes = heap->borrowed_bytes;
    for (int64_t i = 0; i < heap->resident_count; i++)
        bytes += page_footprint(heap->resident[i]); // all that is left is pinned
    for (size_t i = 0; i < count; i++)
        FOR_EACH_PAGE (each, spans[i]) {
            bytes += page_is_resident(each) ? 0 : page_footprint(each);
        }
    return heap_check_budget(heap, bytes, 0, error) &&
           FAIL(error, OSP_ERROR_BUDGET, "the budget has no room to pin more");
}

// Invariant 3.
static void await_span(osp_span span, hold_mode mode) {
    FOR_EACH_PAGE (each, span) {
        while (each->transfers && (span.write || !each->leaving)) {
            if (mode == HOLD_FORESEEING)
                read_history_ahead(span.array->heap);
            if (each->transfers)
                transfers_await_oldest(span.array->heap);
        }
    }
}

// Brings in the pages that `replaced` picks: those that need no read, or the others.
static bool admit_spans(const osp_span *spans, size_t count, hold_mode mode, bool replaced) {
    for (size_t i = 0; i < count; i++)
        FOR_EACH_PAGE (each, spans[i]) {
            if (!page_is_resident(each) &&
                replaced == (mode == HOLD_REPLACING && span_covers(spans[i], each)) &&
                !page_admit(each, FOR_NOW, replaced))
                return false;
        }
    return true;
}

bool spans_hold(const osp_span *spans, size_t count, hold_mode mode, osp_error *error) {
    osp_heap *heap = spans->array->heap;
    transfers_collect(heap);
    for (size_t i = 0; i < count; i++)
        FOR_EACH_PAGE (each, spans[i]) {
            each->pins++;
        }
    bool admitted = admit_spans(spans, count, mode, false);
    for (size_t i = 0; i < count; i++)
        await_span(spans[i], mode);
    admitted = admitted && (mode != HOLD_REPLACING || admit_spans(spans, count, mode, true));
    bool held =
        admitted ? heap_check_failure(heap, error) : refuse_for_room(heap, spans, count, error);
    for (size_t i = 0; i < count; i++)
        FOR_EACH_PAGE (each, spans[i]) {
            each->dirty |= held && spans[i].write;
            each->pins -= !held;
            bool maybe_unread = !held && mode == HOLD_REPLACING && page_is_resident(each);
            if (maybe_unread && !each->dirty && !each->pins && !each->transfers)
                page_drop(each);
        }
    return held;
}

void spans_let_go(const osp_span *spans, size_t count) {
    for (size_t i = 0; i < count; i++)
        FOR_EACH_PAGE (each, spans[i]) {
            each->pins--;
        }
    heap_write_behind(spans->array->heap);
}

static bool pin(osp_heap *heap, osp_span *spans, size_t count, osp_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (spans[i].array->heap != heap)
            return FAIL(error, OSP_ERROR_USAGE, "spans of two heaps cannot be pinned together");
        if (!check_span(spans[i], error))
            return false;
    }
    for (size_t i = 0; i < count; i++) {
        history_note(spans[i]);
        if (!settle_for(spans[i], error))
            return false;
    }
    if (!spans_hold(spans, count, HOLD_FORESEEING, error))
        return false;
    for (size_t i = 0; i < count; i++) {
        spans[i].held = true;
        spans[i].array->references++;
    }
    if (heap->resident_count < heap->page_count) {
        read_gradient_ahead(spans[0]);
        read_history_ahead(heap);
    }
    return true;
}

bool osp_pin(osp_span *spans, size_t count, osp_error *error) {
    if (!count)
        return true;
    osp_heap *heap = spans->array->heap;
    heap_lock(heap);
    bool pinned = pin(heap, spans, count, error);
    heap_unlock(heap);
    return pinned;
}

void osp_unpin(osp_span *spans, size_t count) {
    if (!count || !spans->held)
        return;
    osp_heap *heap = spans->array->heap;
    heap_lock(heap);
    spans_let_go(spans, count);
    for (size_t i = 0; i < count; i++) {
        spans[i].held = false;
        array_release(spans[i].array);
    }
    heap_unlock(heap);
}

void osp_prefetch(const osp_span *spans, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!span_is_valid(spans[i]) || spans[i].array->heap != spans->array->heap)
            return;
    if (!count)
        return;
    osp_heap *heap = spans->array->heap;
    heap_lock(heap);
    transfers_collect(heap);
    (void)read_spans_ahead(spans, count);
    heap_unlock(heap);
}

// ---- Caching

osp_span osp_unfilled(osp_span pinned) {
    osp_span unfilled = {.array = pinned.array};
    if (!span_is_valid(pinned))
        return unfilled;
    heap_lock(pinned.array->heap);
    FOR_EACH_PAGE (each, pinned) {
        if (each->filled)
            continue;
        unfilled.first = unfilled.bytes ? unfilled.first : page_offset(each);
        unfilled.bytes = page_offset(each) + page_length(each) - unfilled.first;
    }
    heap_unlock(pinned.array->heap);
    return unfilled;
}

void osp_set_filled(osp_span span, bool filled) {
    if (!span_is_valid(span))
        return;
    heap_lock(span.array->heap);
    FOR_EACH_PAGE (each, span) {
        each->filled =
            filled && page_is_resident(each) && (each->filled || span_covers(span, each));
    }
    heap_unlock(span.array->heap);
}

// ---- Copying

// The part of a span that lies in one of its pages.
static osp_span part_in(osp_span span, const page *one) {
    int64_t end = min64(span.first + span.bytes, page_offset(one) + page_length(one));
    span.first = max64(span.first, page_offset(one));
    span.bytes = end - span.first;
    return span;
}

static bool read_run(osp_span run, char *to, osp_error *error) {
    osp_array *array = run.array;
    // A number that is converted cannot be read in part.
    bool ragged = array->sources && (run.first | run.bytes) % dtype_bytes(array->type);
    FOR_EACH_PAGE (each, run) {
        osp_span part = part_in(run, each);
        char *place = to + (part.first - run.first);
        if (each->stale)
            (void)read_spans_ahead(
                &(osp_span){array, part.first, run.bytes - (place - to), false, false}, 1);
        if (!update_settle(part, error))
            return false;
        if (!page_is_resident(each) && !ragged && !heap_fits_all(array->heap)) {
            transfer_read(array, part.first, part.bytes, place, NULL);
            continue;
        }
        if (!spans_hold(&part, 1, HOLD_PLAIN, error))
            return false;
        memcpy(place, array_data(array) + part.first, (size_t)part.bytes);
        spans_let_go(&part, 1);
    }
    return true;
}

bool osp_array_read(osp_array *array, const int64_t *firsts, size_t count, int64_t bytes, void *to,
                    osp_error *error) {
    osp_heap *heap = array->heap;
    heap_lock(heap);
    bool done = true;
    for (size_t i = 0; done && i < count; i++) {
        osp_span run = {array, firsts[i], .bytes = bytes};
        done = check_span(run, error);
        if (done && heap_fits_all(heap) && heap->resident_count < heap->page_count)
            (void)read_spans_ahead(&run, 1);
        done = done && read_run(run, (char *)to + (int64_t)i * bytes, error);
    }
    if (array->use == OSP_ACTIVATIONS)
        read_activations_ahead(array);
    transfers_await_copies(heap);
    done = done && heap_check_failure(heap, error);
    if (done)
        heap_note_copied(heap, (int64_t)count * bytes);
    heap_unlock(heap);
    return done;
}

static bool write_run(osp_span run, const char *from, osp_error *error) {
    FOR_EACH_PAGE (each, run) {
        osp_span part = part_in(run, each);
        if (!settle_for(part, error) || !spans_hold(&part, 1, HOLD_REPLACING, error))
            return false;
        memcpy(array_data(run.array) + part.first, from + (part.first - run.first),
               (size_t)part.bytes);
        spans_let_go(&part, 1);
    }
    return true;
}

bool osp_array_write(osp_array *array, int64_t first, int64_t bytes, const void *from,
                     osp_error *error) {
    osp_heap *heap = array->heap;
    osp_span run = {array, first, bytes, .write = true};
    heap_lock(heap);
    bool done = check_span(run, error) && write_run(run, from, error);
    if (done)
        heap_note_copied(heap, bytes);
    heap_unlock(heap);
    return done;
}
