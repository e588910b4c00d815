// All that the command needs beyond POSIX.
#pragma once

#include <stdbool.h>

int terminal_columns(int descriptor); // 0 if unknown
// Locks the file until it is closed. False, with errno set, only if another process has the lock.
bool lock_unless_busy(int descriptor);
// Whether the other end of a socket has closed, even if what it sent is still unread.
bool peer_has_left(int socket);
// Whether the parent process has a standard output that is not a terminal or other device.
bool parent_output_is_redirected(void);
