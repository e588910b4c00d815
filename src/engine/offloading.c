// From the options to an optimizer that has no engine.
#include "offload/optimizer.h"
#include "settings/options.h"

osp_optimizer *osp_optimizer_open(const osp_options *options, int ranks_on_host,
                                  const osp_observer *observer, osp_error *error) {
    optimizer_settings given = {.folder = "", .ranks_on_host = ranks_on_host};
    if (options) {
        given.budget_bytes = options->memory_bytes;
        given.threads = options->threads;
        given.folder = options->offload_dir;
    }
    return optimizer_open(given, observer, &io_system_calls, error);
}
