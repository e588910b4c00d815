// Asynchronous file I/O that bypasses the page cache.
#pragma once

#include "base/observer.h"

#include <sys/stat.h>
#include <sys/types.h>

// Memory addresses, file offsets and lengths of all transfers are multiples of this.
enum { IO_ALIGNMENT = 4096 };

// The system calls that touch weights, spills, exports and checkpoints. Tests replace them to make
// any one fail. Each behaves as its POSIX namesake, and may be called from any thread.
typedef struct {
    void *context;
    int (*open)(void *context, const char *path, int flags, mode_t mode);
    ssize_t (*pread)(void *context, int descriptor, void *data, size_t bytes, off_t offset);
    ssize_t (*pwrite)(void *context, int descriptor, const void *data, size_t bytes, off_t offset);
    int (*fallocate)(void *context, int descriptor, int mode, off_t offset, off_t bytes);
    int (*fsync)(void *context, int descriptor);
    int (*rename)(void *context, const char *from, const char *to);
} io_calls;

extern const io_calls io_system_calls;

typedef struct io_queue io_queue; // the I/O threads; serves one calling thread
typedef struct io_file io_file;

// Where a file system refuses direct I/O, at open or at first use, transfers go through the page
// cache and are dropped from it at once. The observer hears of that once, on the calling thread.
io_queue *io_open(const io_calls *calls, const osp_observer *observer, osp_error *error);
void io_close(io_queue *queue); // no request may be in flight
const io_calls *io_queue_calls(const io_queue *queue);
int64_t io_bytes_read(const io_queue *queue);
int64_t io_bytes_written(const io_queue *queue);

// Opens a file to read. Once anything has written to it, every read fails. It may be renamed or
// removed.
io_file *io_file_open(io_queue *queue, const char *path, osp_error *error);
// A private file that has no name, and so vanishes with the process. `folder` is made if absent,
// and refused if it is kept in RAM.
io_file *io_file_open_spill(io_queue *queue, const char *folder, osp_error *error);
// Makes sure that the first `bytes` of a new file can be written.
bool io_file_reserve(io_file *file, int64_t bytes, osp_error *error);
// Creates a file to write, or empties it.
io_file *io_file_create(io_queue *queue, const char *path, osp_error *error);
// Cuts a written file to its true length, and waits until the disk holds it.
bool io_file_finish(io_file *file, int64_t bytes, osp_error *error);
void io_file_close(io_file *file);
const char *io_file_path(const io_file *file);
bool io_file_status(const io_file *file, struct stat *status); // sets errno
// Fails if a file to read was written to, or replaced, between `earlier` and its opening.
bool io_file_check_version(const io_file *file, const struct stat *earlier, osp_error *error);
// Fails if it was written to since its opening. Every read checks this too.
bool io_file_check_unchanged(io_file *file, osp_error *error);

// Writes out a range that went through the page cache, and drops it from there. `bytes` of 0 means
// up to the end of the file.
bool io_evict(int descriptor, int64_t offset, int64_t bytes);

typedef struct io_request {
    io_file *file;
    void *data;
    int64_t offset, bytes;
    int64_t needed_bytes; // a read may meet the end of the file after this many
    bool write;
    void (*on_success)(struct io_request *); // optional; called on the I/O thread
    // The queue's own, from io_submit until io_wait returns.
    struct io_request *next;
    _Atomic bool done;
    int failure;
} io_request;

// Requests start in the order submitted, several at a time.
void io_submit(io_queue *queue, io_request *request);
// Whether io_wait would return at once.
bool io_is_done(const io_request *request);
// Every request is waited for once. An error names the file, the size and the cause.
bool io_wait(io_queue *queue, io_request *request, osp_error *error);
