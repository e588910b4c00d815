// Finding and pruning the checkpoints in an output folder.
#include "base/sizes.h"
#include "train/checkpoint.h"

#include <ctype.h>
#include <stdlib.h>

#define PREFIX "checkpoint-"

path_text checkpoint_path(const char *output, int64_t step) {
    return path_format("%s/" PREFIX "%lld", output, (long long)step);
}

// The step in a name such as "checkpoint-12" followed by `suffix`, or 0.
static int64_t step_in(const char *name, const char *suffix) {
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0 || !isdigit((unsigned char)name[strlen(PREFIX)]))
        return 0;
    char *end;
    int64_t step = strtoll(name + strlen(PREFIX), &end, 10);
    return strcmp(end, suffix) ? 0 : step;
}

bool checkpoint_recover(const io_calls *calls, const char *folder, osp_error *error) {
    path_text aside = path_format("%s.replaced", folder);
    return path_exists(folder) || !path_exists(aside.text) ||
           path_rename(calls, aside.text, folder, error);
}

bool checkpoint_latest(const char *output, int64_t before, int64_t *step, osp_error *error) {
    buffer names = {0};
    bool done = !path_exists(output) || folder_list(output, &names, error);
    *step = 0;
    FOR_EACH_NAME(name, &names) {
        int64_t found = max64(step_in(name, ""), step_in(name, ".replaced"));
        if (found < before)
            *step = max64(*step, found);
    }
    buffer_free(&names);
    return done;
}

static int64_t *find_step(const buffer *steps, int64_t step) {
    for (int64_t i = 0; i < BUFFER_COUNT(steps, int64_t); i++)
        if (BUFFER_ITEMS(steps, int64_t)[i] == step)
            return &BUFFER_ITEMS(steps, int64_t)[i];
    return NULL;
}

bool checkpoint_prune(const io_calls *calls, const char *output, int64_t step, int64_t limit,
                      buffer *damaged, osp_error *error) {
    int64_t oldest_kept = limit ? step : 0, *replaced = find_step(damaged, step);
    if (replaced)
        *replaced = -1;
    for (int64_t kept = 1; kept < limit && oldest_kept; kept += !find_step(damaged, oldest_kept))
        if (!checkpoint_latest(output, oldest_kept, &oldest_kept, error))
            return false;
    buffer names = {0};
    bool done = folder_list(output, &names, error);
    FOR_EACH_NAME(name, &names) {
        path_text path = path_join(output, name), doomed = path_format("%s.partial", path.text);
        int64_t whole = step_in(name, ""), aside = step_in(name, ".replaced");
        // Renamed first, so that no half-removed checkpoint ever bears a whole one's name.
        if (whole && whole < oldest_kept)
            done = done && path_remove(doomed.text, error) &&
                   path_rename(calls, path.text, doomed.text, error) &&
                   folder_sync(calls, output, error) && path_remove(doomed.text, error);
        else if (step_in(name, ".partial") ||
                 (aside &&
                  (aside < oldest_kept || path_is_folder(checkpoint_path(output, aside).text))))
            done = done && path_remove(path.text, error);
    }
    buffer_free(&names);
    return done;
}
