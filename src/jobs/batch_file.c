#include "jobs/batch_file.h"

#include "generate/batch_lines.h"
#include "jobs/serving.h"
#include "requests/openai.h"

#include <stdlib.h>

// Lines come out in order, so finished ones wait for a slow one: in memory, this many for each
// slot. Then they are parked on disk, in the prompts' spool.
enum { HELD_PER_SLOT = 4, MOST_WAITING = 16 * 1024 };

typedef struct {
    osp_request *request; // NULL once it is parked
    int64_t record;       // that then holds its output
} waiting_line;

typedef struct {
    const generation *job;
    int64_t began_at;
    serving_session serving;
    waiting_line *waiting; // a ring, by line
    int64_t ring, submitted, emitted, held;
    bool is_full; // until another request is removed
    buffer fields, line;
    int64_t refused;
    osp_error first_refusal;
} batch_run;

// Leaves its text in self->fields.
static json_object *read_line(batch_run *self, int64_t index, osp_error *error) {
    json_object *line = NULL;
    if (prompts_read_fields(self->job->prompts, index, &self->fields, error))
        json_parse_exactly(self->fields.data, self->fields.size, &line, error);
    return line;
}

static bool submit(batch_run *self, osp_error *error) {
    json_object *line = read_line(self, self->submitted, error);
    if (!line)
        return false;
    const openai_form form = {
        .is_in_batch = true, .id = batch_line_id(&self->fields), .created = self->began_at};
    const path_text url =
        path_format("%s", json_object_get_string(json_object_object_get(line, "url")));
    buffer_truncate(&self->line, 0);
    json_append(&self->line, json_object_object_get(line, "body"), JSON_C_TO_STRING_PLAIN);
    json_object_put(line);
    osp_request *added = buffer_check(&self->line, error)
                             ? serving_submit_openai(&self->serving, form, url.text,
                                                     self->line.data, self->line.size, error)
                             : NULL;
    if (!added)
        return false;
    self->is_full = added->failure.status == OSP_ERROR_BUSY;
    if (self->is_full) {
        queue_remove(added);
        return true;
    }
    self->waiting[self->submitted++ % self->ring].request = added;
    self->held++;
    return true;
}

// A refusal is the request's own fault, and is the same in every run. Other failures end the job.
static bool note_failure(batch_run *self, const osp_request *request, osp_error *error) {
    prompt_head head;
    osp_error failure = request->failure;
    if (!prompts_read_head(self->job->prompts, self->emitted, &head, error))
        return false;
    error_prefix(&failure, "%s:%lld", self->job->source, (long long)head.line);
    const bool is_refusal = failure.status == OSP_ERROR_INPUT ||
                            failure.status == OSP_ERROR_USAGE ||
                            failure.status == OSP_ERROR_UNSUPPORTED;
    if (!is_refusal)
        *error = failure;
    else if (!self->refused++)
        self->first_refusal = failure;
    return is_refusal;
}

// Leaves the output in self->line, and removes the request.
static bool take_response(batch_run *self, int64_t index, osp_response response, osp_error *error) {
    osp_request **request = &self->waiting[index % self->ring].request;
    if (response.status != HTTP_OK && !request_has_failed(*request))
        return FAIL_MEMORY(error);
    if (response.status != HTTP_OK && !note_failure(self, *request, error))
        return false;
    json_object *line = read_line(self, index, error);
    if (!line)
        return false;
    batch_line_format(&self->fields, json_object_object_get(line, "custom_id"), response,
                      &self->line);
    json_object_put(line);
    queue_remove(*request);
    *request = NULL;
    self->held--;
    self->is_full = false;
    return buffer_check(&self->line, error);
}

static bool emit_finished(batch_run *self, osp_error *error) {
    const osp_sink *sink = self->job->sink;
    for (osp_response response; self->emitted < self->submitted; self->emitted++) {
        const waiting_line oldest = self->waiting[self->emitted % self->ring];
        if (oldest.request && !openai_next_response(oldest.request, &response))
            break;
        if (!(oldest.request
                  ? take_response(self, self->emitted, response, error)
                  : spool_read(self->job->prompts->records, oldest.record, &self->line, error)))
            return false;
        if (sink->row && !sink->row(sink->context, self->line.data))
            return stopped_on_request(error);
    }
    return true;
}

static bool has_room(const batch_run *self) {
    return !self->is_full && self->held < HELD_PER_SLOT * self->serving.limits.running;
}

// Requests that have failed stay, so that failures are noted in their order.
static bool make_room(batch_run *self, osp_error *error) {
    spool *records = self->job->prompts->records;
    if (has_room(self) || self->job->has_no_disk)
        return true;
    for (int64_t index = self->emitted; index < self->submitted; index++) {
        waiting_line *each = &self->waiting[index % self->ring];
        osp_response response;
        if (!each->request || request_has_failed(each->request) ||
            !openai_next_response(each->request, &response))
            continue;
        each->record = spool_count(records);
        if (!take_response(self, index, response, error) ||
            !spool_append(records, self->line.data, (int64_t)self->line.size, error))
            return false;
    }
    return true;
}

static bool may_submit(const batch_run *self) {
    return self->submitted < min64(self->job->prompts->count, self->emitted + self->ring) &&
           queue_unfinished(&self->serving.queue) < self->serving.limits.running;
}

static bool submit_more(batch_run *self, osp_error *error) {
    while (may_submit(self)) {
        if (!make_room(self, error))
            return false;
        if (!has_room(self))
            break;
        if (!submit(self, error))
            return false;
    }
    return true;
}

static bool run(batch_run *self, osp_error *error) {
    const generation_session *session = self->serving.generation;
    const int64_t total = self->job->prompts->count;
    if (!(self->waiting = calloc((size_t)self->ring, sizeof *self->waiting)))
        return FAIL_MEMORY(error);
    while (self->emitted < total) {
        if (!submit_more(self, error) || !may_continue(&session->runtime->observer, error) ||
            !serving_advance(&self->serving, error) || !emit_finished(self, error))
            return false;
        notify_progress(
            &session->runtime->observer,
            (osp_progress){"generating", "rows", self->emitted, total, session->counts.new_tokens});
    }
    if (self->refused)
        *error = self->first_refusal;
    if (self->refused > 1)
        error_prefix(error, "%lld requests were refused; the first", (long long)self->refused);
    error->status = self->refused ? OSP_ERROR_INPUT : error->status;
    return !self->refused;
}

bool batch_file_run(generation_session *session, const generation *job, int64_t began_at,
                    osp_error *error) {
    batch_run self = {
        .job = job, .began_at = began_at, .ring = min64(job->prompts->count, MOST_WAITING)};
    serving_open(&self.serving, session);
    self.serving.callers_bytes = SPOOL_MEMORY_BYTES + self.ring * (int64_t)sizeof *self.waiting;
    const bool done = serving_start(&self.serving, job->prompts, error) &&
                      (session->runtime->options.dry_run || run(&self, error));
    serving_close(&self.serving);
    free(self.waiting);
    buffer_free(&self.fields);
    buffer_free(&self.line);
    return done;
}
