#include "io/text_file.h"

#include "base/sizes.h"
#include "base/utf8.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC(text) text, sizeof(text) - 1

enum { DAMAGE_SEARCH_BYTES = 64 << 20 };

typedef struct {
    const char *magic;
    size_t bytes;
    const char *format, *remedy; // which is NULL for a table
} binary_format;

static const binary_format refused[] = {
    {MAGIC("PAR1\x15"), "Parquet", NULL},
    {MAGIC("ARROW1\0"), "Arrow", NULL},
    {MAGIC("\xff\xff\xff\xff"), "Arrow", NULL},
    {MAGIC("\x1f\x8b"), "twice compressed", "unpack it once"},
    {MAGIC("\x28\xb5\x2f\xfd"), "twice compressed", "unpack it once"},
    {MAGIC("BZh91AY&SY"), "bzip2", "unpack it with bunzip2"},
    {MAGIC("\xfd"
           "7zXZ"),
     "xz", "unpack it with unxz"},
    {MAGIC("PK\x03\x04"), "zip or Excel", "unpack it, or save the sheet as CSV in UTF-8"},
    {MAGIC("\xff\xfe"), "UTF-16", "save it as UTF-8"},
    {MAGIC("\xfe\xff"), "UTF-16", "save it as UTF-8"},
    {MAGIC("version https://git-lfs"), "Git LFS pointer", "fetch the data with `git lfs pull`"},
};

static void drop_from_cache(text_file *self) {
    // Each eviction overlaps the last, since a large page that was covered only in part has stayed.
    int64_t start = max64(self->dropped_bytes - 4 * MIB, 0);
    (void)posix_fadvise(self->descriptor, start, self->read_bytes - start, POSIX_FADV_DONTNEED);
    self->dropped_bytes = self->read_bytes;
}

static ssize_t read_raw(text_file *self, char *data, size_t bytes) {
    ssize_t got;
    do
        got = read(self->descriptor, data, bytes);
    while (got < 0 && errno == EINTR);
    self->read_bytes += max64(got, 0);
    if (self->read_bytes - self->dropped_bytes >= 4 * MIB)
        drop_from_cache(self);
    return got >= 0 || FAIL_SYSTEM(&self->failure, "cannot read the file") ? got : -1;
}

static ssize_t unpack(text_file *self, char *data, size_t bytes) {
    byte_window *input = &self->input, output = {data, bytes, 0};
    while (decompressor_run(self->unpacker, input, &output, &self->failure)) {
        if (output.used_bytes)
            return (ssize_t)output.used_bytes;
        if (input->used_bytes < input->bytes)
            continue;
        const ssize_t got = read_raw(self, self->packed, sizeof self->packed);
        if (got <= 0)
            return !got && decompressor_finish(self->unpacker, &self->failure) ? 0 : -1;
        *input = (byte_window){self->packed, (size_t)got, 0};
    }
    return -1;
}

// Neither a failure nor the end is read past.
static ssize_t read_text(text_file *self, char *data, size_t bytes) {
    if (self->failure.status != OSP_OK || self->ended)
        return self->ended ? 0 : -1;
    const ssize_t got = (self->unpacker ? unpack : read_raw)(self, data, bytes);
    self->ended = !got;
    return got;
}

// Turns CRLF and CR into LF in place, and returns the new length.
static size_t unify_line_ends(text_file *self, char *data, size_t bytes) {
    if (!self->after_return && !memchr(data, '\r', bytes))
        return bytes;
    size_t kept = 0;
    for (size_t i = 0; i < bytes; i++) {
        bool repeats = data[i] == '\n' && self->after_return;
        self->after_return = data[i] == '\r';
        if (!repeats)
            data[kept++] = (char)(self->after_return ? '\n' : data[i]);
    }
    return kept;
}

static ssize_t read_stream(void *cookie, char *data, size_t bytes) {
    text_file *self = cookie;
    size_t given =
        (size_t)min64((int64_t)bytes, (int64_t)(self->head_bytes - self->head_given_bytes));
    memcpy(data, self->head + self->head_given_bytes, given);
    self->head_given_bytes += given;
    while (!given) {
        ssize_t got = read_text(self, data, bytes);
        if (got <= 0)
            return got;
        given = unify_line_ends(self, data, (size_t)got);
    }
    return (ssize_t)given;
}

static bool head_begins_with(const text_file *self, const char *magic, size_t bytes) {
    return self->head_bytes >= bytes && !memcmp(self->head, magic, bytes);
}

static bool fill_head(text_file *self, osp_error *error) {
    self->head_bytes = 0;
    for (ssize_t got = 1; got && self->head_bytes < TEXT_FILE_HEAD_BYTES;) {
        got =
            read_text(self, self->head + self->head_bytes, TEXT_FILE_HEAD_BYTES - self->head_bytes);
        if (got < 0)
            return FAIL(error, self->failure.status, "%s: %s", self->name, self->failure.message);
        self->head_bytes += (size_t)got;
    }
    return true;
}

// If the head is compressed, reads it again through a decompressor.
static bool unpack_head(text_file *self, int64_t limit_bytes, osp_error *error) {
    const compression kind = compression_of(self->head, self->head_bytes);
    if (kind == COMPRESSION_NONE)
        return self->head_bytes >= COMPRESSION_MAGIC_BYTES ||
               !compression_suffix_bytes(self->name) ||
               FAIL(error, OSP_ERROR_INPUT, "%s: the file is truncated", self->name);
    memcpy(self->packed, self->head, self->head_bytes);
    self->input = (byte_window){self->packed, self->head_bytes, 0};
    self->ended = false;
    return (self->unpacker = decompressor_open(kind, limit_bytes, error)) && fill_head(self, error);
}

static bool refuse_format(text_file *self, const binary_format *found, osp_error *error) {
    self->is_table = !found->remedy && self->is_regular && !self->unpacker;
    return found->remedy ? FAIL(error, OSP_ERROR_UNSUPPORTED, "%s: %s files are not read; %s",
                                self->name, found->format, found->remedy)
                         : FAIL(error, OSP_ERROR_UNSUPPORTED,
                                "%s: %s cannot be piped or compressed; name the file itself",
                                self->name, found->format);
}

static bool check_head(text_file *self, osp_error *error) {
    enum { TAR_MAGIC_AT = 257 };
    for (int i = 0; i < COUNT_OF(refused); i++)
        if (head_begins_with(self, refused[i].magic, refused[i].bytes))
            return refuse_format(self, &refused[i], error);
    if (memchr(self->head, 0, TAR_MAGIC_AT) && !memcmp(self->head + TAR_MAGIC_AT, "ustar", 5))
        return refuse_format(self, &(binary_format){.format = "tar", "unpack it into a folder"},
                             error);
    if (self->head_bytes >= 2 && !(self->head[0] && self->head[1]))
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "%s is binary or UTF-16; save it as UTF-8 text",
                    self->name);
    size_t mark_bytes = utf8_mark_bytes(self->head, self->head_bytes);
    self->head_bytes -= mark_bytes;
    memmove(self->head, self->head + mark_bytes, self->head_bytes);
    self->head_bytes = unify_line_ends(self, self->head, self->head_bytes);
    self->head[self->head_bytes] = 0;
    return true;
}

bool text_file_open(text_file *self, const char *path, int64_t limit_bytes, osp_error *error) {
    bool piped = !strcmp(path, "-");
    *self = (text_file){.name = piped ? "standard input" : path};
    self->descriptor =
        piped ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (self->descriptor < 0 || fstat(self->descriptor, &status))
        return FAIL_SYSTEM(error, "cannot open %s", self->name);
    self->is_regular = !piped && S_ISREG(status.st_mode);
    if (!fill_head(self, error) || !unpack_head(self, limit_bytes, error) ||
        !check_head(self, error))
        return false;
    self->stream = fopencookie(self, "r", (cookie_io_functions_t){.read = read_stream});
    return self->stream || FAIL_MEMORY(error);
}

void text_file_close(text_file *self) {
    if (self->stream)
        fclose(self->stream);
    decompressor_close(self->unpacker);
    if (self->descriptor < 0)
        return;
    if (self->dropped_bytes)
        drop_from_cache(self);
    close(self->descriptor);
}

int64_t text_file_memory_bytes(const text_file *self) {
    return self->unpacker ? decompressor_memory_bytes(self->unpacker) : 0;
}

void text_file_seek_damage(text_file *self) {
    char text[TEXT_FILE_HEAD_BYTES];
    ssize_t got = self->unpacker && self->is_regular;
    for (int64_t bytes = 0; got > 0 && bytes < DAMAGE_SEARCH_BYTES; bytes += got)
        got = read_text(self, text, sizeof text);
}
