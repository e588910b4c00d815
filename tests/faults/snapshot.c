#include "snapshot.h"

#include "base/sizes.h"
#include "io/files.h"
#include "unit.h"

#include <stdio.h>
#include <xxhash.h>

snapshot_entry *snapshot_add(snapshot *self, const char *path, bool is_folder) {
    assert_true(self->count < COUNT_OF(self->entries) && strlen(path) < sizeof self->entries->path);
    snapshot_entry *entry = &self->entries[self->count++];
    *entry = (snapshot_entry){.is_folder = is_folder};
    memcpy(entry->path, path, strlen(path));
    return entry;
}

const buffer *snapshot_find(const snapshot *self, const char *path_pattern, ...) {
    char path[sizeof self->entries->path];
    va_list arguments;
    va_start(arguments, path_pattern);
    vsnprintf(path, sizeof path, path_pattern, arguments);
    va_end(arguments);
    FOR_EACH_ENTRY(entry, self) {
        if (!strcmp(entry->path, path))
            return &entry->content;
    }
    return NULL;
}

void snapshot_clear(snapshot *self) {
    while (self->count)
        buffer_free(&self->entries[--self->count].content);
}

static void take(snapshot *self, const char *path) {
    snapshot_entry *entry = snapshot_add(self, path, path_is_folder(path));
    if (!entry->is_folder) {
        entry->content = contents_of(path);
        return;
    }
    buffer names = {0};
    OK(folder_list(path, &names, &error));
    FOR_EACH_NAME(name, &names) {
        take(self, path_join(path, name).text);
    }
    buffer_free(&names);
}

void snapshot_take(snapshot *self, const char *folder) {
    snapshot_clear(self);
    take(self, folder);
}

void snapshot_restore(const snapshot *self) {
    OK(path_remove(self->entries->path, &error));
    FOR_EACH_ENTRY(entry, self) {
        if (entry->is_folder)
            assert_int_equal(mkdir(entry->path, 0777), 0);
        else
            put_file(entry->path, buffer_text(&entry->content), entry->content.size);
    }
}

uint64_t snapshot_hash(const snapshot *self) {
    uint64_t sum = 0;
    FOR_EACH_ENTRY(entry, self) {
        uint64_t hash = XXH3_64bits(entry->path, strlen(entry->path));
        const char *rest = buffer_text(&entry->content), *end = rest + entry->content.size, *time;
        if (strstr(entry->path, ".tfevents.")) // they hold times too
            rest = end;
        while (path_has_suffix(entry->path, ".jsonl") && (time = strstr(rest, "\"seconds\""))) {
            hash = XXH3_64bits_withSeed(rest, (size_t)(time - rest), hash);
            rest = time + strcspn(time, "}");
        }
        sum += XXH3_64bits_withSeed(rest, (size_t)(end - rest), hash);
    }
    return sum;
}
