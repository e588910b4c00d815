#include "io/io.h"

#include "base/sizes.h"
#include "base/thread.h"
#include "io/disk.h"
#include "io/files.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum { THREADS = 8, STACK_BYTES = 256 << 10 };
enum { SAMPLES = 16, SAMPLE_BYTES = 512 };
enum { ENDED_EARLY = -1 }; // a request's failure that no errno names

struct io_queue {
    io_calls calls;
    osp_observer observer;
    bool told_of_fallback;
    _Atomic int64_t bytes_read, bytes_written;
    pthread_t threads[THREADS];
    int thread_count;

    pthread_mutex_t lock;    // between the caller and the threads, over what follows
    pthread_cond_t has_work; // the threads wait here
    pthread_cond_t has_done; // the caller waits here
    io_request *first, *last;
    bool closing;
};

// The first bytes of an earlier read, kept to check later that the file still holds them.
typedef struct {
    int64_t offset, bytes;
    uint64_t hash;
} sample;

struct io_file {
    io_queue *queue;
    int descriptor;
    _Atomic bool direct;
    bool spill;
    int64_t reserved_bytes;

    // For noticing that a file changes while it is read. Only the calling thread uses these.
    bool watched, changed;
    struct stat opened;
    sample samples[SAMPLES]; // one for each equal part of the file

    char path[]; // of a spill file, its folder
};

bool io_evict(int descriptor, int64_t offset, int64_t bytes) {
    unsigned flags =
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    // A write error is reported only once, so a later fsync would not see it.
    bool ok =
        !sync_file_range(descriptor, offset, bytes, flags) || (errno != EIO && errno != ENOSPC);
    // A page that the range covers only in part would stay, and pages may be larger than blocks.
    int64_t page_bytes = sysconf(_SC_PAGESIZE), start = round_down(offset, page_bytes);
    (void)posix_fadvise(descriptor, start, bytes ? round_up(offset + bytes, page_bytes) - start : 0,
                        POSIX_FADV_DONTNEED);
    return ok;
}

static void leave_direct_mode(io_file *file) {
    (void)fcntl(file->descriptor, F_SETFL, fcntl(file->descriptor, F_GETFL) & ~O_DIRECT);
    // The kernel's own read-ahead would leave pages that no request evicts.
    (void)posix_fadvise(file->descriptor, 0, 0, POSIX_FADV_RANDOM);
    file->direct = false;
}

static bool ends_by(const io_file *file, int64_t offset) {
    struct stat status;
    return !fstat(file->descriptor, &status) && status.st_size <= offset;
}

static ssize_t transfer_rest(const io_request *request, int64_t done) {
    const io_calls *calls = &request->file->queue->calls;
    int descriptor = request->file->descriptor;
    char *data = (char *)request->data + done;
    size_t bytes = (size_t)(request->bytes - done);
    if (request->write)
        return calls->pwrite(calls->context, descriptor, data, bytes, request->offset + done);
    return calls->pread(calls->context, descriptor, data, bytes, request->offset + done);
}

// Returns 0, an errno or ENDED_EARLY.
static int transfer(const io_request *request) {
    io_file *file = request->file;
    int64_t done = 0;
    while (done < request->bytes) {
        bool direct = file->direct;
        ssize_t moved = transfer_rest(request, done);
        if (moved < 0 && errno == EINVAL && direct)
            leave_direct_mode(file);
        else if (moved < 0 && errno != EINTR)
            return errno;
        if (moved < 0)
            continue;
        done += moved;
        if (!moved ||
            (!request->write && done < request->bytes && ends_by(file, request->offset + done)))
            break;
        if (direct && moved > IO_ALIGNMENT)
            done = round_down(done, IO_ALIGNMENT); // a direct transfer cannot go on from elsewhere
    }
    *(request->write ? &file->queue->bytes_written : &file->queue->bytes_read) += done;
    if (!file->direct && done && !io_evict(file->descriptor, request->offset, request->bytes))
        return errno;
    if (request->write)
        return done < request->bytes ? ENOSPC : 0;
    return done < request->needed_bytes ? ENDED_EARLY : 0;
}

static void *serve(void *argument) {
    io_queue *queue = argument;
    pthread_mutex_lock(&queue->lock);
    while (!queue->closing) {
        io_request *request = queue->first;
        if (!request) {
            pthread_cond_wait(&queue->has_work, &queue->lock);
            continue;
        }
        queue->first = request->next;
        pthread_mutex_unlock(&queue->lock);
        request->failure = transfer(request);
        if (!request->failure && request->on_success)
            request->on_success(request);
        pthread_mutex_lock(&queue->lock);
        request->done = true;
        pthread_cond_signal(&queue->has_done);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

// Returns 0 or an errno.
static int start_threads(io_queue *queue) {
    for (; queue->thread_count < THREADS; queue->thread_count++) {
        int failure = thread_start(&queue->threads[queue->thread_count], STACK_BYTES, serve, queue);
        if (failure)
            return failure;
    }
    return 0;
}

io_queue *io_open(const io_calls *calls, const osp_observer *observer, osp_error *error) {
    io_queue *queue = calloc(1, sizeof *queue);
    if (!queue) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    queue->calls = *calls;
    if (observer)
        queue->observer = *observer;
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->has_work, NULL);
    pthread_cond_init(&queue->has_done, NULL);
    errno = start_threads(queue);
    if (!errno)
        return queue;
    error_set_system(error, "cannot start the I/O threads");
    io_close(queue);
    return NULL;
}

void io_close(io_queue *queue) {
    if (!queue)
        return;
    pthread_mutex_lock(&queue->lock);
    assert(!queue->first);
    queue->closing = true;
    pthread_cond_broadcast(&queue->has_work);
    pthread_mutex_unlock(&queue->lock);
    for (int i = 0; i < queue->thread_count; i++)
        pthread_join(queue->threads[i], NULL);
    pthread_cond_destroy(&queue->has_done);
    pthread_cond_destroy(&queue->has_work);
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

const io_calls *io_queue_calls(const io_queue *queue) {
    return &queue->calls;
}

int64_t io_bytes_read(const io_queue *queue) {
    return queue->bytes_read;
}

int64_t io_bytes_written(const io_queue *queue) {
    return queue->bytes_written;
}

static const char *kind_of(const io_file *file) {
    return file->spill ? "a spill file in " : "";
}

static void tell_of_fallback(const io_file *file) {
    io_queue *queue = file->queue;
    if (file->direct || queue->told_of_fallback)
        return;
    queue->told_of_fallback = true;
    notify(&queue->observer,
           "no direct I/O for %s%s; going through the page cache, which is slower", kind_of(file),
           file->path);
}

static int open_descriptor(const io_file *file, int flags) {
    const io_calls *calls = &file->queue->calls;
    flags |= O_CLOEXEC;
    if (!file->spill)
        return calls->open(calls->context, file->path, flags, 0666);
    int descriptor = calls->open(calls->context, file->path, flags | O_TMPFILE | O_EXCL, 0600);
    if (descriptor >= 0 || (errno != EOPNOTSUPP && errno != EISDIR))
        return descriptor;
    uint64_t tag;
    if (getrandom(&tag, sizeof tag, 0) < 0)
        return -1;
    path_text path = path_format("%s/spill-%016" PRIx64, file->path, tag);
    descriptor = calls->open(calls->context, path.text, flags | O_CREAT | O_EXCL, 0600);
    int cause = errno;
    (void)unlink(path.text); // an open that is refused for O_DIRECT has still made the file
    errno = cause;
    return descriptor;
}

static io_file *open_file(io_queue *queue, const char *path, int flags, bool spill,
                          osp_error *error) {
    size_t path_bytes = strlen(path) + 1;
    io_file *file = calloc(1, sizeof *file + path_bytes);
    if (!file) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    file->queue = queue;
    file->spill = spill;
    memcpy(file->path, path, path_bytes);
    file->descriptor = open_descriptor(file, flags | O_DIRECT);
    file->direct = file->descriptor >= 0;
    if (!file->direct && errno == EINVAL)
        file->descriptor = open_descriptor(file, flags);
    if (file->descriptor < 0) {
        error_set_system(error, "cannot %s %s%s", flags == O_RDONLY ? "open" : "create",
                         kind_of(file), path);
        free(file);
        return NULL;
    }
    if (!file->direct)
        leave_direct_mode(file);
    tell_of_fallback(file);
    return file;
}

io_file *io_file_open(io_queue *queue, const char *path, osp_error *error) {
    io_file *file = open_file(queue, path, O_RDONLY, false, error);
    if (!file || (file->watched = io_file_status(file, &file->opened)))
        return file;
    error_set_system(error, "cannot examine %s", path);
    io_file_close(file);
    return NULL;
}

io_file *io_file_create(io_queue *queue, const char *path, osp_error *error) {
    return open_file(queue, path, O_WRONLY | O_CREAT | O_TRUNC, false, error);
}

io_file *io_file_open_spill(io_queue *queue, const char *folder, osp_error *error) {
    bool usable = disk_allows_spills(folder, error) && folder_make(folder, error);
    return usable ? open_file(queue, folder, O_RDWR, true, error) : NULL;
}

bool io_file_reserve(io_file *file, int64_t bytes, osp_error *error) {
    const io_calls *calls = &file->queue->calls;
    if (bytes <= file->reserved_bytes)
        return true;
    // Asked first, since a fallocate that fails keeps what it took, and the disk stays full.
    if (!disk_require(file->path, bytes - file->reserved_bytes,
                      file->spill ? "spilled state" : "the file", error))
        return false;
    int result;
    do
        result = calls->fallocate(calls->context, file->descriptor, 0, 0, bytes);
    while (result && errno == EINTR);
    if (result && errno == EOPNOTSUPP)
        result = ends_by(file, bytes) ? ftruncate(file->descriptor, bytes) : 0;
    if (result)
        return FAIL_SYSTEM(error, "cannot reserve %s for %s%s", size_format(bytes).text,
                           kind_of(file), file->path);
    file->reserved_bytes = bytes;
    return true;
}

bool io_file_finish(io_file *file, int64_t bytes, osp_error *error) {
    const io_calls *calls = &file->queue->calls;
    if (ftruncate(file->descriptor, bytes) || calls->fsync(calls->context, file->descriptor))
        return FAIL_SYSTEM(error, "cannot write %s to %s", size_format(bytes).text, file->path);
    return true;
}

void io_file_close(io_file *file) {
    if (!file)
        return;
    close(file->descriptor);
    free(file);
}

const char *io_file_path(const io_file *file) {
    return file->path;
}

bool io_file_status(const io_file *file, struct stat *status) {
    return !fstat(file->descriptor, status);
}

void io_submit(io_queue *queue, io_request *request) {
    assert(((int64_t)(uintptr_t)request->data | request->offset | request->bytes) % IO_ALIGNMENT ==
           0);
    request->next = NULL;
    request->done = false;
    pthread_mutex_lock(&queue->lock);
    *(queue->first ? &queue->last->next : &queue->first) = request;
    queue->last = request;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->has_work);
}

bool io_is_done(const io_request *request) {
    return request->done;
}

static bool is_same_time(struct timespec one, struct timespec other) {
    return one.tv_sec == other.tv_sec && one.tv_nsec == other.tv_nsec;
}

static bool is_same_version(const struct stat *one, const struct stat *other) {
    return one->st_size == other->st_size && is_same_time(one->st_mtim, other->st_mtim);
}

static bool refuse_changed(const io_file *file, osp_error *error) {
    return FAIL(error, OSP_ERROR_INPUT,
                "%s changed while it was in use; start again once nothing writes to it",
                file->path);
}

bool io_file_check_version(const io_file *file, const struct stat *earlier, osp_error *error) {
    return is_same_version(&file->opened, earlier) || refuse_changed(file, error);
}

static void keep_sample(const io_request *read) {
    io_file *file = read->file;
    sample *kept = &file->samples[read->offset / (file->opened.st_size / SAMPLES + 1) % SAMPLES];
    int64_t bytes = min64(read->needed_bytes, SAMPLE_BYTES);
    if (!kept->bytes)
        *kept = (sample){read->offset, bytes, XXH3_64bits(read->data, (size_t)bytes)};
}

static bool still_holds_samples(io_file *file) {
    _Alignas(IO_ALIGNMENT) char block[IO_ALIGNMENT];
    for (const sample *kept = file->samples; kept < file->samples + SAMPLES; kept++) {
        io_request read = {file, block, kept->offset, IO_ALIGNMENT, .needed_bytes = kept->bytes};
        if (kept->bytes &&
            (transfer(&read) || XXH3_64bits(block, (size_t)kept->bytes) != kept->hash))
            return false;
    }
    return true;
}

// A write moves the modification time before its data can be read, so asking after each read is
// enough. A copy that puts that time back still moves the change time. But so do a rename, a new
// link and chmod, which are harmless, so then the samples decide.
static bool has_changed(io_file *file) {
    struct stat now;
    if (file->changed || !io_file_status(file, &now))
        return file->changed;
    file->changed =
        !is_same_version(&now, &file->opened) ||
        (!is_same_time(now.st_ctim, file->opened.st_ctim) && !still_holds_samples(file));
    file->opened.st_ctim = now.st_ctim;
    return file->changed;
}

bool io_file_check_unchanged(io_file *file, osp_error *error) {
    return !file->watched || !has_changed(file) || refuse_changed(file, error);
}

bool io_wait(io_queue *queue, io_request *request, osp_error *error) {
    if (!request->done) {
        pthread_mutex_lock(&queue->lock);
        while (!request->done)
            pthread_cond_wait(&queue->has_done, &queue->lock);
        pthread_mutex_unlock(&queue->lock);
    }
    io_file *file = request->file;
    tell_of_fallback(file);
    if (!io_file_check_unchanged(file, error))
        return false;
    if (file->watched && !request->failure)
        keep_sample(request);
    if (!request->failure)
        return true;
    if (request->failure == ENDED_EARLY)
        return FAIL(error, OSP_ERROR_INPUT, "%s%s is truncated: it ends before byte %" PRId64,
                    kind_of(file), file->path, request->offset + request->needed_bytes);
    errno = request->failure;
    return FAIL_SYSTEM(error, "cannot %s %s at byte %" PRId64 " of %s%s",
                       request->write ? "write" : "read", size_format(request->bytes).text,
                       request->offset, kind_of(file), file->path);
}
