// The cache of quantized models: one file, an entry, for each model and pair of types.
//
// 1. An entry starts with a header of whole disk blocks, which holds NUL-ended strings: a title
//    with the version and a hash of the layout, then the stamp and the path of each source file.
//    Its last bytes are the checksum of all that follows it.
// 2. An entry is used only if its header is the very one that a conversion would write now, and
//    this job has read it through and found that checksum.
// 3. An entry gets its name once the disk holds all of it, and never changes afterwards. Reading
//    needs no lock, and goes on unharmed if the entry is replaced or removed.
// 4. Whoever makes or removes a file holds the folder's lock, so any partial file that the holder
//    finds was left by a process that died. Where there are no locks, each process converts into a
//    partial file of its own, which counts as left only once it has long stopped growing.
#include "loading/quantize.h"

#include "base/bytes.h"
#include "base/machine.h"
#include "base/quantized.h"
#include "base/random.h"
#include "io/disk.h"
#include "io/files.h"
#include "io/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define XXH_INLINE_ALL // for a state on the stack
#include <xxhash.h>

#define TITLE "overspill quantized weights"

enum { ENTRY_VERSION = 2, ABANDONED_SECONDS = 3600 };

typedef XXH64_canonical_t checksum;

typedef struct {
    const quantize_request *request;
    buffer header;
    int64_t bytes; // of the whole entry
    path_text folder, path;
    int lock;
    bool lockless; // the file system has no locks
} entry;

typedef struct {
    char text[96];
} stamp;

// No program can set the time of a file's last change, as it can that of its last write.
static stamp stamp_of(const struct stat *file) {
    stamp result;
    snprintf(result.text, sizeof result.text, "%lld %lld.%09ld %lld.%09ld",
             (long long)file->st_size, (long long)file->st_mtim.tv_sec, file->st_mtim.tv_nsec,
             (long long)file->st_ctim.tv_sec, file->st_ctim.tv_nsec);
    return result;
}

static void append_string(buffer *to, const char *text) {
    buffer_append(to, text, strlen(text) + 1);
}

static uint64_t hash_text(const char *text, uint64_t seed) {
    return XXH64(text, strlen(text), seed);
}

static bool list_file(io_file *source, buffer *sources, char path[PATH_MAX], osp_error *error) {
    struct stat file;
    if (!realpath(io_file_path(source), path) || !io_file_status(source, &file))
        return FAIL_SYSTEM(error, "cannot examine %s", io_file_path(source));
    if (!bytes_find(buffer_text(sources), sources->size, path, strlen(path) + 1)) {
        append_string(sources, stamp_of(&file).text);
        append_string(sources, path);
    }
    return true;
}

static bool list_scales(const tensor *from, buffer *sources, uint64_t *layout, osp_error *error) {
    const stored_scales *scales = from->scales;
    char path[PATH_MAX];
    for (int64_t i = 0; i < divide_up(from->rows, scales->matrix_rows); i++) {
        const file_place *home = &scales->homes[i];
        if ((!i || home->file != home[-1].file) && !list_file(home->file, sources, path, error))
            return false;
        const int64_t place[] = {home->offset, scales->block_rows, scales->block_columns};
        *layout = XXH64(place, sizeof place, hash_text(path, *layout));
    }
    return true;
}

// Gives each file's stamp and path once, and adds all that places a weight to the hashes.
static bool list_sources(const model *whole, buffer *sources, uint64_t *name, uint64_t *layout,
                         osp_error *error) {
    char path[PATH_MAX] = "";
    const io_file *listed = NULL;
    for (const parameter *each = whole->parameters;
         each < whole->parameters + whole->parameter_count; each++) {
        const tensor *from = &each->source;
        for (int64_t i = 0; each->quantized.rows && i < tensor_sections(from); i++) {
            const file_place home = tensor_section_home(from, i);
            if (home.file != listed && !list_file(home.file, sources, path, error))
                return false;
            listed = home.file;
            *name = random_derive(hash_text(path, *name), each->quantized.type);
            int64_t place[] = {home.offset, from->narrowed ? from->type : home.type, from->rows,
                               from->columns, each->shape.transposed};
            *layout = XXH64(place, sizeof place, random_derive(*layout, *name));
        }
        if (each->quantized.rows && from->scales && !list_scales(from, sources, layout, error))
            return false;
    }
    return buffer_check(sources, error);
}

static bool describe_entry(entry *self, const model *whole, osp_error *error) {
    buffer sources = {0}, *header = &self->header;
    uint64_t name = 0, layout = 0;
    bool done = list_sources(whole, &sources, &name, &layout, error);
    buffer_format(header, TITLE " %d.%d %016" PRIx64 "%c", QUANTIZED_VERSION, ENTRY_VERSION, layout,
                  0);
    buffer_append(header, buffer_text(&sources), sources.size);
    buffer_free(&sources);
    for (size_t zeros = 0;
         (zeros <= sizeof(checksum) || header->size % IO_ALIGNMENT) && !header->failed; zeros++)
        append_string(header, "");
    self->bytes = (int64_t)header->size + quantize_disk_bytes(whole);
    self->folder = path_format("%s/quantized-%u", self->request->offload_folder, geteuid());
    self->path = path_format("%s/%016" PRIx64 ".weights", self->folder.text, name);
    return done && buffer_check(header, error);
}

// The header, up to the checksum.
static size_t description_bytes(const entry *self) {
    return self->header.size - sizeof(checksum);
}

static bool read_header(const entry *self, io_reader *reader, checksum *stored, osp_error *error) {
    const void *data;
    for (int64_t done = 0, end = (int64_t)description_bytes(self), piece; done < end;
         done += piece) {
        if (!io_reader_borrow(reader, end - done, &data, &piece, error))
            return false;
        if (memcmp(data, self->header.data + done, (size_t)piece) != 0)
            return FAIL(error, OSP_ERROR_INPUT, "it is out of date, or its header is damaged");
    }
    return io_reader_read(reader, stored, sizeof *stored, error);
}

static bool check_weights(const entry *self, io_reader *reader, const checksum *stored,
                          osp_error *error) {
    osp_progress progress = {"checking", "bytes",
                             .total = self->bytes - (int64_t)self->header.size};
    XXH3_state_t hash;
    XXH3_64bits_reset(&hash);
    while (progress.done < progress.total) {
        const void *data;
        int64_t piece;
        if (!may_continue(self->request->observer, error) ||
            !io_reader_borrow(reader, progress.total, &data, &piece, error))
            return false;
        XXH3_64bits_update(&hash, data, (size_t)piece);
        progress.done += piece;
        notify_progress(self->request->observer, progress);
    }
    return XXH3_64bits_digest(&hash) == XXH64_hashFromCanonical(stored) ||
           FAIL(error, OSP_ERROR_INPUT, "it is damaged, for its checksum is wrong");
}

typedef struct {
    io_file *file;  // if the entry is there, and is what a conversion would make
    stamp seen;     // empty if it is not there
    osp_error flaw; // otherwise
} finding;

static stamp stamp_at(const char *path) {
    struct stat file;
    return stat(path, &file) ? (stamp){0} : stamp_of(&file);
}

// This costs one pass over the weights, as a token does when they are streamed. Checking tiles as
// they are used would save that, but would find damage only when it is too late to convert again.
static bool examine_entry(const entry *self, const model *whole, finding *found, osp_error *error) {
    io_queue *io = self->request->io;
    osp_error *flaw = &found->flaw;
    *found = (finding){.seen = stamp_at(self->path.text)};
    if (!*found->seen.text)
        return true;
    io_file *file = io_file_open(io, self->path.text, flaw);
    io_reader *reader = file ? io_reader_over(io, file, 0, self->bytes,
                                              quantize_memory_bytes(whole, self->request), flaw)
                             : NULL;
    checksum stored;
    struct stat status;
    if (reader && read_header(self, reader, &stored, flaw) &&
        ((io_file_status(file, &status) && status.st_size == self->bytes) ||
         FAIL(flaw, OSP_ERROR_INPUT, "it is damaged, for its length is wrong")) &&
        check_weights(self, reader, &stored, flaw))
        found->file = file;
    io_reader_close(reader);
    if (!found->file)
        io_file_close(file);
    return flaw->status != OSP_ERROR_STOPPED || stopped_on_request(error);
}

// Whether a source that the file's header names is gone, or has changed.
static bool is_stale(const char *path) {
    FILE *stream = fopen(path, "re");
    if (!stream)
        return false;
    char *texts[2] = {NULL, NULL};
    size_t sizes[2] = {0, 0};
    bool begun = getdelim(&texts[0], &sizes[0], 0, stream) > 0;
    bool stale = begun ? strncmp(texts[0], TITLE, strlen(TITLE)) != 0 : feof(stream);
    while (begun && !stale && getdelim(&texts[0], &sizes[0], 0, stream) > 1 &&
           getdelim(&texts[1], &sizes[1], 0, stream) > 1) {
        struct stat file;
        stale = stat(texts[1], &file) ? errno == ENOENT || errno == ENOTDIR
                                      : strcmp(texts[0], stamp_of(&file).text) != 0;
    }
    free(texts[0]);
    free(texts[1]);
    stale = stale && !ferror(stream);
    fclose(stream);
    return stale;
}

static bool is_abandoned(const entry *self, const char *partial) {
    struct stat file;
    return !self->lockless ||
           (!stat(partial, &file) && time(NULL) - file.st_mtime > ABANDONED_SECONDS);
}

static bool drop_stale_entries(const entry *self, osp_error *error) {
    buffer names = {0};
    bool done = folder_list(self->folder.text, &names, error);
    FOR_EACH_NAME(name, &names) {
        path_text path = path_join(self->folder.text, name);
        if (done && ((path_has_suffix(name, ".partial") && is_abandoned(self, path.text)) ||
                     (path_has_suffix(name, ".weights") && is_stale(path.text))))
            done = path_remove(path.text, error);
    }
    buffer_free(&names);
    return done;
}

// The offload folder may be one that all users share, such as /var/tmp.
static bool make_private_folder(const entry *self, osp_error *error) {
    const char *folder = self->folder.text;
    struct stat parent, made;
    if (!folder_make(self->request->offload_folder, error))
        return false;
    if ((mkdir(folder, 0700) && errno != EEXIST) || lstat(folder, &made) ||
        stat(self->request->offload_folder, &parent))
        return FAIL_SYSTEM(error, "cannot make %s", folder);
    return !(parent.st_mode & S_ISVTX) || made.st_uid == geteuid() ||
           FAIL(error, OSP_ERROR_INPUT, "%s belongs to another user; choose another --offload-dir",
                folder);
}

// The other party is any process that converts into this folder.
static bool take_lock(entry *self, bool wait, osp_error *error) {
    path_text path = path_join(self->folder.text, "lock");
    if ((self->lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600)) < 0)
        return FAIL_SYSTEM(error, "cannot open %s", path.text);
    file_lock lock;
    for (bool told = false; (lock = file_try_lock(self->lock)) != FILE_LOCK_TAKEN; told = true) {
        if (lock == FILE_LOCK_UNSUPPORTED)
            return self->lockless = true;
        if (!wait)
            return FAIL_SYSTEM(error, "cannot lock %s", path.text);
        if (!told)
            notify(self->request->observer, "Waiting for another process that quantizes into %s",
                   self->folder.text);
        if (!may_continue(self->request->observer, error))
            return false;
        sleep_seconds(0.05);
    }
    return true;
}

static bool check_disk(const entry *self, osp_error *error) {
    disk_facts disk;
    if (!disk_inspect(self->folder.text, &disk, error))
        return false;
    if (disk.in_memory)
        return FAIL(error, OSP_ERROR_BUDGET,
                    "%s is kept in RAM, so quantized weights there would break the budget; give "
                    "--offload-dir a folder on a disk",
                    self->request->offload_folder);
    return disk_require(self->folder.text, self->bytes + self->request->other_disk_bytes,
                        "the quantized weights (see --offload-dir)", error);
}

static bool write_checksum(const entry *self, const char *path, uint64_t hash, osp_error *error) {
    const io_calls *calls = io_queue_calls(self->request->io);
    checksum stored;
    XXH64_canonicalFromHash(&stored, hash);
    int descriptor = calls->open(calls->context, path, O_WRONLY | O_CLOEXEC, 0);
    const bool done = (descriptor >= 0 &&
                       file_write_at(calls, descriptor, &stored, sizeof stored,
                                     (int64_t)description_bytes(self)) &&
                       !calls->fsync(calls->context, descriptor)) ||
                      FAIL_SYSTEM(error, "cannot write %s", path);
    if (descriptor >= 0)
        close(descriptor);
    return done;
}

static bool make_entry(const entry *self, const model *whole, osp_error *error) {
    const quantize_request *request = self->request;
    const io_calls *calls = io_queue_calls(request->io);
    uint64_t tag, hash;
    if (!machine_entropy(&tag))
        return FAIL_SYSTEM(error, "cannot name a file in %s", self->folder.text);
    path_text partial = path_format("%s.%016" PRIx64 ".partial", self->path.text, tag);
    if (!check_disk(self, error))
        return false;
    notify(request->observer, "Quantizing the weights once, into %s (%s)", self->path.text,
           size_format(self->bytes).text);
    bool done =
        quantize_convert(whole, request, &self->header, partial.text, &hash, error) &&
        write_checksum(self, partial.text, hash, error) &&
        (!is_stale(partial.text) ||
         FAIL(error, OSP_ERROR_INPUT, "the model's files changed while they were in use")) &&
        path_rename(calls, partial.text, self->path.text, error) &&
        folder_sync(calls, self->folder.text, error) &&
        folder_sync(calls, request->offload_folder, error);
    if (!done)
        (void)path_remove(partial.text, &(osp_error){0});
    return done;
}

static io_file *find_or_make(entry *self, const model *whole, osp_error *error) {
    finding found;
    if (!examine_entry(self, whole, &found, error))
        return NULL;
    if (found.file) {
        osp_error untidy; // which is no reason to wait, or to fail
        if (take_lock(self, false, &untidy))
            (void)drop_stale_entries(self, &untidy);
        return found.file;
    }
    if (!take_lock(self, true, error))
        return NULL;
    bool made_meanwhile = strcmp(stamp_at(self->path.text).text, found.seen.text) != 0;
    if (made_meanwhile && (!examine_entry(self, whole, &found, error) || found.file))
        return found.file;
    if (*found.seen.text) {
        notify(self->request->observer, "Replacing %s: %s", self->path.text, found.flaw.message);
        if (!path_remove(self->path.text, error))
            return NULL;
    }
    if (!drop_stale_entries(self, error))
        return NULL;
    return make_entry(self, whole, error) ? io_file_open(self->request->io, self->path.text, error)
                                          : NULL;
}

io_file *quantize_bind(model *whole, const quantize_request *request, osp_error *error) {
    entry self = {request, .lock = -1};
    io_file *file = describe_entry(&self, whole, error) && make_private_folder(&self, error)
                        ? find_or_make(&self, whole, error)
                        : NULL;
    int64_t offset = (int64_t)self.header.size;
    for (int i = 0; i < whole->parameter_count; i++) {
        tensor *each = &whole->parameters[i].quantized;
        each->file = file;
        each->offset = offset;
        offset += round_up(each->rows * each->stride_bytes, IO_ALIGNMENT);
    }
    if (self.lock >= 0)
        close(self.lock);
    buffer_free(&self.header);
    return file;
}
