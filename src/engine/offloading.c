// From the options to a heap, which has no engine.
#include "offload/heap.h"
#include "settings/options.h"

osp_heap *osp_heap_open(const osp_options *options, int ranks_on_host, const osp_observer *observer,
                        osp_error *error) {
    heap_settings given = {.folder = "", .ranks_on_host = ranks_on_host};
    if (options) {
        given.budget_bytes = options->memory_bytes;
        given.threads = options->threads;
        given.folder = options->offload_dir;
    }
    return heap_open(given, observer, &io_system_calls, error);
}

osp_optimizer *osp_optimizer_open(const osp_options *options, int ranks_on_host,
                                  const osp_observer *observer, osp_error *error) {
    osp_heap *heap = osp_heap_open(options, ranks_on_host, observer, error);
    osp_optimizer *optimizer = heap ? osp_optimizer_open_in(heap, error) : NULL;
    osp_heap_close(heap);
    return optimizer;
}
