// Making and freeing arrays.
#include "offload/heap.h"

#include <assert.h>
#include <stdlib.h>
#include <unistd.h>

#define MOST_BYTES ((int64_t)1 << 46)
#define LEAST_MIRRORED_BYTES (4 * MIB)

// A part that is whole pages is read without a byte of its neighbours.
static int64_t page_bytes_for(const osp_heap *heap, int64_t part_bytes) {
    int64_t most = heap->layout.page_bytes, unit = max64(sysconf(_SC_PAGESIZE), IO_ALIGNMENT);
    if (!part_bytes)
        return most;
    int64_t least = min64(64 * KIB, most);
    for (int64_t bytes = most; bytes >= least; bytes -= unit)
        if (part_bytes % bytes == 0)
            return bytes;
    return max64(least, min64(round_down(part_bytes / 16, unit), most));
}

// Copying a large weight out of a staging slot costs as much as multiplying a token by it. An f32
// array stays aligned all the same, since MKL's sums depend on the alignment of their operands.
static bool can_mirror_source(const osp_array_form *form) {
    return form->bytes >= LEAST_MIRRORED_BYTES && !form->part_bytes && form->source_count == 1 &&
           form->type != OSP_F32 && form->sources->type == form->type &&
           form->sources->offset >= 0 && form->sources->offset % 2 == 0;
}

static source_file *open_source(osp_heap *heap, const char *path, osp_error *error) {
    // A file that was replaced under the same name is another.
    struct stat named, opened;
    bool exists = !stat(path, &named);
    for (source_file *each = heap->files; each && exists; each = each->next)
        if (!strcmp(io_file_path(each->file), path) && io_file_status(each->file, &opened) &&
            opened.st_ino == named.st_ino)
            return each;
    source_file *added = calloc(1, sizeof *added);
    if (!(added || FAIL_MEMORY(error)) || !(added->file = io_file_open(heap->io, path, error))) {
        free(added);
        return NULL;
    }
    added->next = heap->files;
    return heap->files = added;
}

static void close_source(osp_heap *heap, source_file *closed) {
    if (--closed->sources)
        return;
    source_file **link = &heap->files;
    while (*link != closed)
        link = &(*link)->next;
    *link = closed->next;
    io_file_close(closed->file);
    free(closed);
}

static bool take_sources(osp_array *self, const osp_array_form *form, osp_error *error) {
    if (!form->source_count)
        return true;
    if (!(self->sources = calloc(form->source_count, sizeof *self->sources)))
        return FAIL_MEMORY(error);
    int64_t first = 0;
    for (const osp_source *given = form->sources; given < form->sources + form->source_count;
         first += given++->bytes) {
        bool cut = given->type != form->type && (first | given->bytes) % dtype_bytes(self->type);
        if (given->offset < 0 || given->offset > MOST_BYTES || given->bytes < 1 ||
            given->bytes > self->bytes - first || (unsigned)given->type > OSP_F16 || cut)
            return FAIL(error, OSP_ERROR_USAGE, "source %lld does not fit its array",
                        (long long)self->source_count);
        source_file *from = open_source(self->heap, given->path, error);
        if (!from)
            return false;
        from->sources++;
        self->sources[self->source_count++] =
            (array_source){from, given->offset, first, given->bytes, dtype_of(given->type)};
    }
    return first == self->bytes ||
           FAIL(error, OSP_ERROR_USAGE, "the sources hold %lld bytes, and their array %lld",
                (long long)first, (long long)self->bytes);
}

// So that admitting a page needs no allocation.
static bool grow_resident_list(osp_heap *heap, int64_t pages, osp_error *error) {
    if (pages <= heap->resident_capacity)
        return true;
    page **grown = realloc(heap->resident, (size_t)(2 * pages) * sizeof(page *));
    if (!grown)
        return FAIL_MEMORY(error);
    heap->resident = grown;
    heap->resident_capacity = 2 * pages;
    return true;
}

static void join_activations(osp_array *self) {
    osp_heap *heap = self->heap;
    if ((self->earlier = heap->latest_activation))
        self->earlier->later = self;
    heap->latest_activation = self;
    // The backward pass will want it about when it wants the weight that was used last.
    for (page *each = self->pages; each < self->pages + self->page_count; each++) {
        each->next_use = heap->history.latest_gap ? NEXT_FORESEEN : NEXT_UNKNOWN;
        each->gap = (int32_t)heap->history.latest_gap;
    }
}

static void leave_activations(osp_array *self) {
    if (self->earlier)
        self->earlier->later = self->later;
    *(self->later ? &self->later->earlier : &self->heap->latest_activation) = self->earlier;
}

osp_array *array_new(osp_heap *heap, const osp_array_form *form, osp_error *error) {
    if (form->bytes < 0 || form->bytes > MOST_BYTES || form->part_bytes < 0 ||
        (unsigned)form->use >= ARRAY_USES || (unsigned)form->type > OSP_F16) {
        error_set(error, OSP_ERROR_USAGE, "an array has up to 2^46 bytes, an osp_use and osp_type");
        return NULL;
    }
    int64_t page_bytes = page_bytes_for(heap, form->part_bytes);
    bool mirrors_source = can_mirror_source(form);
    int64_t lead_bytes = mirrors_source ? form->sources->offset % IO_ALIGNMENT : 0;
    int64_t count = divide_up(lead_bytes + form->bytes, page_bytes);
    size_t own_bytes = sizeof(osp_array) + (size_t)count * sizeof(page);
    int64_t table_bytes = (int64_t)(own_bytes + (size_t)count * 2 * sizeof(page *) +
                                    form->source_count * sizeof(array_source));
    if (!heap_check_budget(heap, heap->required_bytes, form->bytes, error) ||
        !grow_resident_list(heap, heap->page_count + count, error))
        return NULL;
    if (!heap_make_room(heap, table_bytes, FOR_NOW) && !heap_check_failure(heap, error))
        return NULL;
    osp_array *self = malloc(own_bytes);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    *self = (osp_array){.heap = heap,
                        .references = 1,
                        .use = form->use,
                        .chosen = form->part_bytes > 0,
                        .type = dtype_of(form->type),
                        .bytes = form->bytes,
                        .page_bytes = page_bytes,
                        .page_count = count,
                        .table_bytes = table_bytes,
                        .lead_bytes = lead_bytes,
                        .mirrors_source = mirrors_source,
                        .spill_offset = -1};
    for (int64_t i = 0; i < count; i++)
        self->pages[i] = (page){self, .used_at = heap->history.now, .place = -1,
                                .home = form->source_count ? HOME_SOURCES : HOME_ZEROS};
    heap->references++;
    heap->page_count += count;
    heap->table_bytes += table_bytes;
    heap_note_growth(heap);
    heap->array_bytes += array_footprint(self);
    if (self->use == OSP_ACTIVATIONS)
        join_activations(self);
    if (arena_map_sparse(&self->memory, lead_bytes + self->bytes, array_has_huge_pages(self),
                         error) &&
        take_sources(self, form, error))
        return self;
    array_release(self);
    return NULL;
}

void array_clear(osp_array *self) {
    for (page *each = self->pages; each < self->pages + self->page_count; each++) {
        assert(!each->pins);
        transfers_await_page(each);
        each->dirty = false;
        each->home = HOME_ZEROS;
        if (page_is_resident(each))
            page_drop(each);
    }
}

void array_release(osp_array *self) {
    if (!self)
        return;
    // An update holds its weights and its state. It matters while anyone else holds either.
    if (--self->references) {
        osp_array *weights = self->awaited_by ? self->awaited_by : self;
        if (weights->update.stale_pages && weights->references == 1 &&
            weights->update.state[FIRST_MOMENT]->references == 1)
            update_end(weights);
        return;
    }
    osp_heap *heap = self->heap;
    array_clear(self);
    history_forget(self);
    spill_release(self);
    if (self->use == OSP_ACTIVATIONS)
        leave_activations(self);
    for (int64_t i = 0; i < self->source_count; i++)
        close_source(heap, self->sources[i].from);
    heap->references--;
    heap->page_count -= self->page_count;
    heap->table_bytes -= self->table_bytes;
    heap->array_bytes -= array_footprint(self);
    arena_unmap(&self->memory);
    free(self->sources);
    free(self);
}

osp_array *osp_array_new(osp_heap *heap, const osp_array_form *form, osp_error *error) {
    heap_lock(heap);
    osp_array *array = array_new(heap, form, error);
    heap_unlock(heap);
    return array;
}

void osp_array_free(osp_array *array) {
    if (!array)
        return;
    osp_heap *heap = array->heap;
    heap_lock(heap);
    array_release(array);
    heap_unlock(heap);
}

void *osp_array_address(const osp_array *array) {
    return array_data(array);
}
