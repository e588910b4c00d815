// A conversation on standard input and output.
#pragma once

#include "display.h"
#include "output.h"

// `system` is the system message, or NULL.
bool chat_run(osp_engine *engine, const char *system, display *screen, output *replies,
              osp_error *error);
// Plans a chat, for --dry-run.
bool chat_plan(osp_engine *engine, osp_error *error);
// What ranks other than 0 run in place of chat_run. Gives OSP_ERROR_STOPPED when the chat ends.
bool chat_assist(osp_engine *engine, osp_error *error);
