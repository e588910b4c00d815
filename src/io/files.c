#include "io/files.h"

#include "base/sizes.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LINK_LIMIT = 40 }; // the kernel's

path_text path_resolve(const char *path) {
    path_text resolved = {"/"}, rest = path_format("%s", path), target;
    if (*path != '/' && !getcwd(resolved.text, sizeof resolved.text))
        return rest;
    int links = 0;
    for (const char *at = rest.text; *(at += strspn(at, "/"));) {
        path_text name = path_format("%.*s", (int)strcspn(at, "/"), at);
        path_text next = path_join(resolved.text, name.text);
        at += strlen(name.text);
        ssize_t length = readlink(next.text, target.text, PATH_MAX);
        if (length > 0 && links++ < LINK_LIMIT) {
            rest = path_format("%.*s%s", (int)length, target.text, at);
            at = rest.text;
            if (*at == '/')
                resolved = (path_text){"/"};
        } else if (strcmp(name.text, ".") != 0) {
            resolved = strcmp(name.text, "..") ? next : path_parent(resolved.text);
        }
    }
    return resolved;
}

bool path_leads_to(const char *path, const char *other) {
    path_text one = path_resolve(path), two = path_resolve(other);
    struct stat first, second;
    if (stat(one.text, &first) || stat(two.text, &second))
        return !strcmp(one.text, two.text);
    return S_ISREG(first.st_mode) && first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

bool path_is_within(const char *path, const char *folder) {
    path_text inner = path_join(path_resolve(path).text, "");
    path_text outer = path_join(path_resolve(folder).text, "");
    return !strncmp(inner.text, outer.text, strlen(outer.text));
}

bool path_is_link(const char *path) {
    return readlink(path, &(char){0}, 1) > 0;
}

bool path_find_kind(const char *path, path_kind *kind, osp_error *error) {
    struct stat status;
    *kind = PATH_ABSENT;
    if (lstat(path, &status))
        return errno == ENOENT || FAIL_SYSTEM(error, "cannot use %s", path);
    *kind = S_ISREG(status.st_mode)   ? PATH_FILE
            : S_ISDIR(status.st_mode) ? PATH_FOLDER
                                      : PATH_OTHER;
    return true;
}

bool file_take_stamp(const char *path, file_stamp *stamp) {
    struct stat status;
    if (lstat(path, &status) || !S_ISREG(status.st_mode))
        return false;
    *stamp = (file_stamp){(int64_t)status.st_ino, status.st_size, status.st_mtim.tv_sec,
                          status.st_mtim.tv_nsec};
    return true;
}

int64_t file_size_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur > INT64_MAX ? INT64_MAX
                                                                         : (int64_t)limit.rlim_cur;
}

bool file_check_size(const char *path, int64_t bytes, osp_error *error) {
    return bytes <= file_size_limit() ||
           FAIL(error, OSP_ERROR_BUDGET, "cannot write %s to %s: %s, since `ulimit -f` allows %s",
                size_format(bytes).text, path, strerror(EFBIG),
                size_format(file_size_limit()).text);
}

// Unlike nftw, this allocates nothing, so it can clean up after memory has run out.
static bool remove_at(int parent, const char *name) {
    if (!unlinkat(parent, name, 0) || errno == ENOENT)
        return true;
    int folder = errno == EISDIR
                     ? openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
                     : -1;
    if (folder < 0)
        return false;
    struct dirent64 entries[2];
    ssize_t bytes = 0;
    bool ok = true;
    while (ok && (bytes = getdents64(folder, entries, sizeof entries)) > 0)
        for (const char *at = (char *)entries; ok && at < (char *)entries + bytes;) {
            const struct dirent64 *entry = (const void *)at;
            ok = !path_stays_inside(entry->d_name) || remove_at(folder, entry->d_name);
            at += entry->d_reclen;
        }
    int cause = errno;
    close(folder);
    errno = cause;
    return ok && !bytes && !unlinkat(parent, name, AT_REMOVEDIR);
}

file_lock file_try_lock(int descriptor) {
    if (!flock(descriptor, LOCK_EX | LOCK_NB))
        return FILE_LOCK_TAKEN;
    // Each file system that lacks locks has its own errno for that.
    return errno == EWOULDBLOCK ? FILE_LOCK_BUSY : FILE_LOCK_UNSUPPORTED;
}

bool path_remove(const char *path, osp_error *error) {
    return !path_exists(path) || remove_at(AT_FDCWD, path) ||
           FAIL_SYSTEM(error, "cannot remove %s", path);
}

bool path_rename(const io_calls *calls, const char *from, const char *to, osp_error *error) {
    return !calls->rename(calls->context, from, to) ||
           FAIL_SYSTEM(error, "cannot rename %s to %s", from, to);
}

bool folder_make(const char *path, osp_error *error) {
    if (path_is_folder(path))
        return true;
    path_text parent = path_parent(path);
    int failed = mkdir(path, 0777);
    if (failed && errno == ENOENT && strlen(parent.text) < strlen(path)) {
        if (!folder_make(parent.text, error))
            return false;
        failed = mkdir(path, 0777);
    }
    if (failed)
        return (errno == EEXIST && path_is_folder(path)) ||
               FAIL_SYSTEM(error, "cannot make the folder %s", path);
    // Without this sync, a power cut could lose the new folder and all that was synced inside it.
    return folder_sync(&io_system_calls, parent.text, error);
}

bool folder_sync(const io_calls *calls, const char *path, osp_error *error) {
    int descriptor = calls->open(calls->context, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
    if (descriptor < 0) // a folder without read permission cannot be synced
        return errno == EACCES || FAIL_SYSTEM(error, "cannot open the folder %s", path);
    // Some network file systems cannot sync a folder, and need not.
    bool ok = !calls->fsync(calls->context, descriptor) || errno == EINVAL ||
              FAIL_SYSTEM(error, "cannot sync the folder %s", path);
    close(descriptor);
    return ok;
}

bool folder_list(const char *path, buffer *names, osp_error *error) {
    struct dirent **entries;
    int count = scandir(path, &entries, NULL, versionsort);
    if (count < 0)
        return FAIL_SYSTEM(error, "cannot read the folder %s", path);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (path_stays_inside(name))
            names_add(names, name);
        free(entries[i]);
    }
    free((void *)entries);
    return buffer_check(names, error);
}

bool folder_publish(const io_calls *calls, const char *partial, const char *path,
                    osp_error *error) {
    path_text old = path_with_suffix(path, ".replaced");
    bool replacing = path_exists(path);
    if (!folder_sync(calls, partial, error))
        return false;
    if (replacing && !(path_remove(old.text, error) && path_rename(calls, path, old.text, error)))
        return false;
    if (path_rename(calls, partial, path, error))
        return folder_sync(calls, path_parent(path).text, error) && path_remove(old.text, error);
    if (replacing)
        (void)calls->rename(calls->context, old.text, path);
    return false;
}

bool file_write_at(const io_calls *calls, int descriptor, const void *data, size_t bytes,
                   int64_t offset) {
    for (size_t done = 0; done < bytes;) {
        ssize_t moved = calls->pwrite(calls->context, descriptor, (const char *)data + done,
                                      bytes - done, offset + (off_t)done);
        if (!moved)
            errno = ENOSPC;
        if (moved > 0)
            done += (size_t)moved;
        else if (errno != EINTR)
            return false;
    }
    return true;
}

static bool copy_all(const io_calls *calls, int descriptor, int source) {
    char piece[32 << 10];
    for (off_t done = 0;;) {
        ssize_t moved = calls->pread(calls->context, source, piece, sizeof piece, done);
        if (moved > 0) // whatever a short write leaves is read again
            moved = calls->pwrite(calls->context, descriptor, piece, (size_t)moved, done);
        else if (!moved)
            return true;
        if (moved > 0)
            done += moved;
        else if (!moved || errno != EINTR)
            return false;
    }
}

// The content is `data`, or else what the descriptor `source` holds.
static bool replace_file(const io_calls *calls, const char *path, const void *data, size_t bytes,
                         int source, osp_error *error) {
    path_text partial = path_with_suffix(path, ".partial");
    int flags = O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC;
    int descriptor = calls->open(calls->context, partial.text, flags, 0666);
    if (descriptor < 0)
        return FAIL_SYSTEM(error, "cannot create %s", path);
    bool ok = source < 0 ? file_write_at(calls, descriptor, data, bytes, 0)
                         : copy_all(calls, descriptor, source);
    ok = (ok && !calls->fsync(calls->context, descriptor)) ||
         FAIL_SYSTEM(error, "cannot write %s", path);
    (void)posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
    ok = ok && path_rename(calls, partial.text, path, error);
    if (!ok)
        (void)unlink(partial.text);
    return ok;
}

bool file_write(const io_calls *calls, const char *path, const void *data, size_t bytes,
                osp_error *error) {
    return replace_file(calls, path, data, bytes, -1, error);
}

bool file_copy(const io_calls *calls, const char *from, const char *to, osp_error *error) {
    int source = calls->open(calls->context, from, O_RDONLY | O_CLOEXEC, 0);
    if (source < 0)
        return FAIL_SYSTEM(error, "cannot open %s", from);
    bool ok = file_copy_open(calls, source, to, error) || FAIL_WITHIN(error, "copying %s", from);
    close(source);
    return ok;
}

bool file_copy_open(const io_calls *calls, int source, const char *path, osp_error *error) {
    return replace_file(calls, path, NULL, 0, source, error);
}

bool file_detach(const io_calls *calls, int *descriptor, const char *folder, osp_error *error) {
    int copy = calls->open(calls->context, folder, O_RDWR | O_TMPFILE | O_CLOEXEC, 0600);
    if (copy < 0)
        return true;
    bool ok = (copy_all(calls, copy, *descriptor) && io_evict(copy, 0, 0)) ||
              FAIL_SYSTEM(error, "cannot keep a copy in %s", folder);
    close(ok ? *descriptor : copy);
    if (ok)
        *descriptor = copy;
    return ok;
}
