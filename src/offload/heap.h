// Arrays under a budget, for a caller whose work cannot be planned or rehearsed.
//
// The store serves a job whose tensors and order are known beforehand, from slots of one size. Here
// arrays come and go, and a foreign kernel wants any run of one as contiguous memory. So each array
// has addresses of its own, whose pages take RAM only while they are resident, and the order is
// learnt from the caller's earlier passes.
//
// Invariants:
//
// 1. A page that is not resident has its value at its home: zeros, its sources or a spill file.
// 2. A page leaves RAM only when it is clean, unpinned and not in flight.
// 3. Nobody sees a page that is being read, or changes one that is being written.
// 4. A failed read leaves its page absent, and a failed write leaves it dirty. So nothing is lost,
//    and the failure is reported once, by the next call that can fail.
// 5. A stale page lacks its array's pending update, and gets it before anyone sees it. Until no
//    page is stale, nothing else changes that update's gradient or looks at its state.
// 6. The tables, the resident pages and what the caller has borrowed fit in the capacity.
#pragma once

#include "backend/backend.h"
#include "base/arena.h"
#include "base/path.h"
#include "base/sizes.h"
#include "io/io.h"

#include <pthread.h>

enum { HEAP_TRANSFERS = 48, MOST_IDLE_FRAMES = 4096, ARRAY_USES = OSP_ACTIVATIONS + 1 };
enum { FIRST_MOMENT, SECOND_MOMENT, MASTER_WEIGHTS, STATE_PARTS };

typedef enum { HOME_ZEROS, HOME_SOURCES, HOME_SPILL } page_home;

// What is known of a page's next use.
typedef enum {
    NEXT_UNKNOWN,
    NEXT_FORESEEN, // `gap` ticks after its last
    NEXT_CHOSEN,   // when data chooses it, which was every `gap` ticks or so
} next_use;

typedef struct page {
    osp_array *array;
    int64_t used_at, wanted_at; // ticks; it is wanted while read-ahead has it in sight
    int64_t last_entry;         // in the history, of a span that starts here; or 0
    int32_t gap;
    int32_t place; // in the heap's list of resident pages, or -1
    int32_t pins, transfers;
    uint8_t home, next_use;
    bool dirty, stale, leaving, unread; // `leaving`: being written; `unread`: a read of it failed
    bool moved;                         // its RAM was another page's
    bool filled;                        // by the caller, since it came into RAM
} page;

typedef struct source_file {
    struct source_file *next;
    io_file *file;
    int64_t sources; // that lie in it
} source_file;

typedef struct {
    source_file *from;
    int64_t offset, first, bytes; // in the file; and in the array
    dtype type;
} array_source;

// An Adam step that some pages of the weights still lack. It holds a reference to each array.
typedef struct {
    adam_step step;
    dtype type, gradient_type;
    osp_array *gradient, *state[STATE_PARTS];
    int64_t stale_pages;
} pending_update;

struct osp_array {
    osp_heap *heap;
    int references;
    osp_use use;
    bool chosen; // data chooses among its parts
    dtype type;
    int64_t bytes, page_bytes, page_count, table_bytes;
    arena memory;
    // Its first byte lies so far into its first page. Where that mirrors its place in a disk block
    // of its file, pages are read straight into their RAM.
    int64_t lead_bytes;
    bool mirrors_source;
    array_source *sources;
    int64_t source_count;
    int64_t spill_offset;                  // or -1
    osp_array *spill_before, *spill_after; // its neighbours in the spill file
    osp_array *earlier, *later;            // among activations
    pending_update update;
    osp_array *awaited_by; // the weights whose update needs this array
    page pages[];
};

typedef struct {
    io_file *file;
    int64_t bytes, used_bytes;
    osp_array *first, *last;
} heap_spill;

typedef struct {
    io_request request; // first, for on_success
    bool busy;
    int64_t serial;
    page *page; // NULL for a read into the caller's memory
    // A read that is not of a whole page's own disk blocks lands in a staging slot, and is copied.
    int slot; // or -1
    char *to;
    int64_t skipped_bytes, bytes;
    dtype from_type, to_type;
} heap_transfer;

// A span that was pinned. Entries are numbered from 1, and the number of the next is the clock.
typedef struct {
    page *first; // NULL once its array is freed
    int64_t pages;
    int64_t previous, next; // entries that start at the same page; or 0
} history_entry;

typedef struct {
    history_entry *entries; // a ring
    int64_t capacity, now;
    int64_t echo;   // the entry of an earlier pass that the latest one repeats; or 0
    int64_t period; // ticks from that to the latest
    int64_t latest_gap;
    bool backwards; // the caller is undoing that pass, as a first backward pass does
} pin_history;

// RAM that pages have left, kept in room that invariant 6 does not need.
typedef struct {
    arena memory; // slots of a page's size
    int32_t slot_bytes[MOST_IDLE_FRAMES];
    int64_t bytes;
    int slots, hand;
} idle_frames;

// How a budget is divided.
typedef struct {
    int64_t page_bytes, staging_slots, history_entries;
    int64_t capacity_bytes; // what is left for invariant 6
} heap_layout;

struct osp_heap {
    pthread_mutex_t lock; // between the caller's threads, over all that follows
    int64_t references, optimizers;
    io_queue *io;
    backend *device;
    osp_observer observer;
    char notice[512]; // waits for the lock's release, since the observer may call the heap
    path_text folder;
    osp_error failure; // invariant 4

    int64_t budget_bytes, threads, required_bytes;
    heap_layout layout;
    int64_t array_bytes, page_count, table_bytes;
    int64_t resident_bytes, leaving_bytes;
    int64_t borrowed_bytes, repaid_bytes; // the allocator may still hold what was repaid
    int64_t copied_bytes;                 // since the allocator was last trimmed
    int64_t peak_bytes, read_ahead_bytes;
    double waited_seconds;

    page **resident;
    int64_t resident_count, resident_capacity, hand;
    idle_frames idle;
    int64_t moved_frames; // resident pages that are `moved`
    pin_history history;
    osp_array *latest_activation;
    source_file *files;
    heap_spill spills[ARRAY_USES];

    heap_transfer transfers[HEAP_TRANSFERS];
    int in_flight;
    int64_t serial;
    arena staging;
    uint64_t busy_slots, touched_slots;
};

static inline dtype dtype_of(osp_type type) {
    return type == OSP_F32 ? DTYPE_F32 : type == OSP_BF16 ? DTYPE_BF16 : DTYPE_F16;
}

// An f32 tensor is its own master.
static inline int state_parts(dtype type) {
    return type == DTYPE_F32 ? MASTER_WEIGHTS : STATE_PARTS;
}

static inline bool array_has_huge_pages(const osp_array *self) {
    return self->page_bytes == HUGE_PAGE_BYTES && self->bytes >= HUGE_PAGE_BYTES;
}

static inline char *array_data(const osp_array *self) {
    return self->memory.base + self->lead_bytes;
}

static inline int64_t array_footprint(const osp_array *self) {
    return round_up(self->lead_bytes + self->bytes, IO_ALIGNMENT);
}

// Where a page's RAM starts in its array's mapping, and its home in the array's part of a spill
// file.
static inline int64_t frame_offset(const page *self) {
    return (self - self->array->pages) * self->array->page_bytes;
}

static inline int64_t page_footprint(const page *self) {
    return min64(self->array->page_bytes, array_footprint(self->array) - frame_offset(self));
}

// These two are of the array's bytes. The first and the last page may hold fewer than the others.
static inline int64_t page_offset(const page *self) {
    return max64(frame_offset(self) - self->array->lead_bytes, 0);
}

static inline int64_t page_length(const page *self) {
    const osp_array *array = self->array;
    return min64(frame_offset(self) + array->page_bytes - array->lead_bytes, array->bytes) -
           page_offset(self);
}

static inline page *page_holding(osp_array *array, int64_t byte) {
    return &array->pages[(array->lead_bytes + byte) / array->page_bytes];
}

static inline bool page_is_resident(const page *self) {
    return self->place >= 0;
}

static inline bool span_is_valid(osp_span span) {
    return span.first >= 0 && span.bytes >= 0 && span.bytes <= span.array->bytes - span.first;
}

static inline osp_span span_of_all(osp_array *array) {
    return (osp_span){array, .bytes = array->bytes};
}

static inline bool span_covers(osp_span span, const page *one) {
    return span.first <= page_offset(one) &&
           page_offset(one) + page_length(one) <= span.first + span.bytes;
}

typedef struct {
    page *first, *end;
} page_run;

static inline page_run pages_of(osp_span span) {
    page *first = page_holding(span.array, span.first);
    return (page_run){first, span.bytes ? page_holding(span.array, span.first + span.bytes - 1) + 1
                                        : first};
}

#define FOR_EACH_PAGE(each, span)                                                                  \
    for (page * (each) = pages_of(span).first, *each##_end = pages_of(span).end;                   \
         (each) < each##_end; (each)++)

static inline int64_t heap_used_bytes(const osp_heap *self) {
    return self->table_bytes + self->resident_bytes + self->borrowed_bytes + self->repaid_bytes;
}

static inline bool heap_fits_all(const osp_heap *self) {
    return self->table_bytes + self->array_bytes + self->borrowed_bytes <=
           self->layout.capacity_bytes;
}

// ---- heap.c

// Zero, or "", for a default.
typedef struct {
    int64_t budget_bytes, threads;
    const char *folder;
    int ranks_on_host;
} heap_settings;

osp_heap *heap_open(heap_settings given, const osp_observer *observer, const io_calls *calls,
                    osp_error *error);
// All functions below want the lock held. Releasing it ends a heap that has no references left.
void heap_lock(osp_heap *self);
void heap_unlock(osp_heap *self);
// Whether the budget can pin so much, once arrays of `new_bytes` are added.
bool heap_check_budget(const osp_heap *self, int64_t pinned_bytes, int64_t new_bytes,
                       osp_error *error);
// False, with the failure of invariant 4, if there is one.
bool heap_check_failure(osp_heap *self, osp_error *error);

// ---- array.c

osp_array *array_new(osp_heap *heap, const osp_array_form *form, osp_error *error);
void array_release(osp_array *self);
// Makes all of it zeros, with no I/O.
void array_clear(osp_array *self);

// ---- spill.c

bool spill_reserve(osp_array *array, osp_error *error);
void spill_release(osp_array *array);

// ---- transfers.c

// Copies bytes from the home of the page that holds them. `owner` is that page if `to` is its RAM.
void transfer_read(osp_array *array, int64_t first, int64_t bytes, char *to, page *owner);
void transfer_write(page *dirty);
// Whether a read would start without a wait, and leave transfers for writes.
bool transfers_can_read_ahead(const osp_heap *heap);
void transfers_collect(osp_heap *heap);
void transfers_await_oldest(osp_heap *heap);
void transfers_await_page(page *moving);
void transfers_await_copies(osp_heap *heap);

// ---- residence.c

typedef enum { FOR_NOW, FOR_LATER } urgency; // only the first waits for room

// Makes room, and starts to read the page unless it is to be `replaced`. False without room.
bool page_admit(page *absent, urgency when, bool replaced);
void page_drop(page *resident);
bool heap_make_room(osp_heap *self, int64_t bytes, urgency when);
// The caller soon frees what is copied in or out, and its allocator would keep much of that.
void heap_note_copied(osp_heap *self, int64_t bytes);
// Starts to write what will soon have to leave.
void heap_write_behind(osp_heap *self);

// ---- frames.c

void frame_give_up(page *dropped);
// The page then holds anything, so all of it must be overwritten.
void frame_take_over(page *admitted);
void frames_release_idle(osp_heap *heap);
// After more of the capacity is used: idle frames give way, and the peak is noted.
void heap_note_growth(osp_heap *self);

// ---- history.c

void history_note(osp_span pinned);
// For a span that a sweep has passed, and that will not be wanted soon.
void span_leave_behind(osp_span passed);
void history_forget(osp_array *array);
// Until a page's next use, in ticks, roughly: the page with the most is the one to evict.
int64_t history_distance(const osp_heap *heap, const page *resident);
// False if it did not get to the end of them.
bool read_spans_ahead(const osp_span *spans, size_t count);
void read_history_ahead(osp_heap *heap);
// A gradient is swept from its start to its end.
void read_gradient_ahead(osp_span pinned);
void read_activations_ahead(osp_array *latest);

// ---- access.c

typedef enum {
    HOLD_PLAIN,
    HOLD_FORESEEING, // reads the history ahead while it waits
    HOLD_REPLACING,  // the caller overwrites the spans, so pages within them are not read
} hold_mode;

// Pins spans as they are: stale or not, and unknown to the history.
bool spans_hold(const osp_span *spans, size_t count, hold_mode mode, osp_error *error);
void spans_let_go(const osp_span *spans, size_t count);

// ---- update.c

// `state` has no master for f32 weights.
void adam_apply(backend *device, const adam_step *step, int64_t elements, void *weights, dtype type,
                const void *gradient, dtype gradient_type, void *const *state);
// Each array of the update must be settled.
void update_defer(osp_array *weights, pending_update update);
// The spans that a stale page's update needs, with the page's own first. Returns their count.
size_t update_operands(page *stale, osp_span spans[2 + STATE_PARTS]);
bool update_settle(osp_span weights, osp_error *error);
// Applies any update that the array is part of.
bool update_settle_all(osp_array *array, osp_error *error);
// Lets go of the arrays of an update that is done, or whose results nobody can see any more.
void update_end(osp_array *weights);
