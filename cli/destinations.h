// Where a command's results and its report may go: to nothing that it reads, or writes otherwise.
#pragma once

#include "arguments.h"

// What can be told without the model.
bool destinations_check(const arguments *request, osp_error *error);
bool destinations_check_against(osp_engine *engine, const arguments *request, osp_error *error);
// Whether the results are rows of a generation in a regular file, which the library writes.
bool destinations_resumable(const arguments *request);
