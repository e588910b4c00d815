// Making, replacing and removing folders and small files.
#pragma once

#include "base/buffer.h"
#include "base/path.h"
#include "io/io.h"

// A list of names is a buffer in which each is ended by a NUL.
static inline void names_add(buffer *names, const char *name) {
    buffer_append(names, name, strlen(name) + 1);
}

#define FOR_EACH_NAME(name, names)                                                                 \
    for (const char *(name) = buffer_text(names); *(name); (name) += strlen(name) + 1)

// The absolute path with no link, "." or "..". Unlike with realpath, it need not exist.
path_text path_resolve(const char *path);
// Whether both name one regular file, or would once it is made.
bool path_leads_to(const char *path, const char *other);
// Whether `path` is `folder` or lies below it, once both are resolved.
bool path_is_within(const char *path, const char *folder);
bool path_is_link(const char *path);

typedef enum { PATH_ABSENT, PATH_FILE, PATH_FOLDER, PATH_OTHER } path_kind;
// Follows no link. Fails where the system cannot tell.
bool path_find_kind(const char *path, path_kind *kind, osp_error *error);

// What changes when a file is written to or replaced. Links are not followed.
typedef struct {
    int64_t inode, bytes, seconds, nanoseconds;
} file_stamp;

// False for anything but a regular file.
bool file_take_stamp(const char *path, file_stamp *stamp);

// The longest file that this process may write, as `ulimit -f` sets it.
int64_t file_size_limit(void);
bool file_check_size(const char *path, int64_t bytes, osp_error *error);

typedef enum { FILE_LOCK_TAKEN, FILE_LOCK_BUSY, FILE_LOCK_UNSUPPORTED } file_lock;
// Locks an open file or folder against other processes until it is closed. Does not wait.
file_lock file_try_lock(int descriptor);

// Removes a file, or a folder with all that it holds. Follows no link. What is absent is no error.
bool path_remove(const char *path, osp_error *error);
bool path_rename(const io_calls *calls, const char *from, const char *to, osp_error *error);

bool folder_make(const char *path, osp_error *error); // durably, with its parents; it may exist
bool folder_sync(const io_calls *calls, const char *path, osp_error *error);
bool folder_list(const char *path, buffer *names, osp_error *error); // adds them in order
// Durably renames a complete folder to `path`. One that is there already is first moved to
// PATH.replaced, and then removed, or put back on a failure.
bool folder_publish(const io_calls *calls, const char *partial, const char *path, osp_error *error);

// Goes on after short and interrupted writes. Fails with errno set.
bool file_write_at(const io_calls *calls, int descriptor, const void *data, size_t bytes,
                   int64_t offset);

// Each writes PATH.partial, syncs it and renames it, so that the file is whole or as it was.
bool file_write(const io_calls *calls, const char *path, const void *data, size_t bytes,
                osp_error *error);
bool file_copy(const io_calls *calls, const char *from, const char *to, osp_error *error);
bool file_copy_open(const io_calls *calls, int source, const char *path, osp_error *error);

// Swaps an open file for a nameless copy in `folder`, which nothing else can change. Leaves it as
// it is where no such file can be made.
bool file_detach(const io_calls *calls, int *descriptor, const char *folder, osp_error *error);
