#include "base/model_file.h"

#include "base/path.h"
#include "base/sizes.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool check_regular(const char *path, struct stat *status, osp_error *error) {
    if (!stat(path, status))
        return S_ISREG(status->st_mode) ||
               FAIL(error, OSP_ERROR_INPUT, "%s is not a regular file", path);
    if (errno != ENOENT)
        return FAIL_SYSTEM(error, "cannot open %s", path);
    if (!path_exists(path))
        return FAIL(error, OSP_ERROR_INPUT, "%s is missing", path);
    return FAIL(error, OSP_ERROR_INPUT,
                "%s is a dangling link; download the model again, or copy it with `cp -rL`", path);
}

static bool is_lfs_pointer(FILE *file) {
    static const char mark[] = "version https://git-lfs";
    char start[sizeof mark] = "";
    return pread(fileno(file), start, sizeof mark - 1, 0) > 0 && !strcmp(start, mark);
}

FILE *model_file_open(const char *path, int64_t *bytes, osp_error *error) {
    struct stat status;
    if (!check_regular(path, &status, error))
        return NULL;
    FILE *file = fopen(path, "rbe");
    if (!file) {
        error_set_system(error, "cannot open %s", path);
        return NULL;
    }
    if (status.st_size < KIB && is_lfs_pointer(file)) {
        error_set(error, OSP_ERROR_INPUT,
                  "%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                  path);
        fclose(file);
        return NULL;
    }
    if (bytes)
        *bytes = status.st_size;
    return file;
}

bool model_file_check(const char *path, int64_t *bytes, osp_error *error) {
    FILE *file = model_file_open(path, bytes, error);
    bool sound = file;
    if (file)
        fclose(file);
    return sound;
}
