#include "destinations.h"

#include "fail.h"
#include "output.h"

#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

enum { TO_OUTPUT, TO_REPORT, TO_STANDARD_OUTPUT, DESTINATIONS };

typedef struct {
    const char *name, *path; // the path is NULL if there is no such file
} destination;

// Standard output counts where the shell has made it a file, as with >>.
static destination destination_at(const arguments *request, size_t index) {
    if (index == TO_STANDARD_OUTPUT)
        return (destination){"standard output",
                             output_is_file("/dev/stdout") ? "/dev/stdout" : NULL};
    const char *path = request->given[index == TO_REPORT ? FLAG_REPORT : FLAG_OUTPUT];
    return (destination){index == TO_REPORT ? "--report" : "--output",
                         output_is_standard(path) ? NULL : path};
}

// `role` is the flag that names `other`, or "" for the standard input of a chat.
static bool check_spares(destination to, const char *other, const char *role, osp_error *error) {
    const bool piped = other && !strcmp(other, "-");
    if (!other || !osp_same_file(to.path, piped ? "/dev/stdin" : other))
        return true;
    return FAIL(error, OSP_ERROR_USAGE, "%s would write to %s, which is also %s%s", to.name,
                piped ? "standard input" : other, *role ? "--" : "read for the chat", role);
}

static bool check_paths(destination to, const char *const *paths, size_t flag, osp_error *error) {
    const char *role = flag_at(flag)->name;
    for (; *paths; paths++) {
        if (!check_spares(to, *paths, role, error))
            return false;
        if (osp_rows_include(&(osp_rows){.path = *paths}, to.path))
            return FAIL(error, OSP_ERROR_USAGE, "%s would write among the files of --%s %s",
                        to.name, role, *paths);
    }
    return true;
}

static bool check_rows(const arguments *request, destination to, osp_error *error) {
    if (!check_paths(to, request->data, request->given[FLAG_INPUT] ? FLAG_INPUT : FLAG_DATA,
                     error) ||
        !check_paths(to, request->eval_data, FLAG_EVAL_DATA, error))
        return false;
    return request->command->bit != OSP_FOR_CHAT || check_spares(to, "-", "", error);
}

// The job makes its output folder, so a file directly inside it can be written by the end.
static bool is_in_new_output_dir(const arguments *request, const char *path) {
    const char *folder = request->given[FLAG_OUTPUT_DIR];
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    return folder && !request->dry_run && access(folder, F_OK) && path[strlen(path) - 1] != '/' &&
           osp_same_file(dirname(copy), folder);
}

static bool check_file(const arguments *request, size_t flag, osp_error *error) {
    const char *path = request->given[flag];
    if (output_is_standard(path))
        return true;
    // The library checks a generation's output file itself, and a dry run writes no results.
    const bool replaces =
        flag == FLAG_REPORT || !(request->dry_run || destinations_resumable(request));
    return (!replaces || osp_check_replaceable(path, request->given[FLAG_OUTPUT_DIR], error)) &&
           (is_in_new_output_dir(request, path) || output_check(path, error));
}

bool destinations_resumable(const arguments *request) {
    const char *path = request->given[FLAG_OUTPUT];
    return request->command->bit == OSP_FOR_GENERATE && !request->prompt_count &&
           !output_is_standard(path) && (output_is_file(path) || access(path, F_OK));
}

bool destinations_check(const arguments *request, osp_error *error) {
    if (request->resume && request->command->bit == OSP_FOR_GENERATE && !request->dry_run &&
        !destinations_resumable(request))
        return FAIL(error, OSP_ERROR_USAGE,
                    "generate --resume needs rows from --input, and a regular file as --output");
    for (size_t i = 0; i < DESTINATIONS; i++) {
        const destination to = destination_at(request, i);
        if (to.path && !check_rows(request, to, error))
            return false;
    }
    const destination report = destination_at(request, TO_REPORT);
    return (!report.path ||
            check_spares(report, destination_at(request, TO_OUTPUT).path, "output", error)) &&
           check_file(request, FLAG_OUTPUT, error) && check_file(request, FLAG_REPORT, error);
}

bool destinations_check_against(osp_engine *engine, const arguments *request, osp_error *error) {
    for (size_t i = 0; i < DESTINATIONS; i++) {
        const destination to = destination_at(request, i);
        if (to.path && !osp_check_destination(engine, to.path, error))
            return false;
    }
    return true;
}
