#include "io/text_file.h"

#include "base/sizes.h"
#include "base/utf8.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC(text) text, sizeof(text) - 1
#define TO_JSON "convert it with the datasets package: "

static const struct {
    const char *magic;
    size_t bytes;
    const char *format, *remedy;
} refused[] = {
    {MAGIC("PAR1\x15"), "Parquet", TO_JSON "Dataset.from_parquet(path).to_json(\"rows.jsonl\")"},
    {MAGIC("ARROW1\0"), "Arrow", TO_JSON "Dataset.from_file(path).to_json(\"rows.jsonl\")"},
    {MAGIC("\xff\xff\xff\xff"), "Arrow", TO_JSON "Dataset.from_file(path).to_json(\"rows.jsonl\")"},
    {MAGIC("\x1f\x8b"), "gzip", "unpack it with gunzip"},
    {MAGIC("\x28\xb5\x2f\xfd"), "zstd", "unpack it with unzstd"},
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
        ssize_t got = read_raw(self, data, bytes);
        if (got <= 0)
            return got;
        given = unify_line_ends(self, data, (size_t)got);
    }
    return (ssize_t)given;
}

static bool head_begins_with(const text_file *self, const char *magic, size_t bytes) {
    return self->head_bytes >= bytes && !memcmp(self->head, magic, bytes);
}

static bool read_head(text_file *self, osp_error *error) {
    for (ssize_t got = 1; got && self->head_bytes < TEXT_FILE_HEAD_BYTES;) {
        got =
            read_raw(self, self->head + self->head_bytes, TEXT_FILE_HEAD_BYTES - self->head_bytes);
        if (got < 0)
            return FAIL_SYSTEM(error, "cannot read %s", self->name);
        self->head_bytes += (size_t)got;
    }
    for (int i = 0; i < COUNT_OF(refused); i++)
        if (head_begins_with(self, refused[i].magic, refused[i].bytes))
            return FAIL(error, OSP_ERROR_UNSUPPORTED, "%s: %s files are not read; %s", self->name,
                        refused[i].format, refused[i].remedy);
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

bool text_file_open(text_file *self, const char *path, osp_error *error) {
    bool piped = !strcmp(path, "-");
    *self = (text_file){.name = piped ? "standard input" : path};
    self->descriptor =
        piped ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (self->descriptor < 0 || fstat(self->descriptor, &status))
        return FAIL_SYSTEM(error, "cannot open %s", self->name);
    if (S_ISDIR(status.st_mode))
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "%s is a folder; name one file in it, or for a saved dataset, " TO_JSON
                    "load_from_disk(path).to_json(\"rows.jsonl\")",
                    self->name);
    self->total_bytes = S_ISREG(status.st_mode) ? status.st_size : 0;
    if (!read_head(self, error))
        return false;
    self->stream = fopencookie(self, "r", (cookie_io_functions_t){.read = read_stream});
    return self->stream || FAIL_MEMORY(error);
}

void text_file_close(text_file *self) {
    if (self->stream)
        fclose(self->stream);
    if (self->descriptor < 0)
        return;
    if (self->dropped_bytes)
        drop_from_cache(self);
    close(self->descriptor);
}
