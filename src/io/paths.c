#include "io/paths.h"

#include "base/sizes.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

path_text path_format(const char *format, ...) {
    path_text path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

static int length_without_slashes(const char *path, size_t length) {
    while (length && path[length - 1] == '/')
        length--;
    return (int)length;
}

path_text path_join(const char *folder, const char *name) {
    return path_format("%.*s/%s", length_without_slashes(folder, strlen(folder)), folder, name);
}

path_text path_parent(const char *path) {
    const char *slash = memrchr(path, '/', (size_t)length_without_slashes(path, strlen(path)));
    int length = slash ? length_without_slashes(path, (size_t)(slash - path)) : 0;
    if (!length)
        return path_format("%s", *path == '/' ? "/" : ".");
    return path_format("%.*s", length, path);
}

bool path_has_suffix(const char *path, const char *suffix) {
    size_t length = strlen(path), wanted = strlen(suffix);
    return length >= wanted && !strcmp(path + length - wanted, suffix);
}

bool path_stays_inside(const char *name) {
    for (;; name++) {
        size_t length = strcspn(name, "/");
        if (length <= 2 && strspn(name, ".") == length) // "", "." or ".."
            return false;
        name += length;
        if (!*name)
            return true;
    }
}

static bool means_absent(int cause) {
    return cause == ENOENT || cause == ENOTDIR || cause == ENAMETOOLONG;
}

bool path_exists(const char *path) {
    struct stat status;
    return !lstat(path, &status) || !means_absent(errno);
}

bool path_check(const char *path, osp_error *error) {
    struct stat status;
    return !lstat(path, &status) || means_absent(errno) ||
           FAIL_SYSTEM(error, "cannot use %s", path);
}

bool path_is_folder(const char *path) {
    struct stat status;
    return !stat(path, &status) && S_ISDIR(status.st_mode);
}

bool path_is_same(const char *path, const char *other) {
    struct stat one, two;
    if (stat(path, &one) || stat(other, &two))
        return !means_absent(errno);
    return one.st_dev == two.st_dev && one.st_ino == two.st_ino;
}

// Allocates nothing, as nftw would: it also clears up after running out of memory.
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
    // Or a power cut could take it away, with all that has been synced inside it.
    return folder_sync(&io_system_calls, parent.text, error);
}

bool folder_sync(const io_calls *calls, const char *path, osp_error *error) {
    int descriptor = calls->open(calls->context, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
    if (descriptor < 0) // one that may be written but not read cannot be synced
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
            buffer_append(names, name, strlen(name) + 1);
        free(entries[i]);
    }
    free((void *)entries);
    return buffer_check(names, error);
}

bool folder_publish(const io_calls *calls, const char *staged, const char *path, osp_error *error) {
    path_text old = path_format("%.*s.replaced", length_without_slashes(path, strlen(path)), path);
    bool replacing = path_exists(path);
    if (!folder_sync(calls, staged, error))
        return false;
    if (replacing && !(path_remove(old.text, error) && path_rename(calls, path, old.text, error)))
        return false;
    if (path_rename(calls, staged, path, error))
        return folder_sync(calls, path_parent(path).text, error) && path_remove(old.text, error);
    if (replacing)
        (void)calls->rename(calls->context, old.text, path);
    return false;
}

static bool write_all(const io_calls *calls, int descriptor, const char *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t moved =
            calls->pwrite(calls->context, descriptor, data + done, bytes - done, (off_t)done);
        if (moved > 0)
            done += (size_t)moved;
        else if (!moved || errno != EINTR)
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
    path_text partial = path_format("%s.partial", path);
    int flags = O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC;
    int descriptor = calls->open(calls->context, partial.text, flags, 0666);
    if (descriptor < 0)
        return FAIL_SYSTEM(error, "cannot create %s", path);
    bool ok = source < 0 ? write_all(calls, descriptor, data, bytes)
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
    bool ok =
        replace_file(calls, to, NULL, 0, source, error) || FAIL_WITHIN(error, "copying %s", from);
    close(source);
    return ok;
}

static bool is_network(uint32_t kind) {
    static const uint32_t kinds[] = {
        NFS_SUPER_MAGIC, AFS_SUPER_MAGIC,
        V9FS_MAGIC, // which also carries the Windows drives of WSL2
        0xff534d42, // CIFS
        0xfe534d42, // SMB2
        0x00c36400, // Ceph
        0x0bd00bd0, // Lustre
        0x47504653, // GPFS
        0x19830326, // BeeGFS
    };
    for (int i = 0; i < COUNT_OF(kinds); i++)
        if (kind == kinds[i])
            return true;
    return false;
}

bool disk_inspect(const char *path, disk_facts *facts, osp_error *error) {
    path_text nearest = path_format("%s", path);
    struct stat status;
    while (stat(nearest.text, &status)) {
        if (errno != ENOENT || !strcmp(nearest.text, "."))
            return FAIL_SYSTEM(error, "cannot use %s", path);
        nearest = path_parent(nearest.text);
    }
    struct statfs system;
    if (statfs(nearest.text, &system))
        return FAIL_SYSTEM(error, "cannot inspect the file system of %s", path);
    uint32_t kind = (uint32_t)system.f_type;
    // One that states no size, as some FUSE mounts do, is not thereby full.
    double free_bytes =
        system.f_blocks ? (double)system.f_bavail * (double)system.f_frsize : 0x1p60;
    *facts = (disk_facts){.free_bytes = (int64_t)(free_bytes < 0x1p60 ? free_bytes : 0x1p60),
                          .device = status.st_dev,
                          .in_memory = kind == TMPFS_MAGIC || kind == RAMFS_MAGIC,
                          .on_network = is_network(kind)};
    return true;
}

bool disk_require(const char *path, int64_t bytes, const char *purpose, osp_error *error) {
    disk_facts facts;
    if (!disk_inspect(path, &facts, error))
        return false;
    return bytes <= facts.free_bytes ||
           FAIL(error, OSP_ERROR_BUDGET, "not enough disk space at %s: %s needs %s, and %s is free",
                path, purpose, size_format(bytes).text, size_format(facts.free_bytes).text);
}

bool disk_allows_spills(const char *path, osp_error *error) {
    disk_facts facts;
    return disk_inspect(path, &facts, error) &&
           (!facts.in_memory ||
            FAIL(error, OSP_ERROR_BUDGET,
                 "%s is kept in RAM, so spilling there would break the budget; give --offload-dir "
                 "a folder on a disk",
                 path));
}

bool user_cache_folder(const char *name, path_text *folder, osp_error *error) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (cache && *cache) {
        *folder = path_join(cache, name);
        return true;
    }
    char room[4096];
    struct passwd entry, *found = NULL;
    if ((!home || !*home) && !getpwuid_r(geteuid(), &entry, room, sizeof room, &found) && found)
        home = found->pw_dir;
    if (!home || !*home)
        return FAIL(error, OSP_ERROR_SYSTEM, "no cache folder: set HOME or XDG_CACHE_HOME");
    *folder = path_join(path_join(home, ".cache").text, name);
    return true;
}

// Spilling to RAM would break the budget by another door.
bool default_offload_folder(path_text *folder, osp_error *error) {
    disk_facts disk;
    if (!user_cache_folder("overspill", folder, error) || !disk_inspect(folder->text, &disk, error))
        return false;
    if (disk.in_memory)
        *folder = path_format("/var/tmp");
    return true;
}
