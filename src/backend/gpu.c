// Finds the CUDA module, which lies beside the library or the command.
#include "backend/gpu.h"

#include "base/machine.h"
#include "base/module.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char module_name[] = "liboverspill-cuda.so";

static bool find_module(char path[PATH_MAX]) {
    const char *named = getenv("OVERSPILL_CUDA_MODULE");
    if (named && *named)
        return snprintf(path, PATH_MAX, "%s", named) < PATH_MAX && !access(path, R_OK);

    return module_find(module_name, path);
}

bool gpu_seems_present(void) {
    char path[PATH_MAX];
    return machine_has_nvidia_driver() && find_module(path);
}

static gpu *open_module(int local_rank, int local_ranks, osp_error *error) {
    char path[PATH_MAX];
    if (!find_module(path)) {
        error_set(error, OSP_ERROR_USAGE,
                  "this build has no CUDA module (%s); build again with nvcc on the PATH, or use "
                  "--device cpu",
                  path);
        return NULL;
    }
    gpu_module_open *open = (gpu_module_open *)module_entry(path, GPU_MODULE_ENTRY, false, error);
    if (!open)
        error_prefix(error, "cannot load the CUDA module (put CUDA's libraries on LD_LIBRARY_PATH, "
                            "or use --device cpu)");
    return open ? open(OVERSPILL_VERSION, sizeof(gpu), local_rank, local_ranks, error) : NULL;
}

backend *gpu_backend_open(backend *host, int local_rank, int local_ranks, osp_error *error) {
    gpu *card = open_module(local_rank, local_ranks, error);
    if (!card) {
        host->close(host);
        return NULL;
    }
    card->host = host;
    card->base.host_bytes += host->host_bytes;
    return &card->base;
}
