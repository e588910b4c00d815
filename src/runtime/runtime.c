#include "runtime/runtime.h"

#include "backend/cpu/threads.h"
#include "backend/gpu.h"
#include "base/sizes.h"
#include "io/files.h"
#include "runtime/ranks.h"

#include <stdlib.h>

// The program and its libraries, a finished download, the I/O threads, and the heap's slack.
#define PROCESS_BYTES (20 * MIB)

// Unless their number is given, threads get an eighth of the budget at most. A tile seldom has
// tasks for more than 64, and the others would only spin.
enum { THREADS_SHARE = 8, MOST_DEFAULT_THREADS = 64 };

// ---- Threads

static int64_t within_thread_bytes(const runtime *self, int64_t bytes) {
    return max64(self->least_thread_bytes, min64(bytes, self->most_thread_bytes));
}

// It is not rounded to whole threads, so that a larger budget never leaves a job less.
static int64_t thread_bytes(const runtime *self) {
    return within_thread_bytes(self, self->budget_bytes / THREADS_SHARE);
}

int64_t runtime_budget_for(const runtime *self, int64_t bytes) {
    const int64_t others = bytes - thread_bytes(self);
    return others + within_thread_bytes(self, (others - 1) / (THREADS_SHARE - 1));
}

// All ranks follow one plan, so they take the smallest budget, and set as much aside.
static bool choose_budget_and_threads(runtime *self, const machine *here, osp_error *error) {
    const int64_t given = self->options.threads, each = cpu_thread_bytes();
    const int64_t wanted = given ? given : min64(here->cores, MOST_DEFAULT_THREADS);
    int64_t most[] = {self->options.memory_bytes ? -self->options.memory_bytes
                                                 : -here->budget_bytes,
                      max64(given, 1) * each, wanted * each};
    if (!comm_most(self->comm, "budgets", most, COUNT_OF(most), error))
        return false;
    self->budget_bytes = -most[0];
    self->least_thread_bytes = most[1];
    self->most_thread_bytes = most[2];
    self->threads = (int)min64(wanted, thread_bytes(self) / each);
    return true;
}

// ---- Lifetime

static bool open_device(runtime *self, osp_error *error) {
    const osp_options *options = &self->options;
    if (options->gpu_memory_bytes && options->device != DEVICE_CUDA)
        return FAIL(error, OSP_ERROR_USAGE, "--gpu-memory needs --device cuda");
    self->device = cpu_backend_open(self->threads, error);
    if (self->device && options->device == DEVICE_CUDA)
        self->device = gpu_backend_open(self->device, self->local_rank, self->local_ranks, error);
    if (!self->device)
        return false;
    const gpu *card = self->device->gpu;
    if (card) {
        int64_t given = options->gpu_memory_bytes;
        self->gpu_budget_bytes =
            max64(min64(given ? given : card->free_bytes / card->sharers, card->free_bytes), 1);
    }
    const int64_t unused_thread_bytes = thread_bytes(self) - self->threads * cpu_thread_bytes();
    self->process_bytes = PROCESS_BYTES + self->device->host_bytes + unused_thread_bytes +
                          comm_memory_bytes(self->comm);
    return true;
}

bool runtime_open(runtime *self, const osp_options *options, const osp_observer *observer,
                  const io_calls *calls, osp_error *error) {
    *self = (runtime){.opened_at = monotonic_seconds(), .local_ranks = 1};
    if (options)
        self->options = *options;
    else
        options_init(&self->options);
    if (observer)
        self->observer = *observer;
    self->opened_with = self->options;
    machine here = machine_measure();
    return runtime_join_ranks(self, &here, error) &&
           choose_budget_and_threads(self, &here, error) &&
           (self->io = io_open(calls, &self->observer, error)) && open_device(self, error) &&
           runtime_agree_on_limits(self, error);
}

void runtime_close(runtime *self) {
    if (self->device)
        self->device->close(self->device);
    if (self->io)
        io_close(self->io);
    comm_close(self->comm);
    free(self->measures);
}

static bool choose_spill_folder(runtime *self, osp_error *error) {
    if (*self->settings.offload_dir) {
        self->spill_folder = path_format("%s", self->settings.offload_dir);
        return true;
    }
    return default_offload_folder(&self->spill_folder, error);
}

bool runtime_resolve_settings(runtime *self, settings_purpose purpose, osp_error *error) {
    if (!self->resolved || purpose == SETTINGS_FOR_TRAINING)
        self->resolved = settings_resolve(&self->settings, &self->opened_with, purpose,
                                          &self->observer, error) &&
                         choose_spill_folder(self, error);
    return self->resolved;
}
