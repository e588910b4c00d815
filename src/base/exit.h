#pragma once

#include <stdbool.h>

// Like atexit, but the handler is told the exit status. False if memory ran out.
bool at_exit_with_status(void (*handler)(int status, void *context), void *context);
