#include "base/machine.h"

#include "base/sizes.h"

#include <limits.h>
#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>
#include <xxhash.h>

enum { UNKNOWN = -1 };

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

// Number `index` after `label`, on the first line that starts with it. "max" is UNKNOWN.
static int64_t read_number(const char *folder, const char *name, const char *label, int index) {
    FILE *file = open_in(folder, name);
    if (!file)
        return UNKNOWN;
    char line[256];
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = !strncmp(line, label, strlen(label));
    fclose(file);
    int64_t number = UNKNOWN;
    for (char *at = line + strlen(label), *end; found && index-- >= 0; at = end) {
        number = strtoll(at, &end, 10);
        if (end == at)
            return UNKNOWN;
    }
    return number;
}

// cgroup v1 and v2 name their files differently, so both names are tried in each folder.
static void apply_memory_limit(machine *self, const char *group) {
    static const struct {
        const char *limit, *usage, *inactive_cache, *active_cache;
    } files[] = {
        {"memory.max", "memory.current", "inactive_file ", "active_file "},
        {"memory.high", "memory.current", "inactive_file ", "active_file "},
        {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file ",
         "total_active_file "},
    };
    for (int i = 0; i < COUNT_OF(files); i++) {
        int64_t limit = read_number(group, files[i].limit, "", 0);
        if (limit < 0)
            continue;
        // The page cache counts as used, but the kernel can reclaim it.
        int64_t used = read_number(group, files[i].usage, "", 0) -
                       max64(0, read_number(group, "memory.stat", files[i].inactive_cache, 0)) -
                       max64(0, read_number(group, "memory.stat", files[i].active_cache, 0));
        self->free_bytes = min64(self->free_bytes, max64(0, limit - max64(0, used)));
    }
}

static void apply_quota(machine *self, int64_t quota, int64_t period) {
    if (quota > 0 && period > 0)
        self->cores = (int)min64(self->cores, divide_up(quota, period));
}

// A limit may sit on any ancestor. In a container the path can be the host's, and then only the
// top of the mount exists: it is the container's own group.
static void apply_groups(machine *self, const char *root, const char *controllers,
                         const char *path) {
    char group[PATH_MAX];
    if (snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s/%s", root, controllers, path) >=
        PATH_MAX)
        return;
    const char *top = group + strlen(group) - strlen(path) - 1;
    for (char *end = group + strlen(group); end >= top; end = strrchr(group, '/')) {
        *end = 0;
        apply_memory_limit(self, group);
        apply_quota(self, read_number(group, "cpu.max", "", 0),
                    read_number(group, "cpu.max", "", 1));
        apply_quota(self, read_number(group, "cpu.cfs_quota_us", "", 0),
                    read_number(group, "cpu.cfs_period_us", "", 0));
    }
}

// Each line is "number:controllers:path"; version 2 names no controllers.
static void apply_control_groups(machine *self, const char *root) {
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return;
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        if (path)
            apply_groups(self, root, controllers, path);
    }
    fclose(file);
}

machine machine_measure_under(const char *root) {
    cpu_set_t mask = {0};
    int64_t available_kib = read_number(root, "proc/meminfo", "MemAvailable:", 0);
    machine self = {
        .cores = sched_getaffinity(0, sizeof mask, &mask) ? (int)sysconf(_SC_NPROCESSORS_ONLN)
                                                          : CPU_COUNT(&mask),
        .free_bytes = available_kib >= 0 ? available_kib * KIB
                                         : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE),
    };
    self.core_set = XXH3_64bits(&mask, sizeof mask);
    apply_control_groups(&self, root);
    self.budget_bytes = round_down(self.free_bytes / 5 * 4, MIB);
    return self;
}

machine machine_measure(void) {
    return machine_measure_under("");
}

// The kernel cuts a request for all cores down to those that the control groups allow.
int machine_unbound_cores(void) {
    cpu_set_t bound, all;
    memset(&all, 0xff, sizeof all);
    bool unbound =
        !sched_getaffinity(0, sizeof bound, &bound) && !sched_setaffinity(0, sizeof all, &all);
    int cores = machine_measure().cores;
    if (unbound)
        (void)sched_setaffinity(0, sizeof bound, &bound);
    return cores;
}

int64_t resident_bytes(void) {
    return max64(0, read_number("/proc/self", "status", "VmRSS:", 0)) * KIB;
}

int64_t peak_resident_bytes(void) {
    return max64(0, read_number("/proc/self", "status", "VmHWM:", 0)) * KIB;
}

bool machine_has_nvidia_driver(void) {
    return !access("/dev/nvidiactl", R_OK | W_OK) || !access("/usr/lib/wsl/lib/libcuda.so.1", R_OK);
}

bool machine_entropy(uint64_t *bits) {
    return getrandom(bits, sizeof *bits, 0) >= 0;
}

void release_free_heap(void) {
    malloc_trim(0);
}
