// What a back end with memory of its own offers besides its ops: that memory, and copies to and
// from it that run beside the ops.
//
// Each queue works in order and independently of the others. A mark stands for all that was put in
// a queue before it. Marks of one queue rise, and 0 has always passed.
//
// Failure is sticky: later calls do nothing, marks pass at once, and `check` reports the cause.
#pragma once

#include "backend/backend.h"

typedef enum { QUEUE_OPS, QUEUE_UPLOADS, QUEUE_DOWNLOADS, QUEUES } gpu_queue;
typedef int64_t gpu_mark;

typedef struct gpu gpu;
struct gpu {
    backend base;
    backend *host;      // the CPU's, for work on state that stays in RAM; closed with this one
    int64_t own_bytes;  // of the card, beside an allocation: the context, and scratch space
    int64_t free_bytes; // the most that those two may take together
    int sharers;        // the ranks that seem to use this card, this one included

    // Zeroed. The first also holds the ops' scratch space, so no op runs without it.
    void *(*allocate)(gpu *, int64_t bytes, osp_error *error);
    // Waits for all queues.
    void (*release)(gpu *, void *memory);
    // Copies of host memory that is not pinned work too, but hold up the caller.
    bool (*pin)(gpu *, void *host_memory, int64_t bytes);
    void (*unpin)(gpu *, void *host_memory);

    // The queue is that of uploads or of downloads. Host memory is in use until the copy is done.
    void (*copy)(gpu *, gpu_queue queue, void *to, const void *from, int64_t bytes);
    gpu_mark (*mark)(gpu *, gpu_queue queue);
    // What is put in the queue from now on starts after the mark.
    void (*follow)(gpu *, gpu_queue queue, gpu_mark mark);
    bool (*has_passed)(gpu *, gpu_mark mark);
    void (*wait)(gpu *, gpu_mark mark);
    // An op: copies the rows host_rows[i] - first_row of a tile to dense[i], or with `write` back.
    void (*move_rows)(gpu *, matrix tile, int64_t first_row, const int32_t *host_rows, matrix dense,
                      bool write);
    bool (*check)(gpu *, osp_error *error);
};

// The CPU's: itself, or the one beside a GPU.
static inline backend *backend_on_host(backend *self) {
    return self->gpu ? self->gpu->host : self;
}

// Loads the CUDA module and opens a card. The `local_ranks` of this host take the visible cards in
// turn; a process on its own is rank 0 of 1. Takes over `host`, even after a failure.
backend *gpu_backend_open(backend *host, int local_rank, int local_ranks, osp_error *error);
// Whether there are a card and a module to try. Loads neither.
bool gpu_seems_present(void);

// The one symbol of the module. It comes from the same build as the library.
#define GPU_MODULE_ENTRY "overspill_cuda_open"
typedef gpu *gpu_module_open(const char *version, size_t table_bytes, int local_rank,
                             int local_ranks, osp_error *error);
