// Checks that a command's results and report overwrite nothing else that it reads or writes.
#pragma once

#include "arguments.h"

// The checks that can be made before the model is opened.
bool destinations_check(const arguments *request, osp_error *error);
bool destinations_check_against(osp_engine *engine, const arguments *request, osp_error *error);
// Whether the results are rows of a generation in a regular file, which the library writes.
bool destinations_resumable(const arguments *request);
