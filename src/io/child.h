// A shell command that runs beside this process, and answers what is sent to its standard input.
#pragma once

#include "base/error.h"

#include <stdio.h>
#include <sys/types.h>

// Start from zero.
typedef struct {
    FILE *answers; // refers to this struct, which must not move; NULL until the command runs
    int64_t answered_bytes;
    // Private.
    pid_t id;
    int socket;
} child;

// What it writes to standard error is dropped.
bool child_start(child *self, const char *command, osp_error *error);
// A command that has ended takes nothing, and its answers end.
void child_send(child *self, const char *data, size_t bytes);
// Kills it, unless it has ended. Returns its status as waitpid gives it, or 0 if that is unknown.
int child_end(child *self);
