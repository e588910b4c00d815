#include "io/child.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static ssize_t read_answers(void *cookie, char *data, size_t bytes) {
    child *self = cookie;
    ssize_t got;
    do
        got = read(self->socket, data, bytes);
    while (got < 0 && errno == EINTR);
    if (got < 0) // it ended, with a request unread
        return 0;
    self->answered_bytes += got;
    return got;
}

// Returns an error number.
static int spawn(child *self, const char *command, int socket) {
    posix_spawn_file_actions_t files;
    int fault = posix_spawn_file_actions_init(&files);
    if (fault)
        return fault;
    char *const words[] = {"sh", "-c", (char *)command, NULL};
    if (!(fault = posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO)) &&
        !(fault = posix_spawn_file_actions_adddup2(&files, socket, STDOUT_FILENO)) &&
        !(fault =
              posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0)))
        fault = posix_spawn(&self->id, "/bin/sh", &files, NULL, words, environ);
    posix_spawn_file_actions_destroy(&files);
    return fault;
}

// Unlike a pipe, a socket can be written to without the risk of SIGPIPE.
bool child_start(child *self, const char *command, osp_error *error) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return FAIL_SYSTEM(error, "cannot start a process");
    self->socket = ends[0];
    self->answers = fopencookie(self, "r", (cookie_io_functions_t){.read = read_answers});
    const int fault = self->answers ? spawn(self, command, ends[1]) : ENOMEM;
    close(ends[1]);
    if (!fault)
        return true;
    if (self->answers)
        fclose(self->answers);
    self->answers = NULL;
    close(self->socket);
    errno = fault;
    return FAIL_SYSTEM(error, "cannot start a process");
}

void child_send(child *self, const char *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t sent = send(self->socket, data + done, bytes - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return;
        done += sent > 0 ? (size_t)sent : 0;
    }
}

int child_end(child *self) {
    int status = 0;
    if (!self->answers)
        return status;
    if (!waitpid(self->id, &status, WNOHANG)) {
        kill(self->id, SIGKILL);
        while (waitpid(self->id, &status, 0) < 0 && errno == EINTR)
            continue;
    }
    fclose(self->answers);
    self->answers = NULL;
    close(self->socket);
    return status;
}
