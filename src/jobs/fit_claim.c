// Taking a run's output folder. Under --resume, the folder's record or a checkpoint can show that
// what is there is this job's. Anything else that the run would replace is in the way.
#include "base/sizes.h"
#include "formats/model_folder.h"
#include "io/files.h"
#include "jobs/fit_state.h"
#include "train/run_identity.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

typedef struct {
    fit *run;
    bool has_checkpoint; // of this job
    bool goes_further;   // than the export there, which the user may have made their own
    bool has_any_run;    // so that --resume is worth suggesting
    osp_error other_job; // how an earlier job there differs, if one does
} survey;

static void add_name(buffer *names, const char *name) {
    buffer_append(names, name, strlen(name) + 1);
}

static path_text path_of(const fit *self, const char *name) {
    return path_join(self->folder, name);
}

// ---- The lock

static bool lock_log(fit *self, int flags, osp_error *error) {
    path_text log = path_of(self, LOG_STEPS_FILE);
    if (self->lock >= 0)
        return true;
    if ((self->lock = open(log.text, O_WRONLY | O_CLOEXEC | flags, 0666)) < 0 && errno != EEXIST)
        return FAIL_SYSTEM(error, "cannot open %s", log.text);
    // A file system without locks fails otherwise, and is no reason not to train.
    return (self->lock >= 0 && file_try_lock(self->lock) != FILE_LOCK_BUSY) ||
           FAIL(error, OSP_ERROR_INPUT, "another run is writing to %s", self->folder);
}

static bool removes_log(const fit *self) {
    FOR_EACH_NAME(name, &self->to_remove) {
        if (!strcmp(name, LOG_STEPS_FILE))
            return true;
    }
    return false;
}

bool fit_lock_folder(fit *self, osp_error *error) {
    return folder_make(self->folder, error) &&
           (removes_log(self) || lock_log(self, O_CREAT | O_EXCL, error));
}

// ---- The record

// Keeps an error that says how another job differs. False for any other, such as a failed read.
static bool note_other_job(survey *self, const osp_error *error) {
    if (error->status == OSP_ERROR_INPUT && self->other_job.status == OSP_OK)
        self->other_job = *error;
    return error->status == OSP_ERROR_INPUT;
}

static bool check_same_type(const export_job *job, osp_error *error) {
    const char *before = json_object_get_string(json_object_object_get(job->found, "save_dtype"));
    const char *now = dtype_name(job->request.type);
    return !json_object_object_get(job->found, "files") || (before && !strcmp(before, now)) ||
           FAIL(error, OSP_ERROR_INPUT, "save_dtype was %.9s and is now %s", before ? before : "",
                now);
}

// The config comes last in an export. Small files may have been edited since, but not the weights.
static bool find_finished(fit *self, osp_error *error) {
    const export_job *job = &self->export;
    json_object *files = json_object_object_get(job->found, "files");
    path_text config = path_of(self, export_config_name(job->request.adapter_config));
    if (!json_object_is_type(files, json_type_object) || !path_exists(config.text))
        return true;
    self->finished = true;
    json_object_object_foreach(files, name, sum) {
        (void)sum;
        if (self->finished && export_is_weights(name) &&
            !export_record_vouches(job->found, self->runtime->io, self->folder, name,
                                   placed_buffer_bytes(self->placed), &self->finished, error))
            return false;
    }
    return path_check(config.text, error);
}

// What decides which step's weights are exported; 0 for the last.
static uint64_t export_choice(const fit *self) {
    return self->runtime->options.load_best_model_at_end ? best_rule_hash(&self->rule) : 0;
}

static bool check_same_choice(const fit *self, osp_error *error) {
    const bool chose = json_object_object_get(self->export.found, "export_chosen_by");
    if (chose != self->runtime->options.load_best_model_at_end)
        return FAIL(error, OSP_ERROR_INPUT, "it finished %s --load-best-model-at-end",
                    chose ? "with" : "without");
    return hash_agrees(self->export.found, "export_chosen_by", export_choice(self)) ||
           FAIL(error, OSP_ERROR_INPUT,
                "its best checkpoint was chosen by another metric or on other rows");
}

bool fit_record_ending(fit *self, osp_error *error) {
    json_object *record = self->export.request.record;
    const trainer *state = &self->session->trainer;
    const char *const keys[] = {"steps", "exported_step"};
    const int64_t steps[] = {state->steps, self->exported_step};
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (!json_put_new(record, keys[i], json_object_new_int64(steps[i])))
            return FAIL_MEMORY(error);
    return scoreboard_put(&state->scores, record, error) &&
           (!export_choice(self) || hash_put(record, "export_chosen_by", export_choice(self)) ||
            FAIL_MEMORY(error));
}

// A run that has its export goes on if it is given another length, or more patience.
static bool judge_ending(survey *self, osp_error *error) {
    fit *run = self->run;
    json_object *record = run->export.found, *steps = json_object_object_get(record, "steps");
    const int64_t length = run_identity_origin(record).total_steps;
    const int64_t ended_at = steps ? json_object_get_int64(steps) : length;
    const scoreboard scores = scoreboard_read(record);
    self->goes_further = json_object_object_get(record, "files") &&
                         (length != run->session->trainer.recipe.total_steps ||
                          (ended_at < length && !scoreboard_says_stop(&scores, &run->rule)));
    if (!find_finished(run, error))
        return false;
    run->ended_at = run->finished ? ended_at : 0;
    run->finished = run->finished && !self->goes_further;
    if (!run->finished || check_same_choice(run, error))
        return true;
    run->finished = run->has_record = false;
    return note_other_job(self, error);
}

static bool judge_record(survey *self, osp_error *error) {
    fit *run = self->run;
    if (export_job_found_kind(&run->export) != EXPORT_OF_RUN)
        return true;
    self->has_any_run = true;
    if (!run->runtime->options.resume)
        return true;
    run_state state = fit_run_state(run);
    run->has_record = run_identity_check(&state, run->export.found, error) &&
                      check_same_type(&run->export, error);
    return run->has_record ? judge_ending(self, error) : note_other_job(self, error);
}

// ---- Checkpoints and logs

// `named` is the file to name in a refusal.
static bool note_obstacle(fit *self, const char *name, const char *named, osp_error *error) {
    if (self->runtime->options.overwrite_output_dir)
        add_name(&self->to_remove, name);
    else
        add_name(&self->export.in_the_way, named);
    return export_job_protect_inputs(&self->export, name, error);
}

// Checkpoints of older versions do not describe the model's config, but an export beside them does.
// Of a multimodal model, those versions exported only the text model.
static bool check_exported_config(const fit *self, const run_state *state, osp_error *error) {
    path_text path = path_of(self, export_config_name(false));
    weights_writer writer;
    json_object *config = NULL;
    if (self->export.found || self->loaded->model.shape.wrapper || !path_exists(path.text))
        return true;
    if (!export_job_find_writer(&self->export, &writer, error))
        return false;
    bool same = writer != WEIGHTS_OURS || (json_read_file(path.text, &config, error) &&
                                           run_identity_check_config(state, config, error));
    json_object_put(config);
    return same;
}

// A checkpoint that is this job's, or may be, goes to `candidates`. Where its state cannot be read,
// the rest of the folder decides.
static bool judge_checkpoint(survey *self, const char *name, buffer *candidates, osp_error *error) {
    fit *run = self->run;
    run_state state = fit_run_state(run);
    path_text path = path_of(run, name), stranger;
    bool resumes = run->runtime->options.resume, whole_name = !strchr(name, '.');
    json_object *saved = NULL;
    if (!checkpoint_find_stranger(path.text, &stranger, error) ||
        (resumes && !path_has_suffix(name, CHECKPOINT_PARTIAL) &&
         !checkpoint_read_state(&state, path.text, &saved, error)))
        return false;
    if (*stranger.text && !(saved && whole_name)) {
        json_object_put(saved);
        return note_obstacle(run, name, stranger.text + strlen(path.text) - strlen(name), error);
    }
    self->has_any_run = true;
    if (!saved) {
        add_name(candidates, name);
        return true;
    }
    bool same = run_identity_check(&state, saved, error) &&
                (json_object_object_get(saved, "model_config") ||
                 check_exported_config(run, &state, error));
    json_object_put(saved);
    if (!same)
        return note_other_job(self, error) && note_obstacle(run, name, name, error);
    self->has_checkpoint = true;
    add_name(candidates, name);
    return true;
}

static bool is_this_jobs(const survey *self) {
    return self->has_checkpoint || self->run->has_record;
}

static bool judge_checkpoints(survey *self, osp_error *error) {
    fit *run = self->run;
    buffer names = {0}, candidates = {0};
    bool done = folder_list(run->folder, &names, error);
    FOR_EACH_NAME(name, &names) {
        done =
            done && (!checkpoint_step_in(name) || judge_checkpoint(self, name, &candidates, error));
    }
    FOR_EACH_NAME(name, &candidates) {
        if (!is_this_jobs(self)) {
            done = done && note_obstacle(run, name, name, error);
            continue;
        }
        if (strchr(name, '.'))
            add_name(&run->leftovers, name);
        if (!path_has_suffix(name, CHECKPOINT_PARTIAL))
            checkpoint_note_own(&run->checkpoints, checkpoint_step_in(name));
    }
    done = done && buffer_check(&candidates, error) && buffer_check(&run->leftovers, error) &&
           buffer_check(&run->checkpoints, error);
    buffer_free(&names);
    buffer_free(&candidates);
    return done;
}

static bool judge_logs(survey *self, osp_error *error) {
    static const char *const names[] = {LOG_STEPS_FILE, LOG_SCORES_FILE, LOG_CHART_FILE,
                                        LOG_PARTIAL_CHART_FILE};
    fit *run = self->run;
    for (int i = 0; i < COUNT_OF(names); i++) {
        log_content content;
        if (!train_log_inspect(run->folder, names[i], &content, error))
            return false;
        bool needed = run->evaluates || strcmp(names[i], LOG_SCORES_FILE) != 0;
        if (!path_exists(path_of(run, names[i]).text) || (!needed && content != LOG_WRITTEN))
            continue;
        self->has_any_run |= content == LOG_WRITTEN;
        bool free_to_use = content == LOG_EMPTY || (content == LOG_WRITTEN && is_this_jobs(self));
        if (!(free_to_use ? export_job_protect_inputs(&run->export, names[i], error)
                          : note_obstacle(run, names[i], names[i], error)))
            return false;
    }
    return true;
}

// ---- The whole folder

// Beside this job's checkpoints, files with an export's names count as its own, unless the record
// shows them to be another job's.
static int proofs_of_export(const survey *self) {
    const export_job *job = &self->run->export;
    bool is_others = !self->run->has_record && json_object_object_get(job->found, "files") &&
                     export_job_found_kind(job) != EXPORT_ON_REQUEST;
    return (self->run->has_record ? OWN_IF_UNCHANGED : 0) |
           (self->has_checkpoint && !is_others && !self->goes_further ? OWN_IF_WRITTEN : 0);
}

static bool refuse(const survey *self, osp_error *error) {
    const fit *run = self->run;
    path_text obstacles = export_job_name_obstacles(&run->export);
    if (self->other_job.status != OSP_OK)
        return FAIL(error, OSP_ERROR_INPUT,
                    "cannot go on in %s: %s. To start afresh, choose another --output-dir, or pass "
                    "--overwrite-output-dir to replace %s",
                    run->folder, self->other_job.message, obstacles.text);
    if (self->has_any_run && !run->runtime->options.resume)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s holds an earlier run; go on with --resume, choose another --output-dir, or "
                    "pass --overwrite-output-dir to replace %s",
                    run->folder, obstacles.text);
    return export_check_folder(&run->export.request, error) && export_refuse(obstacles.text, error);
}

static bool survey_folder(fit *self, survey *found, osp_error *error) {
    *found = (survey){.run = self};
    buffer_truncate(&self->to_remove, 0);
    if (!path_exists(self->folder))
        return true;
    path_text log = path_of(self, LOG_STEPS_FILE);
    if (!judge_record(found, error))
        return false;
    if (self->finished)
        return true;
    if ((file_take_stamp(log.text, &(file_stamp){0}) && !lock_log(self, 0, error)) ||
        !judge_checkpoints(found, error) || !judge_logs(found, error) ||
        !export_job_survey(&self->export, proofs_of_export(found), error))
        return false;
    return self->export.in_the_way.size ? refuse(found, error)
                                        : buffer_check(&self->to_remove, error);
}

bool fit_check_folder(fit *self, osp_error *error) {
    int64_t step;
    if (!export_job_look(&self->export, error) ||
        !checkpoint_latest(self->folder, INT64_MAX, &step, error))
        return false;
    bool needs_identity = self->runtime->options.resume && (step || self->export.found);
    return needs_identity || survey_folder(self, &(survey){0}, error);
}

bool fit_survey_folder(fit *self, osp_error *error) {
    survey found;
    if (!loaded_fingerprint_weights(self->loaded, &self->weights_hash, error))
        return false;
    run_state state = fit_run_state(self);
    if (!run_identity_put(&state, self->export.request.record, error) ||
        !export_job_look(&self->export, error) || !survey_folder(self, &found, error))
        return false;
    if (found.other_job.status != OSP_OK && self->to_remove.size)
        notify(&self->runtime->observer, "--overwrite-output-dir gives up another job in %s: %s",
               self->folder, found.other_job.message);
    self->export.request.spares = true; // a file that comes later is no reason to lose the run
    return true;
}

bool fit_clear_leftovers(fit *self, osp_error *error) {
    FOR_EACH_NAME(name, &self->leftovers) {
        path_text whole = checkpoint_path(self->folder, checkpoint_step_in(name));
        if (!checkpoint_recover(io_queue_calls(self->runtime->io), whole.text, error) ||
            !path_remove(path_of(self, name).text, error))
            return false;
    }
    export_request request = self->export.request;
    request.record = NULL;
    // A finished run has not checked the folder for its inputs, so it may overwrite nothing.
    request.overwrite = request.overwrite && !self->finished;
    return !path_exists(path_of(self, EXPORT_WORK_FOLDER).text) ||
           export_prepare_folder(self->runtime->io, &request, error);
}

bool fit_take_folder(fit *self, osp_error *error) {
    FOR_EACH_NAME(name, &self->to_remove) {
        if (!path_remove(path_of(self, name).text, error))
            return false;
    }
    if (removes_log(self) && self->lock >= 0) {
        close(self->lock);
        self->lock = -1;
    }
    return lock_log(self, O_CREAT | O_EXCL, error) &&
           (self->has_record ||
            export_prepare_folder(self->runtime->io, &self->export.request, error)) &&
           export_sources_detach(self->loaded->export_sources, io_queue_calls(self->runtime->io),
                                 self->folder, error);
}
