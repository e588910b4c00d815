#include "formats/row_sources.h"

#include "base/observer.h"
#include "base/sizes.h"
#include "formats/hub.h"
#include "io/decompressor.h"
#include "io/files.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

// ---- Names of files

bool row_file_has_suffix(const char *path, const char *suffix) {
    const size_t bytes = strlen(path) - compression_suffix_bytes(path), wanted = strlen(suffix);
    return bytes >= wanted && !strncasecmp(path + bytes - wanted, suffix, wanted);
}

static bool has_any_suffix(const char *path, const char *const *suffixes) {
    while (*suffixes && !row_file_has_suffix(path, *suffixes))
        suffixes++;
    return *suffixes;
}

static bool is_table_name(const char *path) {
    return !compression_suffix_bytes(path) &&
           has_any_suffix(path, (const char *[]){".parquet", ".arrow", ".feather", NULL});
}

// What tools leave beside data.
static bool is_clutter(const char *name) {
    static const char *const patterns[] = {".*",      "_SUCCESS",           "~$*",
                                           "README*", "dataset_info*.json", "LICEN[CS]E*"};
    for (int i = 0; i < COUNT_OF(patterns); i++)
        if (path_name_matches(name, patterns[i]))
            return true;
    return false;
}

// Archives that cannot be read count too, so that they are refused and not passed over.
static bool is_rows_name(const char *name) {
    static const char *const suffixes[] = {".jsonl", ".ndjson", ".json", ".csv",  ".tsv", ".txt",
                                           ".xz",    ".bz2",    ".zip",  ".xlsx", NULL};
    return !is_clutter(name) && (compression_suffix_bytes(name) || is_table_name(name) ||
                                 has_any_suffix(name, suffixes));
}

// The split that a word of the name stands for, by the words of the datasets package; or NULL.
static const char *split_of(const char *name) {
    static const char *const words[][2] = {
        {"train", "train"},      {"training", "train"}, {"validation", "validation"},
        {"valid", "validation"}, {"val", "validation"}, {"dev", "validation"},
        {"test", "test"},        {"testing", "test"},   {"eval", "test"},
        {"evaluation", "test"}};
    for (size_t bytes; *(name += strcspn(name, LETTERS)); name += bytes) {
        bytes = strspn(name, LETTERS);
        for (int i = 0; i < COUNT_OF(words); i++)
            if (strlen(words[i][0]) == bytes && !strncasecmp(name, words[i][0], bytes))
                return words[i][1];
    }
    return NULL;
}

// ---- A path as it was given

typedef struct {
    path_text location;
    const char *choice; // what follows its colon; may be empty
    row_place place;
    bool is_folder; // of files
} given_path;

static bool is_saved_dataset(const char *folder) {
    return path_exists(path_join(folder, "dataset_dict.json").text) ||
           (path_exists(path_join(folder, "state.json").text) &&
            path_exists(path_join(folder, "dataset_info.json").text));
}

// A mistyped path should not be sent to the hub, so OWNER may be no folder here.
static bool is_hub_dataset(const char *location) {
    const path_text name = path_format("%.*s", (int)strcspn(location, "@"), location);
    return strchr(name.text, '/') && hub_is_name(name.text) && !is_rows_name(name.text) &&
           !path_exists(path_parent(name.text).text);
}

static given_path interpret(const char *path) {
    const bool whole = !strcmp(path, "-") || path_exists(path);
    const char *name = strrchr(path, '/') ? strrchr(path, '/') : path;
    const char *colon = name + (whole ? strlen(name) : strcspn(name, ":"));
    given_path given = {path_format("%.*s", (int)(colon - path), path), colon + !!*colon,
                        .place = ROWS_IN_FILE};
    if (strcmp(path, "-") != 0 && path_is_folder(given.location.text)) {
        given.is_folder = !is_saved_dataset(given.location.text);
        given.place = given.is_folder ? ROWS_IN_FILE : ROWS_SAVED;
    } else if (!whole && is_hub_dataset(given.location.text)) {
        given.place = ROWS_ON_HUB;
    }
    return given;
}

// NULL past the last. A program that was built before `paths` existed sets `path` or `next`, so
// with either of those it is not read.
static const char *rows_path_at(const osp_rows *rows, size_t index) {
    if (!rows || rows->path || rows->next)
        return rows && !index ? rows->path : NULL;
    return rows->paths ? rows->paths[index] : NULL;
}

bool rows_are_paths(const osp_rows *rows) {
    return rows_path_at(rows, 0);
}

const char *rows_only_source(const osp_rows *rows) {
    const char *path = rows_path_at(rows, 0);
    return path && !rows_path_at(rows, 1) && !interpret(path).is_folder ? path : NULL;
}

// ---- Protecting them

// The folder's files may be links, or have other names elsewhere.
static bool has_file(const char *folder, const char *path, int levels, bool only_rows) {
    buffer names = {0};
    bool found = false;
    (void)folder_list(folder, &names, &(osp_error){0}); // then reading fails too
    FOR_EACH_NAME(name, &names) {
        const path_text member = path_join(folder, name);
        if (!found && (!only_rows || is_rows_name(name)))
            found = path_is_folder(member.text)
                        ? levels > 1 && has_file(member.text, path, levels - 1, only_rows)
                        : path_is_same(member.text, path);
    }
    buffer_free(&names);
    return found;
}

static bool source_includes(const char *source, const char *path) {
    const given_path given = interpret(source);
    const char *folder = given.location.text;
    if (given.place == ROWS_SAVED)
        return path_is_within(path, folder) || has_file(folder, path, 2, false);
    if (!given.is_folder)
        return path_leads_to(path, strcmp(source, "-") ? source : "/dev/stdin");
    const path_text whole = path_resolve(path);
    return (is_rows_name(whole.text) &&
            !strcmp(path_parent(whole.text).text, path_resolve(folder).text)) ||
           has_file(folder, path, 1, true);
}

bool rows_include(const osp_rows *rows, const char *path) {
    for (size_t i = 0; rows_path_at(rows, i); i++)
        if (source_includes(rows_path_at(rows, i), path))
            return true;
    return false;
}

// ---- Listing them

static bool add(row_sources *self, row_source source, const char *name, osp_error *error) {
    if (BUFFER_COUNT(&self->sources, row_source) == ROW_SOURCE_LIMIT)
        return FAIL(error, OSP_ERROR_INPUT, "%s: rows may come from at most %d files", name,
                    ROW_SOURCE_LIMIT);
    if (!(source.name = strdup(name)))
        return FAIL_MEMORY(error);
    // Thrice: for the list's room to grow, and for listing the folder.
    self->memory_bytes += 3 * (int64_t)(sizeof source + strlen(name));
    BUFFER_PUSH(&self->sources, row_source, source);
    if (self->sources.failed)
        free(source.name);
    return buffer_check(&self->sources, error);
}

static bool add_file(row_sources *self, const char *path, osp_error *error) {
    struct stat status = {0};
    if (strcmp(path, "-") != 0 && stat(path, &status))
        return FAIL_SYSTEM(error, "cannot open %s", path);
    const bool regular = S_ISREG(status.st_mode), table = regular && is_table_name(path);
    return add(self,
               (row_source){.place = table ? ROWS_IN_TABLE : ROWS_IN_FILE,
                            .location_bytes = strlen(path),
                            .bytes = regular && !table ? status.st_size : 0},
               path, error);
}

typedef struct {
    int64_t count;
    const char *first, *last;
} name_tally;

static void count_name(name_tally *self, const char *name) {
    self->first = self->count++ ? self->first : name;
    self->last = name;
}

static void describe_folder(const char *folder, name_tally taken, name_tally left,
                            const osp_observer *observer) {
    buffer text = {0};
    if (taken.count == 1)
        buffer_format(&text, "%s: reading %s", folder, taken.first);
    else
        buffer_format(&text, "%s: reading %lld files, from %s to %s", folder,
                      (long long)taken.count, taken.first, taken.last);
    if (left.count)
        buffer_format(&text, "; leaving out %s", left.first);
    if (left.count > 1)
        buffer_format(&text, " and %lld more", (long long)left.count - 1);
    notify(observer, "%s", buffer_text(&text));
    buffer_free(&text);
}

// Reading train.jsonl and test.jsonl as one would train on the test.
static bool check_one_split(const char *folder, const char *name, const char **earlier,
                            osp_error *error) {
    if (!split_of(name))
        return true;
    if (*earlier && strcmp(split_of(*earlier), split_of(name)) != 0)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s holds several splits, in %s and %s; choose one, as in %s:%s, or name each "
                    "file",
                    folder, *earlier, name, folder, split_of(name));
    *earlier = name;
    return true;
}

static bool is_chosen(const char *name, const char *choice) {
    const char *wanted = choice[strspn(choice, LETTERS)] ? NULL : split_of(choice);
    return !*choice || (wanted && split_of(name) && !strcmp(wanted, split_of(name)));
}

static bool add_folder(row_sources *self, const given_path *given, const osp_observer *observer,
                       osp_error *error) {
    const char *folder = given->location.text, *of_a_split = NULL;
    name_tally taken = {0}, left = {0};
    buffer names = {0};
    bool done = folder_list(folder, &names, error);
    FOR_EACH_NAME(name, &names) {
        const path_text path = path_join(folder, name);
        if (!done || is_clutter(name))
            continue;
        if (!is_rows_name(name) || path_is_folder(path.text)) {
            count_name(&left, name);
        } else if (is_chosen(name, given->choice)) {
            count_name(&taken, name);
            done = check_one_split(folder, name, &of_a_split, error) &&
                   add_file(self, path.text, error);
        }
    }
    if (done && taken.count)
        describe_folder(folder, taken, left, observer);
    else if (done && *given->choice)
        done = FAIL(error, OSP_ERROR_INPUT,
                    "%s has no file of the split \"%s\"; a file's name may say train, validation "
                    "or test",
                    folder, given->choice);
    else if (done)
        done = FAIL(error, OSP_ERROR_INPUT,
                    "%s has no file of rows, such as one named *.jsonl, *.csv or *.parquet; "
                    "folders within it are not read",
                    folder);
    buffer_free(&names);
    return done;
}

static bool add_path(row_sources *self, const char *path, const osp_observer *observer,
                     osp_error *error) {
    const given_path given = interpret(path);
    if (given.is_folder)
        return add_folder(self, &given, observer, error);
    if (given.place == ROWS_IN_FILE)
        return add_file(self, path, error);
    return add(self, (row_source){given.place, .location_bytes = strlen(given.location.text)}, path,
               error);
}

bool row_sources_list(row_sources *self, const osp_rows *rows, const osp_observer *observer,
                      osp_error *error) {
    for (size_t i = 0; rows_path_at(rows, i); i++)
        if (!add_path(self, rows_path_at(rows, i), observer, error))
            return false;
    return true;
}

void row_sources_free(row_sources *self) {
    for (int64_t i = 0; i < BUFFER_COUNT(&self->sources, row_source); i++)
        free(BUFFER_ITEMS(&self->sources, row_source)[i].name);
    buffer_free(&self->sources);
}
