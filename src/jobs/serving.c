#include "jobs/serving.h"

#include "jobs/serving_plan.h"
#include "requests/openai.h"

void serving_open(serving_session *self, generation_session *session) {
    *self = (serving_session){.generation = session};
}

// Requests that have ended need only the tokenizer, which lasts.
static void close_reader(request_reader *reader) {
    const tokenizer *words = reader->defaults.words;
    encoder_worker_close(reader->worker);
    request_defaults_close(&reader->defaults);
    *reader = (request_reader){.defaults.words = words, .model_name = reader->model_name};
}

void serving_close(serving_session *self) {
    queue_close(&self->queue);
    close_reader(&self->reader);
}

bool serving_stop(serving_session *self, osp_error *error) {
    const int64_t unfinished = queue_unfinished(&self->queue);
    if (unfinished || self->queue.is_in_pass)
        return FAIL(error, OSP_ERROR_USAGE,
                    "the engine has %lld unfinished request%s; finish or cancel them first",
                    (long long)unfinished, unfinished == 1 ? "" : "s");
    scheduler_close(self->queue.scheduler);
    self->queue.scheduler = NULL;
    close_reader(&self->reader);
    return true;
}

// ---- Starting

static bool open_reader(serving_session *self, const prompts *batch_file, osp_error *error) {
    generation_session *session = self->generation;
    const osp_options *options = &session->runtime->options;
    request_reader *reader = &self->reader;
    const bool is_known = batch_file || session->placed->has_generated;
    if (!generation_open_defaults(session, &reader->defaults,
                                  is_known ? NULL : &session->runtime->observer, error))
        return false;
    sampling *how = &reader->defaults.rules.sampling;
    json_object *given_keys = reader->defaults.given_keys;
    if (!OPTION_GIVEN(options, max_new_tokens) && !OPTION_GIVEN(options, total_length) &&
        !json_object_object_get(given_keys, "max_new_tokens") &&
        !json_object_object_get(given_keys, "max_length"))
        how->max_new_tokens = session->loaded->model.shape.context, how->max_length = 0;
    reader->defaults.is_strict = true;
    reader->defaults.ignores_rows = false;
    reader->draws_seeds = !batch_file && !OPTION_GIVEN(options, seed);
    reader->may_start_sampling = !OPTION_GIVEN(options, temperature) &&
                                 !json_object_object_get(given_keys, "temperature") &&
                                 !json_object_object_get(given_keys, "do_sample");
    reader->model_name =
        *options->served_model_name ? options->served_model_name : session->model_name.text;
    return (reader->worker = encoder_worker_open(reader->defaults.encoder, error));
}

static bool place(serving_session *self, const prompts *batch_file, osp_error *error) {
    generation_session *session = self->generation;
    placed_model *placed = session->placed;
    serving_sizes sizes;
    if (!serving_place(placed, &self->reader.defaults, batch_file, self->callers_bytes, &sizes,
                       error))
        return false;
    self->reader.context_tokens = placed->planned.longest;
    self->reader.reading_bytes = sizes.reading_bytes;
    self->queue.holding_bytes = sizes.holding_bytes;
    self->limits = (osp_request_limits){self->reader.model_name, placed->plan.demand.geometry.batch,
                                        placed->planned.longest, (size_t)sizes.request_bytes};
    if (session->runtime->options.dry_run)
        return true;
    scheduler_setup setup = generation_setup(session);
    setup.prompt_share = batch_file ? 0 : serving_prompt_share(placed);
    placed->has_generated = true;
    return (self->queue.scheduler =
                scheduler_open(&setup, self->limits.running, &session->counts, error));
}

bool serving_start(serving_session *self, const prompts *batch_file, osp_error *error) {
    if (self->queue.scheduler)
        return true;
    if (self->generation->runtime->comm)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "ranks cannot share %s; start one process, or with --ranks 1 several that "
                    "work alone",
                    batch_file ? "one of OpenAI's batch files" : "requests, as of serve");
    close_reader(&self->reader);
    return open_reader(self, batch_file, error) && place(self, batch_file, error);
}

bool serving_warm_up(serving_session *self, osp_error *error) {
    generation_session *session = self->generation;
    if (!self->queue.scheduler || session->placed->plan.read_bytes > 0 || self->queue.first)
        return true;
    const generation_counts before = session->counts;
    const sampling plain = {.max_new_tokens = 1, .repetition_penalty = 1};
    completion result = {0};
    scheduler_add(self->queue.scheduler,
                  &(generation_request){&(int32_t){0}, 1, .sampling = &plain,
                                        .stops = &self->reader.defaults.rules.stops,
                                        .result = &result, .failure = &(osp_error){0}});
    const bool done = scheduler_step(self->queue.scheduler, error);
    completion_free(&result);
    session->counts = before;
    return done;
}

// ---- Requests

static osp_request *begin_request(serving_session *self, osp_error *error) {
    if (self->generation->runtime->options.dry_run) {
        error_set(error, OSP_ERROR_USAGE, "a dry run takes no requests");
        return NULL;
    }
    return serving_start(self, NULL, error) ? request_new(&self->reader, error) : NULL;
}

// What a large request was read in would otherwise lie scattered among what the others hold.
static void end_reading(size_t bytes) {
    if ((int64_t)bytes > 16 * KIB)
        release_free_heap();
}

osp_request *serving_submit(serving_session *self, const char *json, osp_error *error) {
    osp_request *added = begin_request(self, error);
    json_object *row = NULL;
    if (!added)
        return NULL;
    encoder_set_time(self->reader.defaults.encoder, time(NULL));
    const bool done = request_parse(added, json, strlen(json), &row, error) &&
                      request_read_rules(added, row, error) &&
                      request_add_prompt(added, row, false, error) &&
                      request_make_choices(added, error) && queue_add(&self->queue, added, error);
    json_object_put(row);
    end_reading(strlen(json));
    if (!done)
        request_free(added);
    return done ? added : NULL;
}

osp_request *serving_submit_openai(serving_session *self, openai_form form, const char *url,
                                   const char *body, size_t bytes, osp_error *error) {
    osp_request *added = begin_request(self, error);
    if (!added)
        return NULL;
    added->openai = form;
    encoder_set_time(self->reader.defaults.encoder, (time_t)form.created);
    openai_read(added, url, body, bytes);
    end_reading(bytes);
    for (osp_error refusal; !queue_add(&self->queue, added, &refusal);)
        openai_refuse(added, &refusal);
    return added;
}

static bool check_model_files(void *context, osp_error *error) {
    return source_check_unchanged(context, error);
}

bool serving_advance(serving_session *self, osp_error *error) {
    if (self->queue.is_in_pass)
        return FAIL(error, OSP_ERROR_USAGE, "a pass cannot begin within a pass");
    return queue_advance(&self->queue, check_model_files, &self->generation->loaded->source, error);
}
