#include "io/disk.h"

#include "base/sizes.h"

#include <errno.h>
#include <linux/magic.h>
#include <pwd.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <unistd.h>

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

// A file system that states no size, as some FUSE mounts do, does not count as full.
static int64_t free_bytes_of(const struct statfs *system) {
    double bytes = system->f_blocks ? (double)system->f_bavail * (double)system->f_frsize : 0x1p60;
    return (int64_t)(bytes < 0x1p60 ? bytes : 0x1p60);
}

static bool is_wsl2_root(uint64_t device) {
    struct utsname kernel;
    struct stat root;
    return !uname(&kernel) && strstr(kernel.release, "microsoft-standard") && !stat("/", &root) &&
           root.st_dev == device;
}

// WSL2's root claims a terabyte, but is a file that grows on a Windows drive. Linux is not told
// which; by default it is the system's, from which WSL also mounts its drivers.
static bool limit_to_windows_drive(disk_facts *facts, osp_error *error) {
    const char *drive = getenv("OVERSPILL_WSL_DRIVE");
    bool named = drive && *drive;
    struct stat status;
    struct statfs system;
    if (!named)
        drive = !stat("/mnt/c", &status) && status.st_dev != facts->device ? "/mnt/c"
                                                                           : "/usr/lib/wsl/drivers";
    if (stat(drive, &status) || statfs(drive, &system))
        return !named || FAIL_SYSTEM(error, "OVERSPILL_WSL_DRIVE: cannot use %s", drive);
    facts->device = status.st_dev;
    facts->limited_by_windows = free_bytes_of(&system) < facts->free_bytes;
    facts->free_bytes = min64(facts->free_bytes, free_bytes_of(&system));
    return true;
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
    *facts = (disk_facts){.free_bytes = free_bytes_of(&system),
                          .device = status.st_dev,
                          .in_memory = kind == TMPFS_MAGIC || kind == RAMFS_MAGIC,
                          .on_network = is_network(kind)};
    return !is_wsl2_root(facts->device) || limit_to_windows_drive(facts, error);
}

bool disk_require(const char *path, int64_t bytes, const char *purpose, osp_error *error) {
    disk_facts facts;
    if (!disk_inspect(path, &facts, error))
        return false;
    return bytes <= facts.free_bytes ||
           FAIL(error, OSP_ERROR_BUDGET,
                "not enough disk space at %s: %s needs %s, and %s is free%s", path, purpose,
                size_format(bytes).text, size_format(facts.free_bytes).text,
                facts.limited_by_windows ? " on the Windows drive that holds WSL's disk "
                                           "(OVERSPILL_WSL_DRIVE names it, if it is not C:)"
                                         : "");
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

// A folder that is kept in RAM, such as a tmpfs, would break the memory budget.
bool default_offload_folder(path_text *folder, osp_error *error) {
    disk_facts disk;
    if (!user_cache_folder("overspill", folder, error) || !disk_inspect(folder->text, &disk, error))
        return false;
    if (disk.in_memory)
        *folder = path_format("/var/tmp");
    return true;
}
