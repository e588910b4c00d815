// Finding and pruning the checkpoints in an output folder.
#include "base/sizes.h"
#include "train/checkpoint.h"

#include <stdlib.h>

#define PREFIX "checkpoint-"

path_text checkpoint_path(const char *output, int64_t step) {
    return path_format("%s/" PREFIX "%lld", output, (long long)step);
}

int64_t checkpoint_step_in(const char *name) {
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0 || !strspn(name + strlen(PREFIX), "123456789"))
        return 0;
    char *end;
    int64_t step = strtoll(name + strlen(PREFIX), &end, 10);
    bool known = !*end || !strcmp(end, CHECKPOINT_PARTIAL) || !strcmp(end, CHECKPOINT_ASIDE);
    return known && step < INT64_MAX ? step : 0;
}

bool checkpoint_recover(const io_calls *calls, const char *folder, osp_error *error) {
    path_text aside = path_with_suffix(folder, CHECKPOINT_ASIDE);
    return path_exists(folder) || !path_exists(aside.text) ||
           path_rename(calls, aside.text, folder, error);
}

bool checkpoint_latest(const char *output, int64_t before, int64_t *step, osp_error *error) {
    buffer names = {0};
    bool done = !path_exists(output) || folder_list(output, &names, error);
    *step = 0;
    FOR_EACH_NAME(name, &names) {
        int64_t found = checkpoint_step_in(name);
        if (found < before && !path_has_suffix(name, CHECKPOINT_PARTIAL))
            *step = max64(*step, found);
    }
    buffer_free(&names);
    return done;
}

static own_checkpoint *find_own(const buffer *own, int64_t step) {
    for (int64_t i = 0; i < BUFFER_COUNT(own, own_checkpoint); i++)
        if (BUFFER_ITEMS(own, own_checkpoint)[i].step == step)
            return &BUFFER_ITEMS(own, own_checkpoint)[i];
    return NULL;
}

static int compare_steps(const void *one, const void *other) {
    int64_t first = ((const own_checkpoint *)one)->step,
            second = ((const own_checkpoint *)other)->step;
    return (first > second) - (first < second);
}

void checkpoint_note_own(buffer *own, int64_t step) {
    own_checkpoint *known = find_own(own, step);
    if (known) {
        known->damaged = false;
        return;
    }
    BUFFER_PUSH(own, own_checkpoint, {.step = step});
    if (!own->failed)
        qsort(own->data, own->size / sizeof *known, sizeof *known, compare_steps);
}

// Renamed first, so that no half-removed checkpoint ever bears a whole one's name.
static bool discard(const io_calls *calls, const char *output, int64_t step, osp_error *error) {
    path_text path = checkpoint_path(output, step), stranger;
    path_text doomed = path_with_suffix(path.text, CHECKPOINT_PARTIAL);
    path_kind whole, partial;
    if (!path_find_kind(path.text, &whole, error) ||
        !path_find_kind(doomed.text, &partial, error) ||
        !checkpoint_find_stranger(path.text, &stranger, error))
        return false;
    if (whole != PATH_FOLDER || partial != PATH_ABSENT || *stranger.text)
        return true;
    return path_rename(calls, path.text, doomed.text, error) && folder_sync(calls, output, error) &&
           path_remove(doomed.text, error);
}

bool checkpoint_prune(const io_calls *calls, const char *output, int64_t step, int64_t best,
                      int64_t limit, buffer *own, osp_error *error) {
    if (!limit)
        return true;
    own_checkpoint *all = BUFFER_ITEMS(own, own_checkpoint);
    const int64_t count = BUFFER_COUNT(own, own_checkpoint);
    const int64_t newest = max64(limit - (best != step && find_own(own, best)), 1);
    int64_t older = count, left = 0;
    for (int64_t kept = 0; older && kept < newest; older--) {
        const own_checkpoint *each = &all[older - 1];
        kept += each->step == step || (each->step < step && each->step != best && !each->damaged);
    }
    for (int64_t i = 0; i < older; i++)
        if (all[i].step != best && !discard(calls, output, all[i].step, error))
            return false;
    for (int64_t i = 0; i < count; i++)
        if (i >= older || all[i].step == best)
            all[left++] = all[i];
    buffer_truncate(own, (size_t)left * sizeof *all);
    return true;
}
