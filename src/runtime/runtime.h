// What the models and jobs of one engine share: the options, the limits, the threads, the I/O queue
// and the other ranks.
#pragma once

#include "backend/backend.h"
#include "base/machine.h"
#include "base/observer.h"
#include "base/path.h"
#include "comm/comm.h"
#include "io/disk.h"
#include "io/io.h"
#include "settings/settings.h"

// What each rank reports at the end of a call.
enum {
    MEASURE_PEAK_MEMORY,
    MEASURE_DISK_READ,
    MEASURE_DISK_WRITTEN,
    MEASURE_SPILLED,
    MEASURE_SENT
};

// It points into itself, so it must not be copied.
typedef struct {
    osp_options options;     // osp_set_option may change those of generation
    osp_options opened_with; // and this keeps them as they were
    bool resolved;           // the next two are known
    settings settings;       // for inference, until training begins
    path_text spill_folder;

    osp_observer observer;
    int threads;
    io_queue *io;
    backend *device;
    double opened_at;

    int64_t budget_bytes, gpu_budget_bytes;
    int64_t process_bytes; // that no job gives back: the program, its threads, and MPI
    int64_t chat_bytes;    // set aside for the caller's conversation; 0 outside a chat
    int64_t least_thread_bytes, most_thread_bytes; // between these, the budget decides

    comm *comm;                    // NULL without other ranks
    int local_rank, local_ranks;   // on this host
    osp_observer callers_observer; // with ranks, `observer` forwards to it
    rank_note *measures;           // of each rank, as of the latest call
} runtime;

// `options` and `observer` may be NULL. Close it even after a failure.
bool runtime_open(runtime *self, const osp_options *options, const osp_observer *observer,
                  const io_calls *calls, osp_error *error);
void runtime_close(runtime *self);

// The least budget for a job that takes `bytes` of this one. Another may run another number of
// threads.
int64_t runtime_budget_for(const runtime *self, int64_t bytes);

// Fills in the settings and the spill folder. For inference, settings that are known are kept.
bool runtime_resolve_settings(runtime *self, settings_purpose purpose, osp_error *error);

// ---- Ranks: all call these together. A process on its own passes every check.

// Rank 0 reads the rows, writes the outputs, and speaks to the user.
static inline bool runtime_is_leader(const runtime *self) {
    return !comm_rank(self->comm);
}

#define SAME_FILES "every host needs the same files"
#define SAME_FLAGS "all need the same flags and DeepSpeed configuration"

// Fails unless all ranks bring the same hash. The message says `what` differs, and gives `advice`.
bool runtime_check_same(const runtime *self, uint64_t hash, const char *what, const char *advice,
                        osp_error *error);

typedef struct {
    int64_t free_bytes; // that one rank's spill files may take, on the rank that has least
    int sharers;        // the ranks that spill to this rank's disk, itself included
} spill_room;

// `held_bytes` are in this rank's spill files now, and count as free.
bool runtime_find_spill_room(const runtime *self, int64_t held_bytes, spill_room *room,
                             osp_error *error);

// Ends a public call: if it failed on any rank, it fails on all, with the same error.
bool runtime_conclude(runtime *self, bool succeeded, int64_t spilled_bytes, osp_error *error);
