// A process among other ranks: dividing the host, agreeing on limits, and ending calls.
#include "runtime/ranks.h"

#include "backend/gpu.h"
#include "base/sizes.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

// ---- The caller's observer hears rank 0, and every rank stops when one has failed

static void pass_notice(void *context, const char *text) {
    notify(&((runtime *)context)->callers_observer, "%s", text);
}

static void pass_progress(void *context, const osp_progress *progress) {
    notify_progress(&((runtime *)context)->callers_observer, *progress);
}

static void pass_step(void *context, const osp_step *step) {
    const osp_observer *caller = &((runtime *)context)->callers_observer;
    if (caller->step)
        caller->step(caller->context, step);
}

static bool should_stop(void *context) {
    runtime *self = context;
    return comm_is_alarmed(self->comm) || !may_continue(&self->callers_observer, &(osp_error){0});
}

// ---- Opening

static void notice_idle_cores(runtime *self, const machine *here, int64_t used) {
    int unbound = machine_unbound_cores();
    bool could_use_more = !self->options.threads || self->options.threads > here->cores;
    if (could_use_more && here->cores < unbound && used < unbound)
        notify(&self->observer,
               "The ranks on this host are bound to %lld of its %d cores. Start them with mpirun "
               "--bind-to none, or srun --cpu-bind=none, to use all",
               (long long)used, unbound);
}

// Ranks that may use the same cores divide them, and all on a host divide its memory.
static bool divide_host(runtime *self, machine *here, osp_error *error) {
    comm *ranks = self->comm;
    int64_t core_set = (int64_t)here->core_set;
    int rivals = 1, earlier_rivals = 0;
    if (!comm_meet(ranks, "dividing hosts", (rank_note){.counts = {core_set}}, error))
        return false;
    for (int rank = 0; rank < comm_ranks(ranks); rank++) {
        bool local = rank != comm_rank(ranks) && comm_is_on_this_host(ranks, rank);
        bool earlier = rank < comm_rank(ranks);
        bool rival = local && comm_note(ranks, rank)->counts[0] == core_set;
        self->local_ranks += local;
        self->local_rank += local && earlier;
        rivals += rival;
        earlier_rivals += rival && earlier;
    }
    int64_t cores = share_of(here->cores, earlier_rivals, rivals).count, used = 0;
    if (!comm_meet(ranks, "counting cores", (rank_note){.counts = {cores}}, error))
        return false;
    for (int rank = 0; rank < comm_ranks(ranks); rank++)
        used += comm_is_on_this_host(ranks, rank) ? comm_note(ranks, rank)->counts[0] : 0;
    if (comm_launched_ranks())
        notice_idle_cores(self, here, used);
    here->cores = (int)max64(cores, 1);
    here->budget_bytes = round_down(here->budget_bytes / self->local_ranks, MIB);
    return true;
}

bool runtime_join_ranks(runtime *self, machine *here, osp_error *error) {
    if (!comm_open(&self->comm, self->options.ranks, self->options.dry_run, error)) {
        if (comm_launched_rank()) // rank 0 will never hear of it
            notify(&self->observer, "rank %d: %s", comm_launched_rank(), error->message);
        return false;
    }
    self->options.ranks = self->opened_with.ranks = comm_ranks(self->comm);
    if (!self->comm) {
        if (comm_launched_ranks() == 1)
            notice_idle_cores(self, here, here->cores);
        return true;
    }
    bool speaks = !comm_rank(self->comm);
    self->callers_observer = self->observer;
    self->observer = (osp_observer){self, speaks ? pass_notice : NULL,
                                    speaks ? pass_progress : NULL, pass_step, should_stop};
    return ((self->measures = calloc((size_t)comm_ranks(self->comm), sizeof *self->measures)) ||
            FAIL_MEMORY(error)) &&
           divide_host(self, here, error);
}

bool runtime_check_same(const runtime *self, uint64_t hash, const char *what, const char *advice,
                        osp_error *error) {
    if (!comm_meet(self->comm, what, (rank_note){.counts = {(int64_t)hash}}, error))
        return false;
    for (int rank = 1; rank < comm_ranks(self->comm); rank++)
        if (comm_note(self->comm, rank)->counts[0] != comm_note(self->comm, 0)->counts[0])
            return FAIL(error, OSP_ERROR_INPUT, "ranks 0 and %d differ in %s; %s", rank, what,
                        advice);
    return true;
}

// Cards of different kinds would each get a plan of their own.
static bool agree_on_card(runtime *self, gpu *card, osp_error *error) {
    for (dtype type = 0; type < DTYPES; type++) {
        int64_t slowest = -(int64_t)card->base.flops[type];
        if (!comm_most(self->comm, "cards", &slowest, 1, error))
            return false;
        card->base.flops[type] = (double)-slowest;
    }
    return comm_most(self->comm, "cards", &card->own_bytes, 1, error);
}

bool runtime_agree_on_limits(runtime *self, osp_error *error) {
    if (!self->comm)
        return true;
    const backend *host = backend_on_host(self->device);
    int64_t most[] = {-self->gpu_budget_bytes, self->process_bytes};
    if (!comm_most(self->comm, "limits", most, COUNT_OF(most), error))
        return false;
    self->gpu_budget_bytes = -most[0];
    self->process_bytes = most[1];
    return runtime_check_same(
               self, XXH3_64bits(host->name, strlen(host->name)) + (host != self->device),
               "their device or their CPUs' instructions, and would round apart",
               "give all the same --device, and set OVERSPILL_CPU to a level that all "
               "have, such as avx2",
               error) &&
           (!self->device->gpu || agree_on_card(self, self->device->gpu, error));
}

// ---- The disk

bool runtime_find_spill_room(const runtime *self, int64_t held_bytes, spill_room *room,
                             osp_error *error) {
    disk_facts disk;
    if (!disk_inspect(self->spill_folder.text, &disk, error))
        return false;
    rank_note mine = {.counts = {(int64_t)disk.device}};
    if (!comm_meet(self->comm, "disks", mine, error))
        return false;
    int sharers = 0;
    for (int rank = 0; self->comm && rank < comm_ranks(self->comm); rank++)
        sharers += comm_is_on_this_host(self->comm, rank) &&
                   comm_note(self->comm, rank)->counts[0] == mine.counts[0];
    room->sharers = (int)max64(sharers, 1);
    int64_t negated = -((disk.in_memory ? 0 : disk.free_bytes) / room->sharers + held_bytes);
    if (!comm_most(self->comm, "free disk", &negated, 1, error))
        return false;
    room->free_bytes = -negated;
    return true;
}

// ---- Ending a call

bool runtime_conclude(runtime *self, bool succeeded, int64_t spilled_bytes, osp_error *error) {
    if (!self->comm)
        return succeeded;
    const rank_note mine = {.counts = {[MEASURE_PEAK_MEMORY] = peak_resident_bytes(),
                                       [MEASURE_DISK_READ] = io_bytes_read(self->io),
                                       [MEASURE_DISK_WRITTEN] = io_bytes_written(self->io),
                                       [MEASURE_SPILLED] = spilled_bytes,
                                       [MEASURE_SENT] = comm_sent_bytes(self->comm)}};
    bool done = succeeded && comm_meet(self->comm, "measuring", mine, error);
    for (int rank = 0; done && rank < comm_ranks(self->comm); rank++)
        self->measures[rank] = *comm_note(self->comm, rank);
    if (comm_conclude(self->comm, done, error))
        return true;
    if (comm_rank(self->comm) && !comm_is_in_touch(self->comm))
        notify(&self->callers_observer, "%s", error->message);
    return false;
}
