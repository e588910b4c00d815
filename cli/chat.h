// A conversation on standard input and output.
#pragma once

#include "display.h"
#include "output.h"

// `system` is the system message, or NULL.
bool chat_run(osp_engine *engine, const char *system, display *screen, output *replies,
              osp_error *error);
