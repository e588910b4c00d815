// A heap's lifetime, and its budget.
#include "offload/heap.h"

#include "base/machine.h"
#include "base/pool.h"
#include "io/disk.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// The I/O threads, and the allocator's slack.
#define OWN_BYTES MIB
#define LEAST_CAPACITY_BYTES MIB
// A page's update pins some 16 pages, and the pages at the ends of a span reach beyond it.
enum { PAGES_IN_BUDGET = 64, SPARE_PAGES = 24 };

static int64_t clamp64(int64_t value, int64_t least, int64_t most) {
    return max64(least, min64(value, most));
}

// Threads get an eighth of the budget at most. Adam touches none of their scratch memory.
static int64_t stack_bytes(int64_t budget_bytes, int64_t threads) {
    return clamp64(budget_bytes / 8, POOL_STACK_BYTES, threads * POOL_STACK_BYTES);
}

static heap_layout lay_out(int64_t budget_bytes, int64_t threads) {
    int64_t room = budget_bytes - OWN_BYTES - stack_bytes(budget_bytes, threads);
    heap_layout layout = {.page_bytes = max64(16 * KIB, sysconf(_SC_PAGESIZE))};
    while (layout.page_bytes < HUGE_PAGE_BYTES && 2 * layout.page_bytes * PAGES_IN_BUDGET <= room)
        layout.page_bytes *= 2;
    layout.staging_slots = clamp64(room / 16 / layout.page_bytes, 4, 24);
    layout.history_entries = clamp64(room / (4 * KIB), 2048, 65536);
    layout.capacity_bytes = room - layout.staging_slots * (layout.page_bytes + IO_ALIGNMENT) -
                            layout.history_entries * (int64_t)sizeof(history_entry);
    return layout;
}

static int64_t spare_bytes(heap_layout layout) {
    return SPARE_PAGES * layout.page_bytes;
}

// Larger pages take a smaller table. With `strictly`, every larger budget would do too.
static bool would_do(const osp_heap *self, int64_t budget_bytes, int64_t pinned_bytes,
                     int64_t new_bytes, bool strictly) {
    heap_layout layout = lay_out(budget_bytes, self->threads);
    int64_t entry_bytes = sizeof(page) + 2 * sizeof(page *);
    int64_t more_pages = (self->array_bytes + new_bytes) / layout.page_bytes -
                         self->array_bytes / self->layout.page_bytes;
    int64_t spare = spare_bytes(layout);
    if (strictly && layout.page_bytes < HUGE_PAGE_BYTES)
        spare = max64(spare, budget_bytes / PAGES_IN_BUDGET * SPARE_PAGES);
    return layout.capacity_bytes >= LEAST_CAPACITY_BYTES &&
           self->table_bytes + more_pages * entry_bytes + pinned_bytes + spare <=
               layout.capacity_bytes;
}

bool heap_check_budget(const osp_heap *self, int64_t pinned_bytes, int64_t new_bytes,
                       osp_error *error) {
    if (would_do(self, self->budget_bytes, pinned_bytes, new_bytes, false))
        return true;
    int64_t enough = round_up(self->budget_bytes + 1, MIB);
    while (!would_do(self, enough, pinned_bytes, new_bytes, true))
        enough += round_up(enough / 64, MIB);
    if (pinned_bytes)
        return FAIL(error, OSP_ERROR_BUDGET,
                    "%s have to be in memory at once, and the budget is %s; %lldMiB would do",
                    size_format(pinned_bytes).text, size_format(self->budget_bytes).text,
                    (long long)(enough / MIB));
    return FAIL(error, OSP_ERROR_BUDGET, "a budget of %s is too small; %lldMiB would do",
                size_format(self->budget_bytes).text, (long long)(enough / MIB));
}

bool heap_check_failure(osp_heap *self, osp_error *error) {
    if (self->failure.status == OSP_OK)
        return true;
    *error = self->failure;
    self->failure.status = OSP_OK;
    return false;
}

static void keep_notice(void *context, const char *text) {
    osp_heap *self = context;
    (void)snprintf(self->notice, sizeof self->notice, "%s", text);
}

static void destroy(osp_heap *self) {
    assert(!self->in_flight && !self->files && !self->resident_count);
    if (self->device)
        self->device->close(self->device);
    io_close(self->io);
    arena_unmap(&self->staging);
    arena_unmap(&self->idle.memory);
    free(self->history.entries);
    free(self->resident);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

osp_heap *heap_open(heap_settings given, const osp_observer *observer, const io_calls *calls,
                    osp_error *error) {
    osp_heap *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    pthread_mutex_init(&self->lock, NULL);
    self->references = 1;
    if (observer)
        self->observer = *observer;
    machine here = machine_measure();
    int64_t sharers = max64(given.ranks_on_host, 1);
    self->threads = given.threads ? given.threads : max64(here.cores / sharers, 1);
    // By default, half is left for what the caller computes with.
    self->budget_bytes = given.budget_bytes ? given.budget_bytes : here.budget_bytes / 2 / sharers;
    heap_layout layout = self->layout = lay_out(self->budget_bytes, self->threads);
    self->folder = path_format("%s", given.folder);
    self->history = (pin_history){calloc((size_t)layout.history_entries, sizeof(history_entry)),
                                  layout.history_entries, .now = 1};
    // Gradients are a quarter of what training holds.
    self->idle.slots =
        (int)clamp64(layout.capacity_bytes / 4 / layout.page_bytes, 64, MOST_IDLE_FRAMES);
    const int64_t threads = stack_bytes(self->budget_bytes, self->threads) / POOL_STACK_BYTES;
    osp_observer keeper = {.context = self, .notice = keep_notice};
    if ((self->history.entries || FAIL_MEMORY(error)) &&
        (*given.folder || default_offload_folder(&self->folder, error)) &&
        arena_map(&self->staging, layout.staging_slots * (layout.page_bytes + IO_ALIGNMENT),
                  error) &&
        arena_map_sparse(&self->idle.memory, self->idle.slots * layout.page_bytes,
                         layout.page_bytes == HUGE_PAGE_BYTES, error) &&
        (self->io = io_open(calls, &keeper, error)) &&
        (self->device = cpu_backend_open((int)threads, error)))
        return self;
    destroy(self);
    return NULL;
}

void heap_lock(osp_heap *self) {
    pthread_mutex_lock(&self->lock);
}

void heap_unlock(osp_heap *self) {
    char notice[sizeof self->notice] = "";
    if (*self->notice)
        memcpy(notice, self->notice, sizeof notice);
    *self->notice = 0;
    osp_observer observer = self->observer;
    bool unused = !self->references;
    pthread_mutex_unlock(&self->lock);
    if (unused)
        destroy(self);
    if (*notice)
        notify(&observer, "%s", notice);
}

void osp_heap_close(osp_heap *heap) {
    if (!heap)
        return;
    heap_lock(heap);
    heap->references--;
    heap_unlock(heap);
}

bool osp_heap_require(osp_heap *heap, int64_t pinned_bytes, osp_error *error) {
    heap_lock(heap);
    pinned_bytes = clamp64(pinned_bytes, heap->required_bytes, (int64_t)1 << 56);
    bool fits = heap_check_budget(heap, pinned_bytes, 0, error);
    if (fits)
        heap->required_bytes = pinned_bytes;
    heap_unlock(heap);
    return fits;
}

bool osp_heap_borrow(osp_heap *heap, int64_t bytes) {
    heap_lock(heap);
    int64_t kept = max64(heap->array_bytes, heap->required_bytes) + spare_bytes(heap->layout);
    bool fits = bytes >= 0 && bytes <= heap->layout.capacity_bytes - heap->table_bytes -
                                           heap->borrowed_bytes - kept;
    if (fits) {
        heap->borrowed_bytes += bytes;
        heap->repaid_bytes = max64(heap->repaid_bytes - bytes, 0);
        heap_note_growth(heap);
    }
    heap_unlock(heap);
    return fits;
}

void osp_heap_repay(osp_heap *heap, int64_t bytes) {
    heap_lock(heap);
    heap->borrowed_bytes -= bytes;
    heap->repaid_bytes += bytes;
    heap_unlock(heap);
}

osp_heap_usage osp_heap_measure(osp_heap *heap) {
    heap_lock(heap);
    heap_layout layout = heap->layout;
    int64_t untouched_slots = layout.staging_slots - __builtin_popcountll(heap->touched_slots);
    int64_t standing_bytes = heap->budget_bytes - layout.capacity_bytes -
                             untouched_slots * (layout.page_bytes + IO_ALIGNMENT);
    osp_heap_usage usage = {.offload_dir = heap->folder.text,
                            .budget_bytes = heap->budget_bytes,
                            .memory_bytes = standing_bytes + heap_used_bytes(heap) +
                                            heap->idle.bytes - heap->repaid_bytes,
                            .peak_memory_bytes = standing_bytes + heap->peak_bytes,
                            .array_bytes = heap->array_bytes,
                            .disk_read_bytes = io_bytes_read(heap->io),
                            .disk_written_bytes = io_bytes_written(heap->io),
                            .read_ahead_bytes = heap->read_ahead_bytes,
                            .waited_seconds = heap->waited_seconds,
                            .all_fits = heap_fits_all(heap)};
    for (int use = 0; use < ARRAY_USES; use++)
        usage.disk_bytes += heap->spills[use].bytes;
    heap_unlock(heap);
    return usage;
}
