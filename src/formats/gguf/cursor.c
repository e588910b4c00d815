#include "base/arena.h"
#include "base/sizes.h"
#include "formats/gguf/internal.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINDOW_BYTES = 2 * GGUF_WORD_LIMIT_BYTES };

void gguf_set_damaged(const char *path, osp_error *error, const char *cause, ...) {
    char text[400];
    va_list arguments;
    va_start(arguments, cause);
    vsnprintf(text, sizeof text, cause, arguments);
    va_end(arguments);
    error_set(error, OSP_ERROR_INPUT, "%s is damaged: %s", path, text);
}

void cursor_close(gguf_cursor *self) {
    free(self->window);
}

bool cursor_skip(gguf_cursor *self, uint64_t bytes, osp_error *error) {
    if (bytes > (uint64_t)(GGUF_HEADER_LIMIT_BYTES - self->position))
        return FAIL_DAMAGED(self->file->path, error,
                            "at byte %" PRId64 " it claims a header of more than %s",
                            self->position, size_format(GGUF_HEADER_LIMIT_BYTES).text);
    self->position += (int64_t)bytes;
    return weight_file_holds(self->file, self->position, error);
}

static bool move_window(gguf_cursor *self, int64_t position, osp_error *error) {
    if (!self->window && !(self->window = malloc(WINDOW_BYTES)))
        return FAIL_MEMORY(error);
    const int descriptor = fileno(self->file->stream);
    const int64_t offset = self->window_offset = round_down(position, PAGE_BYTES);
    const int64_t wanted = min64(WINDOW_BYTES, self->file->bytes - offset);
    for (self->window_bytes = 0; self->window_bytes < wanted;) {
        ssize_t count = pread(descriptor, self->window + self->window_bytes,
                              (size_t)(wanted - self->window_bytes), offset + self->window_bytes);
        if (count < 0 && errno != EINTR)
            return FAIL_SYSTEM(error, "cannot read %s", self->file->path);
        if (!count)
            return FAIL(error, OSP_ERROR_INPUT, "%s became shorter while it was read",
                        self->file->path);
        self->window_bytes += max64(count, 0);
    }
    (void)posix_fadvise(descriptor, offset, WINDOW_BYTES, POSIX_FADV_DONTNEED);
    return true;
}

bool cursor_take(gguf_cursor *self, int64_t bytes, const uint8_t **data, osp_error *error) {
    assert(bytes <= GGUF_WORD_LIMIT_BYTES);
    const int64_t start = self->position;
    if (!cursor_skip(self, (uint64_t)bytes, error) ||
        ((!self->window || self->position > self->window_offset + self->window_bytes) &&
         !move_window(self, start, error)))
        return false;
    *data = self->window + (start - self->window_offset);
    return true;
}

bool cursor_number(gguf_cursor *self, int bytes, uint64_t *value, osp_error *error) {
    const uint8_t *data;
    if (!cursor_take(self, bytes, &data, error))
        return false;
    *value = little_endian(data, bytes);
    return true;
}

bool cursor_word(gguf_cursor *self, const char *what, const char **text, size_t *bytes,
                 osp_error *error) {
    uint64_t length;
    const uint8_t *data;
    if (!cursor_number(self, 8, &length, error))
        return false;
    if (length > GGUF_WORD_LIMIT_BYTES)
        return FAIL_DAMAGED(self->file->path, error, "%s has %" PRIu64 " bytes, of at most %d",
                            what, length, GGUF_WORD_LIMIT_BYTES);
    if (!cursor_take(self, (int64_t)length, &data, error))
        return false;
    *text = (const char *)data;
    *bytes = length;
    return true;
}
