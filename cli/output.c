#include "output.h"

#include "characters.h"
#include "fail.h"
#include "linux.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { MOST_CACHED_BYTES = 4 << 20 };

bool output_is_file(const char *path) {
    struct stat status;
    return !stat(path, &status) && S_ISREG(status.st_mode);
}

static bool fail_to_write(const char *path, int cause, osp_error *error) {
    if (cause == EWOULDBLOCK && !output_is_standard(path))
        return FAIL(error, OSP_ERROR_INPUT, "another run is writing to %s", path);
    return FAIL(error, OSP_ERROR_SYSTEM, "cannot write %s: %s",
                output_is_standard(path) ? "standard output" : path, strerror(cause));
}

bool output_check(const char *path, osp_error *error) {
    if (output_is_standard(path))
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

// Open MPI gives its ranks a terminal of its own, and passes on what they write to wherever its own
// output goes.
static bool is_relayed_to_file(void) {
    return getenv("OMPI_COMM_WORLD_SIZE") && parent_output_is_redirected();
}

// If standard output is redirected to this very file, write through standard output: two
// descriptors would overwrite each other.
bool output_goes_to_standard(const char *path) {
    return output_is_standard(path) || osp_same_file(path, "/dev/stdout");
}

// A file is emptied only once no other run is known to be writing it.
static int open_alone(const char *path) {
    const int descriptor = open(path, O_WRONLY | O_CREAT | O_NOCTTY | O_CLOEXEC, 0666);
    if (descriptor < 0 || !output_is_file(path) ||
        (lock_unless_busy(descriptor) && !ftruncate(descriptor, 0)))
        return descriptor;
    const int cause = errno;
    close(descriptor);
    errno = cause;
    return -1;
}

static bool open_once(output *self) {
    if (!self->opened && !self->failure) {
        const bool standard = output_goes_to_standard(self->path);
        self->descriptor = standard ? dup(STDOUT_FILENO) : open_alone(self->path);
        self->opened = self->descriptor >= 0;
        self->failure = self->opened ? 0 : errno;
        self->terminal = isatty(self->descriptor) && !(standard && is_relayed_to_file());
    }
    return self->opened;
}

bool output_is_terminal(output *self) {
    return open_once(self) && self->terminal;
}

static bool leave_page_cache(output *self) {
    self->cached_bytes = 0;
    if (output_is_standard(self->path) || !output_is_file(self->path))
        return true;
    self->failure = fdatasync(self->descriptor) ? errno : 0;
    (void)posix_fadvise(self->descriptor, 0, 0, POSIX_FADV_DONTNEED);
    return !self->failure;
}

// Cuts a half-written row off the end of the file. False for a pipe, which cannot be cut.
static bool take_back(int descriptor, size_t bytes) {
    const off_t start = lseek(descriptor, -(off_t)bytes, SEEK_CUR);
    return bytes && start >= 0 && ftruncate(descriptor, start) == 0;
}

static bool write_exactly(output *self, const char *text, size_t bytes, const char *ending) {
    const size_t total = bytes + strlen(ending);
    for (size_t done = 0; done < total;) {
        const size_t of_text = done < bytes ? done : bytes;
        const struct iovec rest[] = {
            {(char *)text + of_text, bytes - of_text},
            {(char *)ending + (done - of_text), total - bytes - (done - of_text)}};
        const ssize_t written = writev(self->descriptor, rest, 2);
        if (written < 0 && errno == EINTR) // in a chat, Ctrl-C interrupts system calls
            continue;
        if (written < 0) {
            self->failure = errno;
            take_back(self->descriptor, done);
            return false;
        }
        done += (size_t)written;
    }
    return (self->cached_bytes += total) < MOST_CACHED_BYTES || leave_page_cache(self);
}

static bool write_to_terminal(output *self, const char *text, size_t bytes, const char *ending) {
    char *shown = NULL;
    size_t shown_bytes;
    FILE *stream = open_memstream(&shown, &shown_bytes);
    if (stream)
        write_visibly(stream, text, bytes);
    if (!stream || fclose(stream))
        self->failure = ENOMEM;
    const bool written = !self->failure && write_exactly(self, shown, shown_bytes, ending);
    free(shown);
    return written;
}

bool output_write(output *self, const char *text, size_t bytes, const char *ending) {
    return !self->failure && open_once(self) &&
           (self->terminal ? write_to_terminal : write_exactly)(self, text, bytes, ending);
}

bool output_close(output *self, osp_error *error) {
    if (self->opened && !self->failure)
        leave_page_cache(self);
    if (self->opened && close(self->descriptor) && !self->failure)
        self->failure = errno;
    self->opened = false;
    return !self->failure || fail_to_write(self->path, self->failure, error);
}

bool output_replace(const char *path, const char *text, osp_error *error) {
    // A pipe, a device or a link such as /dev/stdout is written through, not renamed over.
    struct stat status;
    const bool in_place =
        output_goes_to_standard(path) || (!lstat(path, &status) && !S_ISREG(status.st_mode));
    char temporary[PATH_MAX + 32];
    snprintf(temporary, sizeof temporary, "%s.%d.partial", in_place ? "" : path, (int)getpid());
    output file = {.path = in_place ? path : temporary};
    output_write(&file, text, strlen(text), "\n");
    const bool written = output_close(&file, error);
    if (in_place || (written && rename(temporary, path) == 0))
        return written;
    const int cause = written ? errno : file.failure;
    unlink(temporary);
    return fail_to_write(path, cause, error);
}
