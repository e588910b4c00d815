#include "runtime/runtime.h"

#include "backend/gpu.h"
#include "base/sizes.h"
#include "io/files.h"
#include "runtime/ranks.h"

#include <stdlib.h>

// The program and its libraries, a finished download, the I/O threads, and the heap's slack.
#define PROCESS_BYTES (20 * MIB)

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
    self->process_bytes = PROCESS_BYTES + self->device->host_bytes + comm_memory_bytes(self->comm);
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
    if (!runtime_join_ranks(self, &here, error))
        return false;
    self->budget_bytes =
        self->options.memory_bytes ? self->options.memory_bytes : here.budget_bytes;
    self->threads = self->options.threads ? (int)self->options.threads : here.cores;
    return (self->io = io_open(calls, &self->observer, error)) && open_device(self, error) &&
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
