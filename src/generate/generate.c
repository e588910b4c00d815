#include "generate/generate.h"

#include "base/random.h"

// Rows come out in order, so finished ones wait for a slow one: this many for each in flight.
enum { WAITING_PER_SLOT = 8 };

typedef struct {
    const generation *job;
    scheduler *scheduler;
    stop_strings stops; // the job's, or else its model's
    arena memory;
    int32_t *ids;        // of the prompt that is being added
    completion *results; // a ring, by row
    int64_t result_count;
    int64_t admitted, emitted;
    buffer line;
} batch_job;

static int64_t context_of(const generation *job) {
    return job->setup.target.model->shape.context;
}

static int64_t most_new_tokens(const generation *job) {
    return min64(job->sampling.max_new_tokens, context_of(job));
}

// ---- Memory

static void carve(batch_job *self, int64_t slots, int64_t longest) {
    arena *memory = &self->memory;
    memory->used_bytes = 0;
    self->result_count = min64(slots * WAITING_PER_SLOT, self->job->prompts->count);
    self->ids = ARENA_ARRAY(memory, int32_t, longest);
    self->results = ARENA_ARRAY(memory, completion, self->result_count);
    for (int64_t i = 0; i < self->result_count; i++) {
        sampled_token *tokens = ARENA_ARRAY(memory, sampled_token, most_new_tokens(self->job));
        if (self->results)
            self->results[i].tokens = tokens;
    }
}

static int64_t bytes_with_slots(const generation *job, int64_t slots, int64_t longest) {
    const model *target = job->setup.target.model, *draft = job->setup.draft.model;
    int64_t vocabulary = max64(target->shape.vocabulary, draft ? draft->shape.vocabulary : 0);
    int64_t text_bytes = most_new_tokens(job) * COMPLETION_BYTES_PER_TOKEN;
    batch_job counted = {.job = job};
    carve(&counted, slots, longest);
    return counted.memory.used_bytes + scheduler_bytes(slots, longest, vocabulary) +
           kv_cache_bytes(slots, longest) + SPOOL_MEMORY_BYTES +
           2 * (job->prompts->longest_bytes + text_bytes) + counted.result_count * text_bytes / 4;
}

workload generation_workload(const generation *job) {
    const prompts *all = job->prompts;
    int64_t longest = max64(min64(all->longest + most_new_tokens(job), context_of(job)), 1);
    if (job->sampling.max_length)
        longest = min64(longest, job->sampling.max_length);
    int64_t fixed_bytes = bytes_with_slots(job, 0, longest);
    return (workload){.kind = JOB_GENERATE,
                      .rows = max64(all->count, 1),
                      .tokens = min64(all->tokens, all->count * longest),
                      .longest = longest,
                      .steps = most_new_tokens(job),
                      .draft_tokens = job->setup.speculates ? DRAFT_LIMIT : 0,
                      .other_bytes = fixed_bytes,
                      .other_bytes_per_prompt = bytes_with_slots(job, 1, longest) - fixed_bytes};
}

// ---- Taking prompts in

static bool fills_max_length(const generation *job, int64_t prompt_tokens) {
    return sampling_most_new_tokens(&job->sampling, prompt_tokens) < 1;
}

static void describe_max_length(const generation *job, int64_t prompt_tokens, osp_error *problem) {
    error_set(problem, OSP_ERROR_INPUT,
              "a prompt has %lld tokens, and the model's max_length ends a row at %lld; give "
              "--max-new-tokens",
              (long long)prompt_tokens, (long long)job->sampling.max_length);
}

static void describe_refusal(const generation *job, prompt_head head, osp_error *problem) {
    if (head.tokens > context_of(job))
        error_set(problem, OSP_ERROR_INPUT,
                  "the prompt has %lld tokens, and the model's context holds %lld",
                  (long long)head.tokens, (long long)context_of(job));
    else
        describe_max_length(job, head.tokens, problem);
    error_prefix(problem, "%s:%lld", job->source, (long long)head.line);
}

static bool admit(batch_job *self, osp_error *error) {
    const generation *job = self->job;
    int64_t index = self->admitted++;
    completion *result = &self->results[index % self->result_count];
    prompt_head head;
    if (!prompts_read_head(job->prompts, index, &head, error))
        return false;
    if (head.tokens > context_of(job) || fills_max_length(job, head.tokens)) {
        result->finish = FINISH_ERROR;
        return true;
    }
    if (!prompts_read_ids(job->prompts, index, self->ids, head.tokens, error))
        return false;
    result->is_reply = job->is_chat;
    scheduler_add(self->scheduler,
                  &(generation_request){.ids = self->ids,
                                        .id_count = (int32_t)head.tokens,
                                        .random_key = random_derive(job->seed, head.random_key),
                                        .sampling = &job->sampling,
                                        .stops = &self->stops,
                                        .result = result});
    return true;
}

static bool may_admit(const batch_job *self) {
    return scheduler_free_slots(self->scheduler) &&
           self->admitted < min64(self->job->prompts->count, self->emitted + self->result_count);
}

// ---- Handing rows out

static bool emit_row(batch_job *self, completion *result, osp_error *error) {
    const generation *job = self->job;
    osp_error problem = {0};
    if (result->finish == FINISH_ERROR) {
        prompt_head head;
        if (!prompts_read_head(job->prompts, self->emitted, &head, error))
            return false;
        describe_refusal(job, head, &problem);
    }
    if (!job->sink->row)
        return true;
    return prompts_read_fields(job->prompts, self->emitted, &self->line, error) &&
           completion_format(result, problem.status ? problem.message : NULL, &self->line, error) &&
           (job->sink->row(job->sink->context, self->line.data) || stopped_on_request(error));
}

static bool emit(batch_job *self, osp_error *error) {
    const osp_sink *sink = self->job->sink;
    for (; self->emitted < self->admitted; self->emitted++) {
        completion *result = &self->results[self->emitted % self->result_count];
        size_t fresh = result->clear_bytes - result->shown_bytes;
        if (fresh && sink->text &&
            !sink->text(sink->context, result->text.data + result->shown_bytes, fresh))
            return stopped_on_request(error);
        result->shown_bytes += fresh;
        if (!result->finish)
            break;
        if (!emit_row(self, result, error))
            return false;
        buffer_free(&result->text);
        *result = (completion){.tokens = result->tokens};
    }
    return true;
}

// ---- The job

static bool run(batch_job *self, const generation_counts *counts, osp_error *error) {
    const generation *job = self->job;
    while (self->emitted < job->prompts->count) {
        while (may_admit(self))
            if (!admit(self, error))
                return false;
        if (!scheduler_step(self->scheduler, error) || !emit(self, error))
            return false;
        notify_progress(job->setup.observer,
                        (osp_progress){"generating", "rows", self->emitted, job->prompts->count,
                                       counts->new_tokens});
    }
    return true;
}

static bool gather_stops(const generation *job, stop_strings *stops, osp_error *error) {
    json_object *listed = job->sampling.stop_strings;
    *stops = listed ? (stop_strings){.count = (int)sampling_list_count(listed)} : *job->stops;
    for (int i = 0; listed && i < stops->count; i++)
        snprintf(stops->strings[i], STOP_STRING_BYTES, "%s",
                 json_object_get_string(sampling_list_item(listed, i)));
    return !listed || job->setup.tokenizer ||
           FAIL(error, OSP_ERROR_INPUT,
                "the model's stop_strings need a tokenizer, and it has none; give --tokenizer, or "
                "--ignore-generation-keys stop_strings");
}

// Once every row is out.
static bool check_all_were_run(const generation *job, osp_error *error) {
    const prompts *all = job->prompts;
    if (all->too_long)
        describe_refusal(job, all->first_too_long, error);
    else if (fills_max_length(job, all->longest))
        describe_max_length(job, all->longest, error);
    else
        return true;
    if (all->too_long > 1)
        error_prefix(error, "%lld prompts are too long; the first", (long long)all->too_long);
    return false;
}

bool generate(const generation *job, generation_counts *counts, osp_error *error) {
    const model *placed = job->setup.target.model;
    const int64_t slots = min64(placed->geometry.batch, job->prompts->count);
    batch_job self = {.job = job};
    carve(&self, slots, placed->job.longest);
    if (!gather_stops(job, &self.stops, error) ||
        !arena_map(&self.memory, self.memory.used_bytes, error))
        return false;
    carve(&self, slots, placed->job.longest);
    self.scheduler = scheduler_open(&job->setup, slots, counts, error);
    bool done = self.scheduler && run(&self, counts, error);
    scheduler_close(self.scheduler);
    for (int64_t i = 0; i < self.result_count; i++)
        buffer_free(&self.results[i].text);
    buffer_free(&self.line);
    arena_unmap(&self.memory);
    return done && check_all_were_run(job, error);
}
