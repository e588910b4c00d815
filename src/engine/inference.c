// Tokenizing, generating and evaluating.
#include "base/sizes.h"
#include "engine/engine.h"

enum { ASSUMED_PROMPT_TOKENS = 512, ASSUMED_EVAL_ROWS = 8, USUAL_TOKEN_BYTES = 5 };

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
            FAIL(error, OSP_ERROR_STOPPED, "stopped on request"));
}

bool osp_tokenize(osp_engine *self, const osp_rows *rows, const osp_sink *sink, osp_error *error) {
    row_feed feed;
    if (!engine_feed(self, rows, &feed, error) || !engine_limit_feed(self, &feed, error))
        return false;
    dataset_source source = {&feed.rows, self->encoder, engine_max_length(self), feed.memory_bytes,
                             .observer = &self->observer};
    if (rows->path && !(source.threads = pool_open(self->threads, error)))
        return false;
    token_printer printer = {.sink = sink};
    dataset_facts facts = {0};
    bool done = dataset_stream(&source, print_tokens, &printer, &facts, error);
    if (source.threads)
        pool_close(source.threads);
    buffer_free(&printer.line);
    return engine_fed(self, &feed, done, facts.minimum_memory_bytes, error);
}

static void begin_job(osp_engine *self) {
    self->reading_bytes = 0;
    buffer_truncate(&self->assumptions, 0);
}

static bool read_prompts(osp_engine *self, const osp_rows *rows, prompts *read, osp_error *error) {
    if (!rows && self->options.dry_run) {
        int64_t count = max64(self->options.batch_size, 1);
        int64_t length = min64(ASSUMED_PROMPT_TOKENS, self->model.shape.context / 2);
        *read = (prompts){.count = count, .tokens = count * length, .longest = length};
        buffer_format(&self->assumptions, "%lld prompt%s of %lld tokens", (long long)count,
                      count == 1 ? "" : "s", (long long)length);
        return engine_load_text(self, error);
    }
    row_feed feed;
    if (!engine_feed(self, rows, &feed, error))
        return false;
    prompt_source source = {&feed.rows, self->encoder, self->model.shape.context, feed.memory_bytes,
                            &self->observer};
    bool done = prompts_build(read, &source, self->io, self->spill_folder.text, error);
    return engine_fed(self, &feed, done, read->minimum_memory_bytes, error);
}

static workload workload_of(const osp_engine *self, const generation *job) {
    workload bounds = engine_workload(self, generation_workload(job, &self->model.shape));
    bounds.most_batch = self->options.batch_size;
    return bounds;
}

// A new placement reads the resident weights again, and starts with an empty KV cache. A caller who
// has had to take one is likely to come back with yet longer prompts, so it gets room to grow.
static bool place_for_generation(osp_engine *self, const generation *job, osp_error *error) {
    workload exact = workload_of(self, job);
    if (!self->generated.passes && !self->options.context_length)
        return engine_place(self, &exact, NULL, error);
    prompts longer = *job->prompts;
    int64_t grown =
        self->generated.passes ? 2 * longer.longest + ASSUMED_PROMPT_TOKENS : longer.longest;
    longer.longest = min64(max64(grown, self->options.context_length), self->model.shape.context);
    longer.tokens = longer.count * longer.longest;
    generation later = *job;
    later.prompts = &longer;
    workload roomy = workload_of(self, &later);
    int64_t reading_bytes = engine_reading_bytes(USUAL_TOKEN_BYTES * longer.longest);
    roomy.other_bytes += reading_bytes;
    roomy.usual_tokens = exact.tokens; // pages that are still empty must not displace weights
    if (!engine_place(self, &exact, &roomy, error))
        return false;
    if (self->planned.other_bytes == roomy.other_bytes)
        self->reserved_reading_bytes = reading_bytes;
    return true;
}

bool osp_generate(osp_engine *self, const osp_rows *rows, const osp_sink *sink, osp_error *error) {
    prompts all = {0};
    generation job = {.prompts = &all,
                      .source = rows && rows->path ? rows->path : "prompt",
                      .stops = &self->options.stop,
                      .seed = (uint64_t)self->options.seed,
                      .guess = strcmp(self->options.draft, "none") != 0,
                      .sink = sink,
                      .observer = &self->observer};
    const osp_observer *told_once = self->generated.passes ? NULL : &self->observer;
    begin_job(self);
    bool done = engine_load_model(self, SETTINGS_FOR_INFERENCE, error) &&
                settings_resolve_sampling(&job.sampling, &self->options, self->generation_config,
                                          self->config, told_once, error) &&
                draft_open(self, error) && read_prompts(self, rows, &all, error);
    job.tokenizer = self->tokenizer;
    if (self->draft) {
        job.draft = &self->draft->model;
        job.draft_cache = &self->draft->cache;
    }
    if (done && job.stops->count && !job.tokenizer)
        done = FAIL(error, OSP_ERROR_USAGE, "--stop needs a tokenizer, and %s has none",
                    self->folder.text);
    done = done && place_for_generation(self, &job, error) &&
           (self->options.dry_run ||
            generate(&self->model, &self->cache, &job, &self->generated, error));
    prompts_close(&all);
    return done;
}

bool osp_evaluate(osp_engine *self, const osp_rows *rows, osp_score *score, osp_error *error) {
    samples all = {0};
    begin_job(self);
    bool done = engine_load_model(self, SETTINGS_FOR_INFERENCE, error) &&
                engine_read_samples(self, rows, false, ASSUMED_EVAL_ROWS, &all, error);
    if (done) {
        workload job = engine_workload(self, (workload){.kind = JOB_EVALUATE,
                                                        .rows = all.facts.rows,
                                                        .tokens = all.facts.tokens,
                                                        .longest = all.facts.longest_row});
        done = engine_place(self, &job, NULL, error) &&
               (self->options.dry_run ||
                evaluate(&self->model, &all, &self->batch, &self->observer, score, error));
    }
    samples_close(&all);
    return done;
}
