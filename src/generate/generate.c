#include "generate/generate.h"

// Rows come out in order, so finished ones wait for a slow one: this many for each in flight.
enum { WAITING_PER_SLOT = 8 };

typedef struct {
    request_rules rules;
    const completion *result; // NULL while it is free
} running_row;

typedef struct {
    const generation *job;
    scheduler *scheduler;
    arena memory;
    int32_t *ids;        // of the prompt that is being added
    completion *results; // a ring, by row
    int64_t result_count;
    running_row *running; // one for each slot
    int64_t slots;
    int64_t admitted, emitted;
    buffer line;
} batch_job;

static int64_t context_of(const generation *job) {
    return job->setup.target.model->shape.context;
}

// Prompts that are only assumed have the usual rules.
static prompt_needs needs_of(const generation *job) {
    prompt_needs needs = job->prompts->needs;
    if (!needs.new_tokens) {
        request_rules usual = job->defaults->rules;
        usual.memory_bytes = 0;
        prompt_needs_add(&needs, &usual, job->is_chat ? AS_CHAT : AS_TEXT, context_of(job));
    }
    return needs;
}

static int64_t most_new_tokens(const generation *job) {
    return needs_of(job).new_tokens;
}

// ---- Memory

static void carve(batch_job *self, int64_t slots, int64_t longest) {
    arena *memory = &self->memory;
    memory->used_bytes = 0;
    self->result_count = min64(slots * WAITING_PER_SLOT, self->job->prompts->count);
    self->ids = ARENA_ARRAY(memory, int32_t, longest);
    self->running = ARENA_ARRAY(memory, running_row, self->slots = slots);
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
    const prompt_needs needs = needs_of(job);
    const tokenizer *words = job->defaults->words;
    batch_job counted = {.job = job};
    carve(&counted, slots, longest);
    return counted.memory.used_bytes + scheduler_bytes(slots, longest, vocabulary) +
           kv_cache_bytes(slots, longest) + SPOOL_MEMORY_BYTES + 2 * job->prompts->longest_bytes +
           needs.sizes.line + slots * needs.sizes.running +
           counted.result_count * needs.sizes.held + job->defaults->rules.memory_bytes +
           needs.parses * REPLY_WORKING_BYTES +
           (needs.constrains && words ? token_index_bytes(words) : 0);
}

workload generation_workload(const generation *job) {
    const prompts *all = job->prompts;
    int64_t longest = max64(min64(all->longest + most_new_tokens(job), context_of(job)), 1);
    longest = min64(longest, needs_of(job).row_tokens);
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

static void describe_refusal(const generation *job, prompt_head head, osp_error *problem) {
    if (head.tokens > context_of(job))
        error_set(problem, OSP_ERROR_INPUT,
                  "the prompt has %lld tokens, and the model's context holds %lld",
                  (long long)head.tokens, (long long)context_of(job));
    else
        error_set(
            problem, OSP_ERROR_INPUT,
            "a prompt has %lld tokens, and %smax_length ends a row at %lld; give --max-new-tokens",
            (long long)head.tokens,
            head.max_length == job->defaults->rules.sampling.max_length ? "the model's " : "its ",
            (long long)head.max_length);
    error_prefix(problem, "%s:%lld", job->source, (long long)head.line);
}

static bool admit(batch_job *self, osp_error *error) {
    const generation *job = self->job;
    int64_t index = self->admitted++;
    completion *result = &self->results[index % self->result_count];
    prompt_head head;
    if (!prompts_read_head(job->prompts, index, &head, error))
        return false;
    if (head.is_refused) {
        result->finish = FINISH_ERROR;
        return true;
    }
    running_row *row = self->running;
    while (row->result)
        row++;
    row->result = result;
    if (!prompts_read_ids(job->prompts, index, self->ids, head.tokens, error) ||
        !prompts_read_rules(job->prompts, index, &head, job->defaults, &row->rules, error) ||
        !completion_begin(result, &row->rules, head.form, self->ids, head.tokens, error))
        return false;
    scheduler_add(self->scheduler, &(generation_request){.ids = self->ids,
                                                         .id_count = (int32_t)head.tokens,
                                                         .random_key = head.random_key,
                                                         .sampling = &row->rules.sampling,
                                                         .stops = &row->rules.stops,
                                                         .result = result});
    return true;
}

static void free_rules(batch_job *self, bool of_all) {
    for (running_row *row = self->running; row < self->running + self->slots; row++) {
        if (row->result && (of_all || row->result->finish)) {
            request_rules_free(&row->rules);
            row->result = NULL;
        }
    }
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
        size_t bytes;
        for (const char *text; sink->text && (text = completion_take_text(result, &bytes));)
            if (!sink->text(sink->context, text, bytes))
                return stopped_on_request(error);
        if (!result->finish)
            break;
        if (!emit_row(self, result, error))
            return false;
        completion_free(result);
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
        if (!scheduler_step(self->scheduler, error))
            return false;
        free_rules(self, false);
        if (!emit(self, error))
            return false;
        notify_progress(job->setup.observer,
                        (osp_progress){"generating", "rows", self->emitted, job->prompts->count,
                                       counts->new_tokens});
    }
    return true;
}

// Once every row is out.
static bool check_all_were_run(const generation *job, osp_error *error) {
    const prompts *all = job->prompts;
    if (!all->too_long)
        return true;
    describe_refusal(job, all->first_too_long, error);
    if (all->too_long > 1)
        error_prefix(error, "%lld prompts are too long; the first", (long long)all->too_long);
    return false;
}

bool generate(const generation *job, generation_counts *counts, osp_error *error) {
    const model *placed = job->setup.target.model;
    const int64_t slots = min64(placed->geometry.batch, job->prompts->count);
    batch_job self = {.job = job};
    carve(&self, slots, placed->job.longest);
    if (!arena_map(&self.memory, self.memory.used_bytes, error))
        return false;
    carve(&self, slots, placed->job.longest);
    self.scheduler = scheduler_open(&job->setup, slots, counts, error);
    bool done = self.scheduler && run(&self, counts, error);
    scheduler_close(self.scheduler);
    for (int64_t i = 0; i < self.result_count; i++)
        completion_free(&self.results[i]);
    free_rules(&self, true);
    buffer_free(&self.line);
    arena_unmap(&self.memory);
    return done && check_all_were_run(job, error);
}
