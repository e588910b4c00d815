// Finds the CUDA module, which lies beside the library or the command.
#include "backend/gpu.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char module_name[] = "liboverspill-cuda.so";

static bool find_module(char path[PATH_MAX]) {
    const char *named = getenv("OVERSPILL_CUDA_MODULE");
    if (named && *named)
        return snprintf(path, PATH_MAX, "%s", named) < PATH_MAX && !access(path, R_OK);

    // The object that holds this code has no name if it is the program itself.
    struct link_map *object;
    char folder[PATH_MAX];
    snprintf(path, PATH_MAX, "%s", module_name);
    if (!dladdr1(module_name, &(Dl_info){0}, (void **)&object, RTLD_DL_LINKMAP) ||
        !realpath(*object->l_name ? object->l_name : "/proc/self/exe", folder))
        return false;
    *strrchr(folder, '/') = '\0';
    if (snprintf(path, PATH_MAX, "%s/../lib/%s", folder, module_name) < PATH_MAX &&
        !access(path, R_OK))
        return true;
    return snprintf(path, PATH_MAX, "%s/%s", folder, module_name) < PATH_MAX && !access(path, R_OK);
}

bool gpu_seems_present(void) {
    char path[PATH_MAX];
    bool driver =
        !access("/dev/nvidiactl", R_OK | W_OK) || !access("/usr/lib/wsl/lib/libcuda.so.1", R_OK);
    return driver && find_module(path);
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
    // Never unloaded: the driver's threads outlive any engine.
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    gpu_module_open *open = module ? (gpu_module_open *)dlsym(module, GPU_MODULE_ENTRY) : NULL;
    if (!open)
        error_set(error, OSP_ERROR_SYSTEM,
                  "cannot load the CUDA module: %s; put CUDA's libraries on LD_LIBRARY_PATH, or "
                  "use --device cpu",
                  dlerror());
    if (module)
        dlclose(module);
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
