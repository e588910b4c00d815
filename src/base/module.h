// Modules hold the code that needs CUDA or MPI, and are loaded only when a job does.
#pragma once

#include "base/error.h"

#include <limits.h>

// They lie beside the library or the command. If there is none, `path` is where it was expected.
bool module_find(const char *name, char path[PATH_MAX]);
// A module is never unloaded, since the threads that it starts outlive any engine. `global` lets
// what is loaded later see its libraries.
void *module_entry(const char *path, const char *symbol, bool global, osp_error *error);
