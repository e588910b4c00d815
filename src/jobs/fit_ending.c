// The ways for a run to end: with its export, with one that fails, or with one that is there
// already.
#include "base/sizes.h"
#include "formats/weights.h"
#include "jobs/fit_state.h"

#include <stdlib.h>
#include <unistd.h>

static const char *result_name(const fit *self) {
    return self->export.request.adapter_config ? "adapter" : "model";
}

bool fit_export(fit *self, osp_error *error) {
    return (!runtime_is_leader(self->runtime) || fit_record_ending(self, error)) &&
           export_job_write(&self->export, error);
}

// ---- An export that fails

enum { RESCUE_PLACES = 5 };

// Where to save instead: beside the output folder first, and last where files are least likely to
// be kept. Empty if there is no such place.
static path_text rescue_place(const fit *self, int index) {
    const char *temporary = getenv("TMPDIR");
    path_text place = {""};
    if (index == 0)
        return path_parent(path_resolve(self->folder).text);
    if (index == 1)
        return self->runtime->spill_folder;
    if (index == 2)
        return user_cache_folder("overspill", &place, &(osp_error){0}) ? place : (path_text){""};
    return path_format("%s", index == 3                ? "/var/tmp"
                             : temporary && *temporary ? temporary
                                                       : "/tmp");
}

// All ranks learn whether this attempt worked, and can then make the next. A failed one leaves no
// files.
static bool export_below(fit *self, const char *place, path_text *folder) {
    osp_error ignored;
    path_text output = path_resolve(self->folder);
    *folder = path_format("%s/%.200s-rescued-XXXXXX", place, strrchr(output.text, '/') + 1);
    bool leads = runtime_is_leader(self->runtime), is_new = leads && !path_exists(place);
    bool made = leads && folder_make(place, &ignored) && mkdtemp(folder->text);
    bool saved = made || !leads ? fit_export(self, &ignored)
                                : FAIL_SYSTEM(&ignored, "cannot make a folder in %s", place);
    if (comm_conclude(self->runtime->comm, saved, &ignored))
        return true;
    if (made)
        (void)rmdir(folder->text);
    if (is_new)
        (void)rmdir(place);
    return false;
}

static bool export_elsewhere(fit *self, path_text *folder) {
    export_request *request = &self->export.request;
    if (export_largest_file_bytes(request) + MIB > file_size_limit())
        request->shard_bytes = file_size_limit() / 2 + 1;
    request->folder = folder->text;
    bool saved = false;
    for (int place = 0; !saved && place < RESCUE_PLACES; place++)
        saved = export_below(self, rescue_place(self, place).text, folder);
    request->folder = self->folder;
    return saved;
}

static bool save_last_step(fit *self, const char *folder) {
    run_state run = fit_run_state(self);
    osp_error ignored;
    bool saved =
        placed_ensure_access(self->placed, 0, &ignored) && checkpoint_save(&run, folder, &ignored);
    return comm_conclude(self->runtime->comm, saved, &ignored);
}

bool fit_rescue(fit *self, bool logged, osp_error *error) {
    enum { UNFINISHED, UNLOGGED, UNSAVED, LEFT_LAST_STEP };
    const trainer *state = &self->session->trainer;
    const bool leads = runtime_is_leader(self->runtime);
    path_text folder = checkpoint_path(self->folder, state->steps);
    (void)comm_conclude(self->runtime->comm, false, error);
    int64_t any[] = {!fit_is_over(self) || !state->updates || error->status == OSP_ERROR_DIVERGED,
                     leads && !logged, leads && !(self->is_saved && path_is_folder(folder.text)),
                     self->left_last_step};
    if (!comm_most(self->runtime->comm, "what can be saved", any, COUNT_OF(any), &(osp_error){0}) ||
        any[UNFINISHED])
        return false;
    const osp_error cause = *error;
    // A resumed run needs the log up to its checkpoint's step.
    if (!any[UNSAVED] ||
        (!any[UNLOGGED] && !any[LEFT_LAST_STEP] && save_last_step(self, folder.text)))
        return FAIL(error, cause.status,
                    "%.600s. No training is lost: %s holds the last step. Remove the cause, and "
                    "run the same command with --resume to finish",
                    cause.message, folder.text);
    osp_error failure = cause;
    bool has_chosen = any[LEFT_LAST_STEP] ? self->exported_step : fit_load_best(self, &failure);
    has_chosen = comm_conclude(self->runtime->comm, has_chosen, &failure);
    if ((has_chosen || !self->left_last_step) && export_elsewhere(self, &folder))
        return FAIL(error, cause.status,
                    "%.600s. No training is lost: the %s was saved in %s instead. To finish, move "
                    "its files to %s, or use it where it is%s",
                    cause.message, result_name(self), folder.text, self->folder,
                    has_chosen ? ""
                               : ". It is that of the last step, since the best could not be read");
    return FAIL(error, cause.status,
                "%.600s. The %s could be saved nowhere else either; --resume goes on from the "
                "last checkpoint, if there is one",
                cause.message, result_name(self));
}

// ---- An export that is there already

// Only headers are read: the export's files take the place of the model's.
static bool bind_export(fit *self, osp_error *error) {
    const export_job *job = &self->export;
    weights *index =
        job->request.adapter_config
            ? weights_open_file(path_join(self->folder, ADAPTER_WEIGHTS_FILE).text, error)
            : weights_open_folder(self->folder, error);
    weight_files from;
    bool done = index && source_open_files(&self->loaded->source, index, &from, error);
    for (int64_t i = 0; done && i < BUFFER_COUNT(&job->tensors, exported_tensor); i++) {
        const exported_tensor *written = &BUFFER_ITEMS(&job->tensors, exported_tensor)[i];
        parameter *each = written->source;
        if (!each->trainable)
            continue;
        done = job->request.adapter_config
                   ? source_bind(&self->loaded->source, from, written->name.text, each, error)
                   : source_bind_stored(&self->loaded->source, from, each, error);
        each->has_value = false;
    }
    weights_close(index);
    return done;
}

bool fit_adopt_export(fit *self, osp_error *error) {
    if (!placed_release(self->placed, error))
        return false;
    int64_t unbound = !bind_export(self, &(osp_error){0}); // other hosts need not see the folder
    if (!comm_most(self->runtime->comm, "taking the export", &unbound, 1, error))
        return false;
    if (unbound)
        error_set(&self->loaded->unusable, OSP_ERROR_USAGE,
                  "the run had finished before, so this engine did not train; open the %s in %s",
                  result_name(self), self->folder);
    loaded_note_run(self->loaded, self->export.found);
    self->loaded->phase = LOADING_BOUND;   // other hosts may have found another export
    self->session->phase = TRAINING_ENDED; // an export holds no moments
    self->session->trainer.steps = self->ended_at;
    notify(&self->runtime->observer, "This run is already finished: the %s is in %s",
           result_name(self), self->folder);
    return true;
}
