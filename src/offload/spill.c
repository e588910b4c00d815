// Places in the spill files. An array gets one when it is first written out, in the first gap that
// is long enough. A file ends with its last array, which gives the disk back.
#include "offload/heap.h"

static int64_t length_of(const osp_array *array) {
    return array_footprint(array);
}

static int64_t end_of(const osp_array *array) {
    return array ? array->spill_offset + length_of(array) : 0;
}

// The array after which `bytes` go; NULL for the start of the file.
static osp_array *find_gap(const heap_spill *spill, int64_t bytes) {
    if (end_of(spill->last) - spill->used_bytes >= bytes)
        for (osp_array *each = spill->first; each; each = each->spill_after)
            if (each->spill_offset - end_of(each->spill_before) >= bytes)
                return each->spill_before;
    return spill->last;
}

static void close_if_empty(heap_spill *spill) {
    if (spill->first)
        return;
    io_file_close(spill->file);
    *spill = (heap_spill){0};
}

bool spill_reserve(osp_array *array, osp_error *error) {
    if (array->spill_offset >= 0)
        return true;
    osp_heap *heap = array->heap;
    heap_spill *spill = &heap->spills[array->use];
    if (!spill->file && !(spill->file = io_file_open_spill(heap->io, heap->folder.text, error)))
        return false;
    osp_array *before = find_gap(spill, length_of(array));
    int64_t end = end_of(before) + length_of(array);
    if (!io_file_reserve(spill->file, end, error)) {
        close_if_empty(spill);
        return false;
    }
    spill->bytes = max64(spill->bytes, end);
    spill->used_bytes += length_of(array);
    array->spill_offset = end_of(before);
    osp_array **link = before ? &before->spill_after : &spill->first;
    array->spill_before = before;
    array->spill_after = *link;
    *(*link ? &(*link)->spill_before : &spill->last) = array;
    *link = array;
    return true;
}

void spill_release(osp_array *array) {
    if (array->spill_offset < 0)
        return;
    heap_spill *spill = &array->heap->spills[array->use];
    osp_array *before = array->spill_before, *after = array->spill_after;
    *(before ? &before->spill_after : &spill->first) = after;
    *(after ? &after->spill_before : &spill->last) = before;
    spill->used_bytes -= length_of(array);
    close_if_empty(spill);
}
