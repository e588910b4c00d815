#include "io/line_file.h"

#include "base/path.h"
#include "base/sizes.h"
#include "io/files.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/xattr.h>
#include <unistd.h>

#define NOTE_ATTRIBUTE "user.overspill"
#define CACHED_BYTES (2 * MIB)

enum { NOTE_BYTES = 2048 };

bool line_file_open(line_file *self, const io_calls *calls, const char *path, osp_error *error) {
    *self = (line_file){.path = path, .calls = calls};
    struct stat status;
    bool absent = stat(path, &status) != 0;
    self->descriptor = calls->open(calls->context, path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (self->descriptor < 0)
        return FAIL_SYSTEM(error, "cannot write %s", path);
    // A file system without locks is no reason not to write.
    bool taken = file_try_lock(self->descriptor) == FILE_LOCK_BUSY;
    if (fstat(self->descriptor, &status))
        return FAIL_SYSTEM(error, "cannot write %s", path);
    if (!S_ISREG(status.st_mode))
        return FAIL(error, OSP_ERROR_USAGE, "cannot write %s: it is not a regular file", path);
    if (taken || !status.st_nlink)
        return FAIL(error, OSP_ERROR_INPUT, "another run is writing to %s", path);
    self->bytes = status.st_size;
    self->made = absent && !self->bytes;
    return true;
}

void line_file_close(line_file *self) {
    if (self->descriptor < 0)
        return;
    if (self->made)
        (void)unlink(path_resolve(self->path).text);
    else if (self->evicted_bytes)
        (void)io_evict(self->descriptor, 0, 0);
    close(self->descriptor);
}

// Each eviction overlaps the last, since a large page that was covered only in part has stayed.
static bool evict_behind(line_file *self, int64_t position) {
    if (position - self->evicted_bytes < CACHED_BYTES)
        return true;
    int64_t start = max64(self->evicted_bytes - CACHED_BYTES, 0);
    self->evicted_bytes = position;
    return io_evict(self->descriptor, start, position - start);
}

int line_file_get(line_file *self) {
    if (self->read_bytes == self->window_end) {
        ssize_t got;
        do
            got = self->calls->pread(self->calls->context, self->descriptor, self->window,
                                     sizeof self->window, self->read_bytes);
        while (got < 0 && errno == EINTR);
        if (got < 0)
            self->read_failure = errno;
        if (got <= 0)
            return EOF;
        self->window_start = self->read_bytes;
        self->window_end += got;
        (void)evict_behind(self, self->read_bytes);
    }
    return (unsigned char)self->window[self->read_bytes++ - self->window_start];
}

bool line_file_end_reading(line_file *self, osp_error *error) {
    errno = self->read_failure;
    return !errno || FAIL_SYSTEM(error, "cannot read %s", self->path);
}

bool line_file_sync(line_file *self, osp_error *error) {
    return !self->calls->fsync(self->calls->context, self->descriptor) ||
           FAIL_SYSTEM(error, "cannot write %s", self->path);
}

bool line_file_cut(line_file *self, int64_t bytes, osp_error *error) {
    self->made = false;
    if (bytes == self->bytes)
        return true;
    if (ftruncate(self->descriptor, bytes))
        return FAIL_SYSTEM(error, "cannot write %s", self->path);
    self->bytes = bytes;
    self->evicted_bytes = min64(self->evicted_bytes, bytes);
    return line_file_sync(self, error);
}

bool line_file_append(line_file *self, const char *text, osp_error *error) {
    buffer line = {0}; // one write, which a signal does not tear
    buffer_format(&line, "%s\n", text);
    int64_t end = self->bytes + (int64_t)line.size;
    bool done = buffer_check(&line, error) &&
                ((file_write_at(self->calls, self->descriptor, line.data, line.size, self->bytes) &&
                  evict_behind(self, end)) ||
                 FAIL_SYSTEM(error, "cannot write %s", self->path));
    buffer_free(&line);
    if (done)
        self->bytes = end;
    else if (ftruncate(self->descriptor, self->bytes))
        error_prefix(error, "the last line is torn");
    return done;
}

// An extended attribute survives a rewrite of the file, so a note begins with the file's size and
// time.
static bool stamp(const line_file *self, buffer *text) {
    struct stat status;
    if (fstat(self->descriptor, &status))
        return false;
    buffer_format(text, "%lld %lld.%09ld ", (long long)status.st_size,
                  (long long)status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    return !text->failed;
}

void line_file_set_note(const line_file *self, const char *note) {
    buffer text = {0};
    if (stamp(self, &text))
        buffer_append_text(&text, note);
    if (text.size && !text.failed)
        (void)fsetxattr(self->descriptor, NOTE_ATTRIBUTE, text.data, text.size, 0);
    buffer_free(&text);
}

bool line_file_get_note(const line_file *self, buffer *note) {
    char text[NOTE_BYTES + 1] = "";
    buffer now = {0};
    bool current = fgetxattr(self->descriptor, NOTE_ATTRIBUTE, text, NOTE_BYTES) > 0 &&
                   stamp(self, &now) && !strncmp(text, now.data, now.size);
    if (current)
        buffer_append_text(note, text + now.size);
    buffer_free(&now);
    return current;
}
