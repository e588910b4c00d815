// What every unit test includes.
#pragma once

#include "base/buffer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#define OK(call)                                                                                   \
    do {                                                                                           \
        osp_error error = {0};                                                                     \
        if (!(call))                                                                               \
            fail_msg("%s: %s", #call, error.message);                                              \
    } while (0)

#define assert_contains(text, part)                                                                \
    do {                                                                                           \
        if (!strstr(text, part))                                                                   \
            fail_msg("no \"%s\" in: %s", part, text);                                              \
    } while (0)

// cmocka fixtures: *state is the path of a new, empty folder, removed with all that it holds.
int make_scratch_folder(void **state);
int remove_scratch_folder(void **state);
#define scratch_test(test)                                                                         \
    cmocka_unit_test_setup_teardown(test, make_scratch_folder, remove_scratch_folder)

// A failure of these fails the test.
void put_file(const char *path, const char *data, size_t bytes);
void put_under(const char *root, const char *name, const char *text); // makes its folders
buffer contents_of(const char *path);                                 // for the caller to free
int entries_in(const char *folder);
