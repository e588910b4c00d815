#include "linux.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

int terminal_columns(int descriptor) {
    struct winsize size = {0};
    ioctl(descriptor, TIOCGWINSZ, &size);
    return size.ws_col;
}

bool lock_unless_busy(int descriptor) {
    return !flock(descriptor, LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK;
}

bool peer_has_left(int socket) {
    return poll(&(struct pollfd){socket, POLLRDHUP, 0}, 1, 0) > 0;
}

bool parent_output_is_redirected(void) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/1", (int)getppid());
    return !stat(path, &status) && !S_ISCHR(status.st_mode);
}
