// `overspill serve`: OpenAI's API over HTTP, on one thread.
//
// The thread runs passes while there are requests, and attends to the network after each pass and,
// through the observer's should_stop, between the stages of a long one. So nothing needs a lock,
// and no core is taken from the model.
#pragma once

#include "arguments.h"
#include "display.h"

typedef struct server server;

// Checks the flags and takes the port, so that their faults show before a model is fetched.
server *server_open(const arguments *request, display *screen, osp_error *error);
void server_close(server *self); // NULL is allowed

// For the engine that server_run gets.
osp_observer server_observer(server *self);
// Until a signal asks it to stop, or a pass fails. A dry run only plans.
bool server_run(server *self, osp_engine *engine, osp_error *error);
