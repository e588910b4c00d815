#include "jobs/destinations.h"

#include "formats/export.h"
#include "formats/model_folder.h"
#include "formats/row_sources.h"
#include "jobs/results.h"

#include <fnmatch.h>

// Of the names directly in an output folder, whether a run or a merge makes this one.
static bool is_written(const char *name) {
    static const char *const patterns[] = {
        "config.json",       "*.safetensors",     "*.safetensors.index.json",
        ADAPTER_CONFIG_FILE, "log.jsonl",         "eval.jsonl",
        "loss.svg",          "checkpoint-[0-9]*", EXPORT_WORK_FOLDER,
        EXPORT_RECORD_FILE};
    size_t length = strlen(name);
    for (const char *const *each = model_companions; *each; each++)
        if (strcspn(*each, "/") == length && !strncmp(*each, name, length))
            return true;
    for (int i = 0; i < COUNT_OF(patterns); i++)
        if (!fnmatch(patterns[i], name, 0))
            return true;
    return false;
}

static bool lands_on_output(const char *path, const char *folder) {
    if (path_is_within(folder, path))
        return !path_is_folder(path); // one that is there already is no file to replace
    if (path_is_within(path, folder)) {
        path_text whole = path_resolve(path);
        const char *inner = whole.text + strlen(path_join(path_resolve(folder).text, "").text);
        if (is_written(path_format("%.*s", (int)strcspn(inner, "/"), inner).text))
            return true;
    }
    bool linked = false;
    buffer names = {0};
    (void)folder_list(folder, &names, &(osp_error){0}); // it may not be there yet
    FOR_EACH_NAME(name, &names) {
        linked |= is_written(name) && path_leads_to(path, path_join(folder, name).text);
    }
    buffer_free(&names);
    return linked;
}

bool destination_check_free(const char *path, const char *output_dir, osp_error *error) {
    return !output_dir || !lands_on_output(path, output_dir) ||
           FAIL(error, OSP_ERROR_USAGE,
                "cannot write %s: the output folder %s needs that name; choose another", path,
                output_dir);
}

bool destination_check_replaceable(const char *path, const char *output_dir, osp_error *error) {
    return destination_check_free(path, output_dir, error) && results_check_absent(path, error);
}

bool destination_is_among_rows(const char *path, const osp_rows *rows) {
    return rows_include(rows, path);
}
