#include "generate/generate.h"

#include "generate/outlook.h"

// Rows come out in order, so finished ones wait for a slow one: in memory, this many for each in
// flight. Then the oldest are parked on disk, in two more records of the prompts' spool.
enum { HELD_PER_SLOT = 6 };

typedef struct {
    completion result;
    int64_t row;
    bool is_used;
} held_row;

typedef struct {
    request_rules rules;
    const completion *result; // NULL while it is free
    int64_t most_tokens;      // new ones
} running_row;

typedef struct {
    const generation *job;
    scheduler *scheduler;
    arena memory;
    int32_t *ids; // of the prompt that is being added
    held_row *held;
    int64_t held_count, next_held; // they are used in turn
    // A ring, by row: its index in `held`, or, once it is parked, minus that of its first record.
    int64_t *places;
    int64_t place_count;
    running_row *running; // one for each slot
    int64_t slots;
    int64_t admitted, emitted;
    buffer line;
    outlook outlook;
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

// While a row makes its tokens, each other slot can finish as many rows.
static void carve(batch_job *self, int64_t slots, int64_t longest) {
    const int64_t rows = self->job->prompts->count, new_tokens = most_new_tokens(self->job);
    arena *memory = &self->memory;
    memory->used_bytes = 0;
    self->held_count = min64(slots * HELD_PER_SLOT, rows);
    self->place_count = min64(slots * (HELD_PER_SLOT + new_tokens), rows);
    self->ids = ARENA_ARRAY(memory, int32_t, longest);
    self->running = ARENA_ARRAY(memory, running_row, self->slots = slots);
    self->places = ARENA_ARRAY(memory, int64_t, self->place_count);
    self->held = ARENA_ARRAY(memory, held_row, self->held_count);
    for (int64_t i = 0; i < self->held_count; i++) {
        sampled_token *tokens = ARENA_ARRAY(memory, sampled_token, new_tokens);
        if (self->held)
            self->held[i].result.tokens = tokens;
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
           needs.sizes.line + slots * needs.sizes.running + counted.held_count * needs.sizes.held +
           job->defaults->rules.memory_bytes + needs.parses * REPLY_WORKING_BYTES +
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

// ---- Finished rows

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

static int64_t *place_of(const batch_job *self, int64_t row) {
    return &self->places[row % self->place_count];
}

// Into self->line, which stays empty if the sink takes no rows.
static bool format_row(batch_job *self, const held_row *held, osp_error *error) {
    const generation *job = self->job;
    osp_error problem = {0};
    buffer_truncate(&self->line, 0);
    if (held->result.finish == FINISH_ERROR) {
        prompt_head head;
        if (!prompts_read_head(job->prompts, held->row, &head, error))
            return false;
        describe_refusal(job, head, &problem);
    }
    return !job->sink->row ||
           (prompts_read_fields(job->prompts, held->row, &self->line, error) &&
            completion_format(&held->result, problem.status ? problem.message : NULL, &self->line,
                              error));
}

static void release(held_row *held) {
    completion_free(&held->result);
    held->is_used = false;
}

// Its records are the text that the sink has yet to get, and its line.
static bool park(batch_job *self, held_row *held, osp_error *error) {
    spool *records = self->job->prompts->records;
    *place_of(self, held->row) = -spool_count(records);
    size_t bytes;
    for (const char *text;
         self->job->sink->text && (text = completion_take_text(&held->result, &bytes));)
        if (!spool_write(records, text, (int64_t)bytes, error))
            return false;
    if (!spool_end_record(records, error) || !format_row(self, held, error))
        return false;
    release(held);
    return spool_append(records, self->line.data, (int64_t)self->line.size, error);
}

static bool hand_out_text(const osp_sink *sink, const char *text, size_t bytes, osp_error *error) {
    return !bytes || sink->text(sink->context, text, bytes) || stopped_on_request(error);
}

static bool hand_out_line(const osp_sink *sink, const buffer *line, osp_error *error) {
    return !sink->row || sink->row(sink->context, line->data) || stopped_on_request(error);
}

static bool emit_parked(batch_job *self, int64_t record, osp_error *error) {
    const generation *job = self->job;
    buffer *line = &self->line;
    return spool_read(job->prompts->records, record, line, error) &&
           hand_out_text(job->sink, line->data, line->size, error) &&
           spool_read(job->prompts->records, record + 1, line, error) &&
           hand_out_line(job->sink, line, error);
}

// The oldest row's text goes out as it comes.
static bool emit(batch_job *self, osp_error *error) {
    const osp_sink *sink = self->job->sink;
    for (; self->emitted < self->admitted; self->emitted++) {
        const int64_t place = *place_of(self, self->emitted);
        if (place < 0) {
            if (!emit_parked(self, -place, error))
                return false;
            continue;
        }
        held_row *held = &self->held[place];
        size_t bytes;
        for (const char *text; sink->text && (text = completion_take_text(&held->result, &bytes));)
            if (!hand_out_text(sink, text, bytes, error))
                return false;
        if (!held->result.finish)
            break;
        if (!format_row(self, held, error) || !hand_out_line(sink, &self->line, error))
            return false;
        release(held);
    }
    return true;
}

// ---- Taking prompts in

// Makes room for the next row, and gives its result. NULL on failure.
static completion *hold_next(batch_job *self, osp_error *error) {
    held_row *held;
    do
        held = &self->held[self->next_held++ % self->held_count];
    while (held->is_used && !held->result.finish);
    if (held->is_used && !park(self, held, error))
        return NULL;
    held->is_used = true;
    held->row = self->admitted++;
    *place_of(self, held->row) = held - self->held;
    return &held->result;
}

static bool admit(batch_job *self, osp_error *error) {
    const generation *job = self->job;
    const int64_t index = self->admitted;
    completion *result = hold_next(self, error);
    prompt_head head;
    if (!result || !prompts_read_head(job->prompts, index, &head, error))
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
    row->most_tokens = min64(sampling_most_new_tokens(&row->rules.sampling, head.tokens),
                             max64(context_of(job) - head.tokens, 1));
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
    const int64_t ahead = self->job->has_no_disk ? self->held_count : self->place_count;
    return scheduler_free_slots(self->scheduler) &&
           self->admitted < min64(self->job->prompts->count, self->emitted + ahead);
}

// ---- The job

// Prompts take a time of their own, so the pace counts from the first new token. Text that streams
// shows its pace itself.
static void look_ahead(batch_job *self, int64_t new_tokens) {
    const generation *job = self->job;
    if (self->emitted || !new_tokens || job->sink->text)
        return;
    int64_t left = (job->prompts->count - self->admitted) * most_new_tokens(job);
    for (const running_row *row = self->running; row < self->running + self->slots; row++)
        left += row->result ? row->most_tokens - row->result->count : 0;
    outlook_update(&self->outlook, scheduler_now(self->scheduler), new_tokens, left,
                   job->setup.observer);
}

static bool run(batch_job *self, const generation_counts *counts, osp_error *error) {
    const generation *job = self->job;
    const int64_t earlier_tokens = counts->new_tokens;
    while (self->emitted < job->prompts->count) {
        while (may_admit(self))
            if (!admit(self, error))
                return false;
        if (!scheduler_step(self->scheduler, error))
            return false;
        free_rules(self, false);
        if (!emit(self, error))
            return false;
        look_ahead(self, counts->new_tokens - earlier_tokens);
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
    for (int64_t i = 0; i < self.held_count; i++)
        completion_free(&self.held[i].result);
    free_rules(&self, true);
    buffer_free(&self.line);
    arena_unmap(&self.memory);
    return done && check_all_were_run(job, error);
}
