#include "unit.h"

#include "io/files.h"

#include <stdlib.h>

int make_scratch_folder(void **state) {
    // Not under /tmp, which is often RAM-backed and then refuses spill files.
    char pattern[] = "scratch-XXXXXX";
    *state = mkdtemp(pattern) ? realpath(pattern, NULL) : NULL;
    return *state ? 0 : -1;
}

int remove_scratch_folder(void **state) {
    bool removed = path_remove(*state, &(osp_error){0});
    free(*state);
    return removed ? 0 : -1;
}

void put_file(const char *path, const char *data, size_t bytes) {
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

void put_under(const char *root, const char *name, const char *text) {
    path_text path = path_join(root, name);
    OK(folder_make(path_parent(path.text).text, &error));
    put_file(path.text, text, strlen(text));
}

buffer contents_of(const char *path) {
    buffer contents = {0};
    FILE *file = fopen(path, "re");
    assert_non_null(file);
    buffer_append_file(&contents, file, SIZE_MAX);
    assert_false(contents.failed || ferror(file));
    assert_int_equal(fclose(file), 0);
    return contents;
}

int entries_in(const char *folder) {
    buffer names = {0};
    int count = 0;
    OK(folder_list(folder, &names, &error));
    FOR_EACH_NAME(name, &names) {
        count++;
    }
    buffer_free(&names);
    return count;
}
