// The first SIGINT or SIGTERM asks the job to stop; a second ends the process at once. SIGHUP
// only ever asks, since a terminal that closes may send several.
#pragma once

#include <stdbool.h>

// Also turns a closed pipe and a file size limit into errors of the write that met them.
void signals_install(void);
bool signals_asked_to_stop(void *unused);

// For a chat: SIGINT only asks to stop, however often. The others kill. False with errno set.
bool signals_interrupt_only(void);
// False if a signal ends the wait, or if a stop was asked for and is not yet taken.
bool signals_wait_to_read(int descriptor);
// Whether a stop was asked for since the last call.
bool signals_take_interrupt(void);
