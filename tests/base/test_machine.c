#include "unit.h"

#include "base/arena.h"
#include "base/machine.h"
#include "base/sizes.h"

static void put_host(const char *root, const char *groups) {
    put_under(root, "proc/meminfo",
              "MemTotal: 16777216 kB\nMemFree: 1024 kB\nMemAvailable: 10485760 kB\n");
    put_under(root, "proc/self/cgroup", groups);
}

static void without_limits_the_host_counts(void **state) {
    put_host(*state, "0::/user\n");
    put_under(*state, "sys/fs/cgroup/user/memory.max", "max\n");
    put_under(*state, "sys/fs/cgroup/user/cpu.max", "max 100000\n");
    machine found = machine_measure_under(*state);
    assert_int_equal(found.free_bytes, 10 * GIB);
    assert_int_equal(found.budget_bytes, 8 * GIB);
    assert_true(found.cores >= machine_measure().cores);
}

static void a_limit_on_an_ancestor_counts(void **state) {
    put_host(*state, "0::/job/step\n");
    put_under(*state, "sys/fs/cgroup/job/step/memory.max", "max\n");
    put_under(*state, "sys/fs/cgroup/job/memory.max", "1073741824\n");
    put_under(*state, "sys/fs/cgroup/job/memory.current", "805306368\n");
    put_under(*state, "sys/fs/cgroup/job/memory.stat",
              "anon 268435456\ninactive_file 402653184\nactive_file 134217728\n");
    put_under(*state, "sys/fs/cgroup/job/cpu.max", "50000 100000\n");
    machine found = machine_measure_under(*state);
    assert_int_equal(found.free_bytes, 768 * MIB);
    assert_int_equal(found.cores, 1);
}

static void a_version_1_container_sees_its_group_at_the_top(void **state) {
    put_host(*state, "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n1:name=systemd:/\n");
    put_under(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "536870912\n");
    put_under(*state, "sys/fs/cgroup/memory/memory.usage_in_bytes", "134217728\n");
    put_under(*state, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
    put_under(*state, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    machine found = machine_measure_under(*state);
    assert_int_equal(found.free_bytes, 384 * MIB);
    assert_int_equal(found.cores, 1);
}

static void the_peak_outlasts_the_memory(void **state) {
    (void)state;
    arena memory;
    osp_error error;
    int64_t before = resident_bytes();
    assert_true(arena_map(&memory, 32 * MIB, &error));
    memset(arena_take(&memory, 32 * MIB, 1), 1, 32 * MIB);
    arena_unmap(&memory);
    assert_true(peak_resident_bytes() > before + 28 * MIB);
    assert_in_range(resident_bytes(), 1, before + 16 * MIB);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(without_limits_the_host_counts),
        scratch_test(a_limit_on_an_ancestor_counts),
        scratch_test(a_version_1_container_sees_its_group_at_the_top),
        cmocka_unit_test(the_peak_outlasts_the_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
