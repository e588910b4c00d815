// A conversation on standard input and output.
#pragma once

#include "display.h"
#include "output.h"

// `system` is the system message, or NULL.
bool chat_run(osp_engine *engine, const char *system, display *screen, output *replies,
              osp_error *error);
// A dry run of that.
bool chat_plan(osp_engine *engine, osp_error *error);
// The part of a rank other than 0. It ends with OSP_ERROR_STOPPED when the chat does.
bool chat_assist(osp_engine *engine, osp_error *error);
