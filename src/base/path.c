#include "base/path.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>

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

path_text path_with_suffix(const char *path, const char *suffix) {
    return path_format("%.*s%s", length_without_slashes(path, strlen(path)), path, suffix);
}

bool path_has_suffix(const char *path, const char *suffix) {
    size_t length = strlen(path), wanted = strlen(suffix);
    return length >= wanted && !strcmp(path + length - wanted, suffix);
}

bool path_name_matches(const char *path, const char *pattern) {
    const char *slash = strrchr(path, '/');
    return !fnmatch(pattern, slash ? slash + 1 : path, FNM_CASEFOLD);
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
