#include "jobs/results.h"

#include "base/fields.h"
#include "base/random.h"

#include <inttypes.h>
#include <xxhash.h>

#define RECORD_KIND "overspill generate"
#define START_ANEW "to start anew, remove it or choose another --output"

enum { RECORD_FORMAT = 2 };

// ---- The record

static void format_record(const job_record *job, buffer *text) {
    buffer_format(text,
                  "{\"kind\": \"" RECORD_KIND "\", \"format\": %d, \"version\": \"%s\", "
                  "\"began_at\": %" PRId64 ", \"model\": %" PRIu64 ", \"settings\": %" PRIu64
                  ", \"prompts\": [",
                  RECORD_FORMAT, OVERSPILL_VERSION, job->began_at, job->model, job->settings);
    for (int i = 0; i < job->digest_count; i++)
        buffer_format(text, "%s%" PRIu64, i ? ", " : "", job->digests[i]);
    buffer_append_text(text, "]}\n");
}

static bool is_record(json_object *object) {
    const fields record = fields_begin(object, &(osp_error){0});
    return !strcmp(fields_text(&record, "kind", ""), RECORD_KIND);
}

// Another version may hash differently, so its record only gives the time.
static void take_record(results *self, json_object *object) {
    const fields record = fields_begin(object, &(osp_error){0});
    json_object *digests = fields_value(&record, "prompts");
    job_record *job = &self->earlier_job;
    job->began_at = json_object_get_int64(fields_value(&record, "began_at"));
    self->recorded = json_object_get_int(fields_value(&record, "format")) == RECORD_FORMAT &&
                     !strcmp(fields_text(&record, "version", ""), OVERSPILL_VERSION) &&
                     json_object_is_type(digests, json_type_array);
    if (!self->recorded)
        return;
    job->model = json_object_get_uint64(fields_value(&record, "model"));
    job->settings = json_object_get_uint64(fields_value(&record, "settings"));
    job->digest_count = (int)min64((int64_t)json_object_array_length(digests), PROMPT_DIGESTS);
    for (int i = 0; i < job->digest_count; i++)
        job->digests[i] = json_object_get_uint64(json_object_array_get_idx(digests, (size_t)i));
}

static path_text record_path_of(const char *path) {
    return path_with_suffix(path_resolve(path).text, ".unfinished");
}

// NULL if there is none, or it cannot be read.
static json_object *read_record(const char *record_path, osp_error *cause) {
    json_object *object = NULL;
    if (json_read_file(record_path, &object, cause) && is_record(object))
        return object;
    json_object_put(object);
    return NULL;
}

// For a path at which read_record found no record, with that `cause`.
static bool check_vacant(const char *record_path, const osp_error *cause, osp_error *error) {
    path_kind kind;
    if (!path_exists(record_path))
        return true;
    if (!path_find_kind(record_path, &kind, error))
        return false;
    if (kind == PATH_FILE && cause->status == OSP_ERROR_SYSTEM)
        return FAIL(error, cause->status, "%s", cause->message);
    return FAIL(error, OSP_ERROR_INPUT,
                "%s is in the way of this run's record; move it, or choose another --output",
                record_path);
}

static bool find_record(results *self, osp_error *error) {
    osp_error cause = {0};
    json_object *object = read_record(self->record_path.text, &cause);
    if (!object && !check_vacant(self->record_path.text, &cause, error))
        return false;
    buffer note = {0};
    self->stopped = self->file.bytes && object;
    self->finished = self->file.bytes && !object && line_file_get_note(&self->file, &note) &&
                     json_parse(buffer_text(&note), note.size, &object, &(osp_error){0}) &&
                     is_record(object);
    if (self->stopped || self->finished)
        take_record(self, object);
    json_object_put(object);
    buffer_free(&note);
    return true;
}

// ---- Before the first row

static bool refuse_stopped(const char *path, osp_error *error) {
    return FAIL(error, OSP_ERROR_INPUT,
                "%s holds the rows of a generation that has not finished; go on with generate "
                "--resume, or to start anew, remove it",
                path);
}

bool results_check_absent(const char *path, osp_error *error) {
    struct stat status;
    json_object *record = read_record(record_path_of(path).text, &(osp_error){0});
    bool stopped = record && !stat(path, &status) && status.st_size;
    json_object_put(record);
    return !stopped || refuse_stopped(path, error);
}

bool results_open(results *self, placed_model *placed, const char *path, bool resume,
                  int64_t steps_trained, osp_error *error) {
    *self = (results){.runtime = placed->runtime,
                      .loaded = placed->loaded,
                      .placed = placed,
                      .steps_trained = steps_trained,
                      .record_path = record_path_of(path),
                      .resume = resume};
    if (!line_file_open(&self->file, io_queue_calls(placed->runtime->io), path, error) ||
        !find_record(self, error))
        return false;
    bool goes_on = resume && self->earlier_job.began_at;
    self->job.began_at = goes_on ? self->earlier_job.began_at : time(NULL);
    return resume || !self->stopped || refuse_stopped(path, error);
}

void results_close(results *self) {
    line_file_close(&self->file);
}

// A draft, the budget and the ranks change no result, and so are no part of it.
static bool describe_job(results *self, const generation *job, osp_error *error) {
    const int64_t choices[] = {
        placed_workload(self->placed, (workload){.kind = JOB_GENERATE}).compute,
        self->runtime->options.quantize, self->runtime->options.continue_final_message};
    self->job.settings =
        XXH3_64bits_withSeed(choices, sizeof choices, request_defaults_hash(job->defaults));
    self->job.digest_count = prompts_digest_count(job->prompts->count);
    memcpy(self->job.digests, job->prompts->digests, sizeof self->job.digests);
    if (!loaded_fingerprint_model(self->loaded, &self->job.model, error))
        return false;
    self->job.model = random_derive(self->job.model, (uint64_t)self->steps_trained);
    return true;
}

static bool refuse_other(const results *self, const char *what, osp_error *error) {
    return FAIL(error, OSP_ERROR_INPUT, "cannot resume %s: its rows were made with %s; " START_ANEW,
                self->file.path, what);
}

static bool check_same_job(const results *self, osp_error *error) {
    const job_record *then = &self->earlier_job, *now = &self->job;
    // Rows that are still to come may have changed.
    int digests = (int)min64(prompts_digest_count(self->earlier.count), then->digest_count);
    if (then->model != now->model)
        return refuse_other(self, "another model or adapter", error);
    if (then->settings != now->settings)
        return refuse_other(self, "other settings of sampling, length, stopping or type", error);
    return !digests || then->digests[digests - 1] == now->digests[digests - 1] ||
           refuse_other(self, "another tokenizer or chat template", error);
}

static bool check_rest(const results *self, const generation *job, osp_error *error) {
    const earlier_rows *earlier = &self->earlier;
    if (earlier->rest < REST_RAGGED ||
        (earlier->rest == REST_RAGGED && (earlier->count || self->stopped)))
        return true;
    if (earlier->count == self->total)
        return FAIL(error, OSP_ERROR_INPUT,
                    "cannot resume %s: it holds more than the %" PRId64 " rows of %s; " START_ANEW,
                    self->file.path, self->total, job->source);
    return FAIL(error, OSP_ERROR_INPUT,
                "cannot resume %s: its line %" PRId64 " is not the result of row %" PRId64
                " of %s; " START_ANEW,
                self->file.path, earlier->count + 1, earlier->count + 1, job->source);
}

bool results_inspect(results *self, const generation *job, osp_error *error) {
    const osp_observer *observer = &self->runtime->observer;
    earlier_rows found;
    self->total = job->prompts->count;
    if (!describe_job(self, job, error))
        return false;
    if (self->finished && !self->resume)
        return true;
    if (!earlier_rows_read(&found, &self->file, job->prompts, observer, error))
        return false;
    if (!self->resume) // a stopped run's file may have been parted from its record
        return !found.count || found.count == self->total || found.rest == REST_FOREIGN ||
               refuse_stopped(self->file.path, error);
    self->earlier = found;
    if (!check_rest(self, job, error) ||
        (self->recorded && found.count && !check_same_job(self, error)))
        return false;
    self->next = self->recorded ? found.count : found.last_run;
    if (found.count && found.count < self->total)
        notify(observer, "%s holds %" PRId64 " of the %" PRId64 " rows; going on from there",
               self->file.path, found.count, self->total);
    return true;
}

// ---- Rows

// The file is cut first, so that no row of another job is ever taken for this one's.
static bool begin_writing(results *self, osp_error *error) {
    const io_calls *calls = io_queue_calls(self->runtime->io);
    const char *path = self->record_path.text;
    if (!line_file_cut(&self->file, self->earlier.bytes, error))
        return false;
    buffer text = {0};
    osp_error cause; // such as a folder in which only the file itself may be written
    format_record(&self->job, &text);
    self->writing = true;
    if (!buffer_check(&text, &cause) || !file_write(calls, path, text.data, text.size, &cause) ||
        !folder_sync(calls, path_parent(path).text, &cause)) {
        notify(&self->runtime->observer, "%s; this run goes on without that record", cause.message);
        self->writing = path_remove(path, error);
    }
    buffer_free(&text);
    return self->writing;
}

static bool take_row(void *context, const char *json) {
    results *self = context;
    osp_error *error = &self->failure;
    bool done;
    if (self->next >= self->earlier.count)
        done = (self->writing || begin_writing(self, error)) &&
               line_file_append(&self->file, json, error);
    else
        done =
            self->next != self->earlier.last_run || earlier_rows_agree(&self->earlier, json) ||
            refuse_other(self, "another model, other settings or another kind of processor", error);
    self->next += done;
    return done;
}

osp_sink results_sink(results *self) {
    return (osp_sink){self, take_row, NULL};
}

static bool seal(results *self, osp_error *error) {
    if (!self->writing && self->total)
        notify(&self->runtime->observer, "%s is finished already: it holds all %" PRId64 " rows",
               self->file.path, self->total);
    if ((!self->total && !line_file_cut(&self->file, 0, error)) ||
        !line_file_sync(&self->file, error))
        return false;
    buffer text = {0};
    format_record(&self->job, &text);
    if (!text.failed)
        line_file_set_note(&self->file, text.data);
    buffer_free(&text);
    if (!path_remove(self->record_path.text, error))
        return false;
    // A power cut must not bring the record back. The rows are safe even if this fails.
    (void)folder_sync(io_queue_calls(self->runtime->io), path_parent(self->record_path.text).text,
                      &(osp_error){0});
    return true;
}

bool results_finish(results *self, bool done, osp_error *error) {
    if (self->failure.status != OSP_OK) {
        *error = self->failure;
        done = false;
    }
    // A prompt that is too long fails the job, but only once every row is out.
    if (self->next == self->total && (done || self->total))
        return seal(self, error) && done;
    if (self->writing)
        notify(&self->runtime->observer,
               "%s holds %" PRId64 " of the %" PRId64 " rows; --resume goes on from there",
               self->file.path, self->next, self->total);
    return false;
}
