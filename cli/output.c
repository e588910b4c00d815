#include "output.h"

#include "fail.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static bool is_standard(const char *path) {
    return !path || !strcmp(path, "-");
}

static bool fail_to_write(const char *path, int cause, osp_error *error) {
    return FAIL(error, OSP_ERROR_SYSTEM, "cannot write %s: %s",
                is_standard(path) ? "standard output" : path, strerror(cause));
}

bool output_check(const char *path, osp_error *error) {
    if (is_standard(path))
        return true;
    struct stat status;
    const bool exists = stat(path, &status) == 0;
    if (!exists && errno != ENOENT)
        return fail_to_write(path, errno, error);
    if (exists ? S_ISDIR(status.st_mode) : path[strlen(path) - 1] == '/')
        return fail_to_write(path, EISDIR, error);
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    return access(exists ? path : dirname(copy), W_OK) == 0 || fail_to_write(path, errno, error);
}

bool output_is_terminal(const output *self) {
    return is_standard(self->path) && isatty(STDOUT_FILENO);
}

bool output_would_replace(const char *path, const char *other) {
    if (is_standard(path) || !other)
        return false;
    struct stat mine, theirs;
    if (stat(path, &mine))
        return !strcmp(path, other);
    const int failed = is_standard(other) ? fstat(STDIN_FILENO, &theirs) : stat(other, &theirs);
    return !failed && S_ISREG(mine.st_mode) && mine.st_dev == theirs.st_dev &&
           mine.st_ino == theirs.st_ino;
}

static bool open_once(output *self) {
    if (!self->opened) {
        self->descriptor = is_standard(self->path)
                               ? dup(STDOUT_FILENO)
                               : open(self->path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
        self->opened = self->descriptor >= 0;
        self->failure = self->opened ? 0 : errno;
    }
    return self->opened;
}

// Takes back the start of a row that did not fit. A pipe cannot, and says so.
static bool take_back(int descriptor, size_t bytes) {
    const off_t start = lseek(descriptor, -(off_t)bytes, SEEK_CUR);
    return bytes && start >= 0 && ftruncate(descriptor, start) == 0;
}

bool output_write(output *self, const char *text, size_t bytes, const char *ending) {
    if (self->failure || !open_once(self))
        return false;
    const size_t total = bytes + strlen(ending);
    for (size_t done = 0; done < total;) {
        const size_t of_text = done < bytes ? done : bytes;
        const struct iovec rest[] = {
            {(char *)text + of_text, bytes - of_text},
            {(char *)ending + (done - of_text), total - bytes - (done - of_text)}};
        const ssize_t written = writev(self->descriptor, rest, 2);
        if (written < 0 && errno == EINTR) // a chat's Ctrl-C restarts no call
            continue;
        if (written < 0) {
            self->failure = errno;
            take_back(self->descriptor, done);
            return false;
        }
        done += (size_t)written;
    }
    return true;
}

bool output_close(output *self, osp_error *error) {
    if (self->opened && close(self->descriptor) && !self->failure)
        self->failure = errno;
    self->opened = false;
    return !self->failure || fail_to_write(self->path, self->failure, error);
}

bool output_replace(const char *path, const char *text, osp_error *error) {
    // A pipe, a device or a link such as /dev/stdout is written through, not renamed over.
    struct stat status;
    const bool in_place = is_standard(path) || (!lstat(path, &status) && !S_ISREG(status.st_mode));
    char temporary[PATH_MAX + 32];
    snprintf(temporary, sizeof temporary, "%s.%d.partial", path, (int)getpid());
    output file = {.path = in_place ? path : temporary};
    output_write(&file, text, strlen(text), "\n");
    const bool written = output_close(&file, error);
    if (in_place || (written && rename(temporary, path) == 0))
        return written;
    const int cause = written ? errno : file.failure;
    unlink(temporary);
    return fail_to_write(path, cause, error);
}
