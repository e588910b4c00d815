// Tokenizing, generating and evaluating.
#include "base/sizes.h"
#include "base/streams.h"
#include "engine/results.h"
#include "generate/relay.h"

enum { ASSUMED_EVAL_ROWS = 8, USUAL_TOKEN_BYTES = 5 };

// The size of a conversation, as JSON. More would be beyond the context, or too large to tokenize.
enum {
    LEAST_CHAT_BYTES = 64 * 1024,
    CHAT_BYTES_PER_TOKEN = 64,
    BUDGET_BYTES_PER_CHAT_BYTE = 128,
    CHAT_COPIES = 4,
};

typedef struct {
    const osp_sink *sink;
    buffer line;
} token_printer;

// printf would take longer than tokenizing does.
static void append_ids(buffer *line, const int32_t *ids, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        char digits[16], *end = digits + sizeof digits, *start = end;
        for (int32_t rest = ids[i] < 0 ? -ids[i] : ids[i]; rest || start == end; rest /= 10)
            *--start = (char)('0' + rest % 10);
        if (ids[i] < 0)
            *--start = '-';
        if (i)
            *--start = ',';
        buffer_append(line, start, (size_t)(end - start));
    }
}

static bool print_tokens(void *context, const int32_t *ids, const int32_t *labels, int64_t length,
                         osp_error *error) {
    token_printer *printer = context;
    buffer *line = &printer->line;
    buffer_truncate(line, 0);
    buffer_append_text(line, "{\"input_ids\":[");
    append_ids(line, ids, length);
    buffer_append_text(line, "],\"labels\":[");
    append_ids(line, labels, length);
    buffer_append_text(line, "]}");
    return buffer_check(line, error) &&
           (!printer->sink->row || printer->sink->row(printer->sink->context, line->data) ||
            stopped_on_request(error));
}

bool osp_tokenize(osp_engine *self, const osp_rows *rows, const osp_sink *sink, osp_error *error) {
    row_feed feed;
    dataset_source source;
    if (!engine_feed(self, rows, &feed, error) || !engine_limit_feed(self, &feed, error) ||
        !engine_open_source(self, &feed, &source, error))
        return false;
    token_printer printer = {.sink = sink};
    dataset_facts facts = {0};
    bool done = dataset_stream(&source, print_tokens, &printer, &facts, error);
    pool_close(source.threads);
    buffer_free(&printer.line);
    return engine_fed(self, &feed, done, facts.minimum_memory_bytes, error);
}

// Ranks that hold only shares of the weights work on every prompt together.
static bool divides_prompts(const osp_engine *self) {
    return self->comm && !self->options.tensor_parallel && self->settings.zero_stage != 3 &&
           !self->model.shards_state;
}

static workload workload_of(const osp_engine *self, const generation *job) {
    bool divided = divides_prompts(self);
    prompts most = prompts_of_rank(job->prompts, 0, comm_ranks(self->comm));
    generation part = *job;
    part.prompts = divided ? &most : job->prompts;
    workload bounds = generation_workload(&part);
    bounds.other_bytes *= divided ? 2 : 1; // finished rows go through a second spool
    bounds.zero_stage = self->comm && !divided ? 3 : 0;
    bounds.most_batch = self->options.batch_size;
    return engine_workload(self, bounds);
}

// Such a job reads each weight once. Fresh pages to keep them in can cost more than the read.
static bool is_one_pass(const workload *job) {
    return job->steps == 1 && job->tokens <= LARGEST_PROMPT_CHUNK &&
           (!job->most_batch || job->rows <= job->most_batch);
}

// A new placement reads the resident weights again, and starts with an empty KV cache. A caller who
// has had to take one is likely to come back with yet longer prompts, so it gets room to grow.
static bool place_for_generation(osp_engine *self, const generation *job, osp_error *error) {
    workload exact = workload_of(self, job);
    if (!self->has_generated && !self->options.context_length) {
        exact.parameters_on_disk |= is_one_pass(&exact);
        return engine_place(self, &exact, NULL, error);
    }
    prompts longer = *job->prompts;
    int64_t grown =
        self->has_generated ? 2 * longer.longest + ASSUMED_PROMPT_TOKENS : longer.longest;
    longer.longest = min64(max64(grown, self->options.context_length), self->model.shape.context);
    longer.tokens = longer.count * longer.longest;
    generation later = *job;
    later.prompts = &longer;
    workload roomy = workload_of(self, &later);
    roomy.reading_bytes = engine_reading_bytes(USUAL_TOKEN_BYTES * longer.longest);
    roomy.other_bytes += roomy.reading_bytes;
    roomy.usual_tokens = exact.tokens; // pages that are still empty must not displace weights
    return engine_place(self, &exact, &roomy, error);
}

static bool run_generation(osp_engine *self, const generation *job, osp_error *error) {
    self->has_generated = true;
    if (!divides_prompts(self))
        return generate(job, &self->generated, error);
    spool *waiting = spool_open(self->io, self->spill_folder.text, error);
    bool done = waiting && generate_divided(job, self->comm, waiting, &self->generated, error);
    spool_close(waiting);
    return done;
}

// Everything but the prompts.
static bool begin_generation(osp_engine *self, const osp_observer *told, generation *job,
                             osp_error *error) {
    *job = (generation){.stops = &self->options.stop,
                        .seed = (uint64_t)self->options.seed,
                        .setup = {.target = {&self->model, &self->cache},
                                  .speculates = strcmp(self->options.draft, "none") != 0,
                                  .clock = monotonic_seconds,
                                  .observer = &self->observer}};
    engine_begin_job(self);
    if (!engine_load_model(self, SETTINGS_FOR_INFERENCE, error) ||
        !settings_resolve_sampling(&job->sampling, &self->options, self->generation_config,
                                   self->config, told, error) ||
        !draft_open(self, error))
        return false;
    if (self->draft)
        job->setup.draft = (cached_model){&self->draft->model, &self->draft->cache};
    return true;
}

static bool load_text_between_jobs(osp_engine *self, osp_error *error) {
    return self->encoder || (engine_unplace(self, error) && engine_load_text(self, error));
}

// A run that goes on in `file` reads its prompts as of the day on which it began.
static bool read_prompts(osp_engine *self, const osp_rows *rows, const results *file,
                         generation *job, osp_error *error) {
    if (file && !load_text_between_jobs(self, error))
        return false;
    if (file)
        encoder_set_time(self->encoder, (time_t)file->job.began_at);
    bool done = engine_read_prompts(self, rows, job->prompts, error);
    if (file)
        encoder_set_time(self->encoder, time(NULL));
    job->source = rows && rows->path ? rows->path : "prompt";
    job->setup.tokenizer = self->tokenizer;
    return done && engine_check_same_generation(self, job, error) &&
           (!job->stops->count || job->setup.tokenizer ||
            FAIL(error, OSP_ERROR_USAGE, "--stop needs a tokenizer, and %s has none",
                 self->folder.text));
}

// Such a job fails, even if all its rows are there already.
static bool has_long_prompt(const generation *job) {
    return job->prompts->too_long ||
           sampling_most_new_tokens(&job->sampling, job->prompts->longest) < 1;
}

static bool run_prompts(osp_engine *self, const generation *job, results *file, osp_error *error) {
    if (file && !results_inspect(file, job, error))
        return false;
    int64_t kept = file ? file->next : 0;
    bool done = comm_most(self->comm, "kept rows", &kept, 1, error);
    prompts_skip(job->prompts, kept);
    bool all_kept = kept && !job->prompts->count && !has_long_prompt(job);
    done = done && (all_kept || (place_for_generation(self, job, error) &&
                                 (self->options.dry_run || run_generation(self, job, error))));
    return file ? results_finish(file, done, error) : done;
}

// `file` is NULL, or what the sink writes to.
static bool generate_rows(osp_engine *self, const osp_rows *rows, const osp_sink *sink,
                          results *file, osp_error *error) {
    prompts all = {0};
    generation job;
    bool done = begin_generation(self, self->has_generated ? NULL : &self->observer, &job, error);
    job.prompts = &all;
    job.sink = sink;
    done =
        done && read_prompts(self, rows, file, &job, error) && run_prompts(self, &job, file, error);
    prompts_close(&all);
    return done;
}

static bool conclude_generation(osp_engine *self, bool done, osp_error *error) {
    if (engine_conclude(self, done, error))
        return true;
    // The ranks may have stopped at different places, and their KV caches have to be alike.
    if (self->comm && self->model.job.kind == JOB_GENERATE)
        (void)engine_unplace(self, &(osp_error){0});
    return false;
}

bool osp_generate(osp_engine *self, const osp_rows *rows, const osp_sink *sink, osp_error *error) {
    return conclude_generation(self, generate_rows(self, rows, sink, NULL, error), error);
}

static bool check_spares_rows(const char *path, const osp_rows *rows, osp_error *error) {
    return !rows || !rows->path ||
           !path_leads_to(path, strcmp(rows->path, "-") ? rows->path : "/dev/stdin") ||
           FAIL(error, OSP_ERROR_USAGE, "cannot write %s: it holds the rows, which are only read",
                path);
}

bool osp_generate_file(osp_engine *self, const osp_rows *rows, const char *path, bool resume,
                       osp_error *error) {
    if (!engine_leads(self) || self->options.dry_run)
        return osp_generate(self, rows, &(osp_sink){0}, error);
    reserve_standard_streams();
    if (!check_spares_rows(path, rows, error) || !osp_check_destination(self, path, error))
        return conclude_generation(self, false, error);
    results file;
    const osp_sink sink = results_sink(&file);
    bool done = results_open(&file, self, path, resume || self->options.resume, error) &&
                generate_rows(self, rows, &sink, &file, error);
    results_close(&file);
    return conclude_generation(self, done, error);
}

bool osp_wants_chat_template(osp_engine *self, const char *text, bool *wants, osp_error *error) {
    bool done = load_text_between_jobs(self, error) &&
                encoder_wants_template(self->encoder, text, wants, error);
    return engine_conclude(self, done, error);
}

// The least chat has one message, of the length that a dry run assumes.
static bool plan_chat(osp_engine *self, osp_error *error) {
    generation job;
    self->chat_bytes = CHAT_COPIES * (int64_t)LEAST_CHAT_BYTES;
    if (!begin_generation(self, NULL, &job, error) || !load_text_between_jobs(self, error))
        return false;
    int64_t context = self->model.shape.context, tokens = min64(ASSUMED_PROMPT_TOKENS, context);
    prompts one = {.count = 1,
                   .tokens = tokens,
                   .longest = tokens,
                   .longest_bytes = USUAL_TOKEN_BYTES * tokens};
    job.prompts = &one;
    self->reading_bytes = engine_reading_bytes(one.longest_bytes);
    workload least = workload_of(self, &job);
    if (!engine_plan(self, &least, error))
        return false;
    int64_t slack = self->budget_bytes - self->plan.minimum_bytes;
    self->chat_bytes +=
        CHAT_COPIES * min64(slack / BUDGET_BYTES_PER_CHAT_BYTE, CHAT_BYTES_PER_TOKEN * context);
    return true;
}

bool osp_plan_chat(osp_engine *self, size_t *most_bytes, osp_error *error) {
    bool done = plan_chat(self, error);
    *most_bytes = (size_t)self->chat_bytes / CHAT_COPIES;
    return engine_conclude(self, done, error);
}

bool osp_prepare_chat(osp_engine *self, osp_error *error) {
    bool done = engine_load_text(self, error) && encoder_check_chat(self->encoder, error) &&
                engine_load_model(self, SETTINGS_FOR_INFERENCE, error);
    return engine_conclude(self, done, error);
}

bool osp_evaluate(osp_engine *self, const osp_rows *rows, osp_score *score, osp_error *error) {
    samples all = {0};
    engine_begin_job(self);
    bool done = engine_load_model(self, SETTINGS_FOR_INFERENCE, error) &&
                engine_check_same_inference(self, error) &&
                engine_read_samples(self, rows, false, ASSUMED_EVAL_ROWS, &all, error);
    if (done) {
        int64_t own_rows = divide_up(all.facts.rows, comm_ranks(self->comm));
        workload job = engine_workload(
            self, (workload){.kind = JOB_EVALUATE,
                             .rows = own_rows,
                             .tokens = min64(all.facts.tokens, own_rows * all.facts.longest_row),
                             .longest = all.facts.longest_row});
        done = engine_place(self, &job, NULL, error) &&
               (self->options.dry_run ||
                evaluate(&self->model, &all, &self->batch, &self->observer, score, error));
    }
    samples_close(&all);
    return engine_conclude(self, done, error);
}
