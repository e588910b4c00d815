// Choosing a level. The ops themselves are checked by check_ops.
#include "unit.h"

#include "backend/backend.h"
#include "base/pool.h"
#include "base/sizes.h"

#include <stdlib.h>

static backend *open_level(const char *name, osp_error *error) {
    setenv("OVERSPILL_CPU", name, 1);
    return cpu_backend_open(2, error);
}

static void test_a_named_level_is_used(void **state) {
    (void)state;
    osp_error error = {0};
    backend *cpu = open_level("Portable", &error);
    assert_non_null(cpu);
    assert_string_equal(cpu->name, "cpu portable");
    assert_in_range(cpu->host_bytes - 2 * POOL_STACK_BYTES, 1, 5 * MIB / 2);
    cpu->close(cpu);
}

static void test_the_default_is_the_best_level_that_opens(void **state) {
    (void)state;
    static const char *const best_first[] = {"avx512", "avx512-vnni", "avx2", "neon", "portable"};
    osp_error error = {0};
    backend *best = NULL, *chosen = open_level("", &error);
    for (int i = 0; !best && i < COUNT_OF(best_first); i++)
        best = open_level(best_first[i], &error);
    assert_string_equal(chosen->name, best->name);
    best->close(best);
    chosen->close(chosen);
}

static void test_a_wrong_level_is_named(void **state) {
    (void)state;
    osp_error error = {0};
    assert_null(open_level("sse", &error));
    assert_contains(error.message, "OVERSPILL_CPU is 'sse', which is not portable");
#ifdef __aarch64__
    assert_null(open_level("avx2", &error));
#else
    assert_null(open_level("neon", &error));
#endif
    assert_contains(error.message, "this CPU lacks");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_named_level_is_used),
        cmocka_unit_test(test_the_default_is_the_best_level_that_opens),
        cmocka_unit_test(test_a_wrong_level_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
