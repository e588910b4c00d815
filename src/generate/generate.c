#include "base/random.h"
#include "base/sizes.h"
#include "generate/scheduler.h"

// Rows come out in order, so finished ones wait for a slow one: this many for each in flight.
enum { WAITING_PER_SEAT = 8 };

static int64_t most_new_tokens(const generation *job, const architecture *shape) {
    return min64(job->sampling.max_new_tokens, shape->context);
}

static void carve_seat(seat *self, arena *memory, int64_t longest) {
    self->ids = ARENA_ARRAY(memory, int32_t, longest + 1);
    self->cached.pages = ARENA_ARRAY(memory, int32_t, divide_up(longest, PAGE_TOKENS));
    self->drafted.pages = ARENA_ARRAY(memory, int32_t, divide_up(longest, PAGE_TOKENS));
}

static void carve(scheduler *self, const architecture *shape, int64_t longest) {
    arena *memory = &self->memory;
    memory->used_bytes = 0;
    self->result_count = min64(self->seat_count * WAITING_PER_SEAT, self->job->prompts->count);
    const model *draft = self->job->draft;
    self->logits =
        ARENA_ARRAY(memory, float, max64(shape->vocabulary, draft ? draft->shape.vocabulary : 0));
    self->sampling_scratch = ARENA_ARRAY(memory, char, sampling_scratch_bytes(shape->vocabulary));
    self->sequences = ARENA_ARRAY(memory, sequence, self->seat_count);
    self->sequence_seats = ARENA_ARRAY(memory, seat *, self->seat_count);
    self->seats = ARENA_ARRAY(memory, seat, self->seat_count);
    self->results = ARENA_ARRAY(memory, completion, self->result_count);
    for (int64_t i = 0; i < self->seat_count; i++)
        carve_seat(self->seats ? &self->seats[i] : &(seat){0}, memory, longest);
    for (int64_t i = 0; i < self->result_count; i++) {
        sampled_token *tokens =
            ARENA_ARRAY(memory, sampled_token, most_new_tokens(self->job, shape));
        if (self->results)
            self->results[i].tokens = tokens;
    }
}

workload generation_workload(const generation *job, const architecture *shape) {
    const prompts *all = job->prompts;
    int64_t new_tokens = most_new_tokens(job, shape);
    int64_t longest = max64(min64(all->longest + new_tokens, shape->context), 1);
    if (job->sampling.max_length)
        longest = min64(longest, job->sampling.max_length);
    scheduler none = {.job = job}, one = {.job = job, .seat_count = 1};
    carve(&none, shape, longest);
    carve(&one, shape, longest);
    int64_t text_bytes = new_tokens * COMPLETION_BYTES_PER_TOKEN;
    return (workload){.kind = JOB_GENERATE,
                      .rows = max64(all->count, 1),
                      .tokens = min64(all->tokens, all->count * longest),
                      .longest = longest,
                      .steps = new_tokens,
                      .guesses = job->guess ? GUESS_LIMIT : 0,
                      .other_bytes = none.memory.used_bytes + SPOOL_MEMORY_BYTES +
                                     2 * (all->longest_bytes + text_bytes),
                      .other_bytes_per_prompt = one.memory.used_bytes - none.memory.used_bytes +
                                                one.result_count * text_bytes / 4 +
                                                kv_cache_bytes(divide_up(longest, PAGE_TOKENS))};
}

// ---- Filling a pass

static void add_sequence(scheduler *self, seat *row) {
    sequence next = kv_cache_next(self->cache, &row->cached, row->ids, row->known, row->guessed,
                                  self->room_tokens);
    self->sequences[self->sequence_count] = next;
    self->sequence_seats[self->sequence_count++] = row;
    self->room_tokens -= next.count;
    self->counts->guesses += row->guessed;
}

static bool fills_max_length(const generation *job, int64_t prompt_tokens) {
    return sampling_most_new_tokens(&job->sampling, prompt_tokens) < 1;
}

static void describe_max_length(const generation *job, int64_t prompt_tokens, osp_error *problem) {
    error_set(problem, OSP_ERROR_INPUT,
              "a prompt has %lld tokens, and the model's max_length ends a row at %lld; give "
              "--max-new-tokens",
              (long long)prompt_tokens, (long long)job->sampling.max_length);
}

static void describe_refusal(const scheduler *self, prompt_head head, osp_error *problem) {
    if (head.tokens > self->model->shape.context)
        error_set(problem, OSP_ERROR_INPUT,
                  "the prompt has %lld tokens, and the model's context holds %lld",
                  (long long)head.tokens, (long long)self->model->shape.context);
    else
        describe_max_length(self->job, head.tokens, problem);
    error_prefix(problem, "%s:%lld", self->job->source, (long long)head.line);
}

static bool admit(scheduler *self, seat *row, osp_error *error) {
    const generation *job = self->job;
    int64_t index = self->admitted++, context = self->model->shape.context;
    completion *result = &self->results[index % self->result_count];
    prompt_head head;
    if (!prompts_read_head(job->prompts, index, &head, error))
        return false;
    if (head.tokens > context || fills_max_length(job, head.tokens)) {
        result->finish = FINISH_ERROR;
        return true;
    }
    if (!prompts_read_ids(job->prompts, index, row->ids, head.tokens, error))
        return false;
    int64_t most_new = sampling_most_new_tokens(&job->sampling, head.tokens);
    // The last new token is never run, so it needs no position.
    *row = (seat){.result = result,
                  .ids = row->ids,
                  .known = (int32_t)head.tokens,
                  .most_known =
                      (int32_t)min64(head.tokens + most_new, max64(context, head.tokens + 1)),
                  .text_guess = -1,
                  .random_key = random_derive(job->seed, head.random_key),
                  .cached = row->cached,
                  .drafted = row->drafted,
                  .draftable = job->draft && row - self->seats < job->draft->geometry.batch};
    for (int32_t i = 0; job->draft && row->draftable && i < row->known; i++)
        row->draftable = row->ids[i] < job->draft->shape.vocabulary;
    if (job->tokenizer)
        result->decoder = token_decoder_begin(job->tokenizer, row->ids, head.tokens, true);
    self->counts->prompt_tokens += head.tokens;
    return true;
}

static bool may_admit(const scheduler *self) {
    return self->room_tokens &&
           self->admitted < min64(self->job->prompts->count, self->emitted + self->result_count);
}

static bool is_in_pass(const seat *row) {
    return row->cached.tokens >= row->known;
}

static bool fill_pass(scheduler *self, osp_error *error) {
    self->sequence_count = 0;
    if (!speculate(self, error))
        return false;
    self->room_tokens = self->model->geometry.chunk_tokens;
    for (seat *row = self->seats; row < self->seats + self->seat_count; row++)
        if (is_decoding(row))
            add_sequence(self, row);
    self->decoding_count = self->sequence_count;
    for (seat *row = self->seats; row < self->seats + self->seat_count; row++)
        if (row->result && !is_in_pass(row) && self->room_tokens)
            add_sequence(self, row);
    for (seat *row = self->seats; row < self->seats + self->seat_count; row++) {
        if (row->result)
            continue;
        while (!row->result && may_admit(self))
            if (!admit(self, row, error))
                return false;
        if (row->result)
            add_sequence(self, row);
    }
    return true;
}

// ---- Taking its tokens

bool choose_after(scheduler *self, const seat *row, int32_t length, int64_t vocabulary,
                  sampled_token *choice, osp_error *error) {
    sampling_row choosing = {.logits = self->logits,
                             .vocabulary = vocabulary,
                             .ids = row->ids,
                             .id_count = length,
                             .new_tokens = row->result->count + length - row->known,
                             .key = random_derive(row->random_key, (uint64_t)length)};
    return sampling_choose(&self->job->sampling, &choosing, self->sampling_scratch, choice, error);
}

static bool choose_token(scheduler *self, seat *row, int64_t logit_row, osp_error *error) {
    const generation *job = self->job;
    completion *result = row->result;
    sampled_token choice;
    model_logits(self->model, logit_row, self->logits);
    if (!choose_after(self, row, row->known, self->model->shape.vocabulary, &choice, error))
        return false;
    row->draftable = row->draftable && choice.token < job->draft->shape.vocabulary;
    row->ids[row->known++] = choice.token;
    self->counts->new_tokens++;
    bool ends = sampling_ends_row(&job->sampling, choice.token);
    if (job->sampling.stop_strings && !ends) {
        ends = stop_text_ends_row(&self->stops, job->tokenizer, row->ids, row->known, &self->line);
        if (!buffer_check(&self->line, error))
            return false;
    }
    completion_add(result, choice, job->tokenizer, &self->stops);
    if (ends || row->known == row->most_known)
        completion_finish(result, ends ? FINISH_STOP : FINISH_LENGTH, job->tokenizer);
    return true;
}

static void vacate(scheduler *self, seat *row) {
    kv_cache_release(self->cache, &row->cached);
    if (self->job->draft)
        kv_cache_release(self->job->draft_cache, &row->drafted);
    row->result = NULL;
}

// The first logits are those of the last known token. The next are of use if the guess was right.
static bool choose_tokens(scheduler *self, seat *row, int64_t logit_row, int32_t wanted,
                          osp_error *error) {
    for (int32_t i = 0; i < wanted && !row->result->finish; i++) {
        bool was_run = i + 1 < wanted;
        int32_t guessed = was_run ? row->ids[row->known] : i ? -1 : row->text_guess;
        if (!choose_token(self, row, logit_row + i, error))
            return false;
        bool right = guessed == row->ids[row->known - 1];
        if (guessed >= 0)
            guess_record_add(&row->record, right);
        self->counts->right_guesses += was_run && right;
        if (!right)
            break;
    }
    row->guessed = 0;
    row->text_guess = -1;
    kv_cache_trim(self->cache, &row->cached, row->known);
    if (self->job->draft)
        kv_cache_trim(self->job->draft_cache, &row->drafted, row->known);
    if (row->result->finish)
        vacate(self, row);
    return true;
}

static bool run_pass(scheduler *self, double filling_began, osp_error *error) {
    generation_counts *counts = self->counts;
    int64_t tokens_before = counts->new_tokens;
    double start = monotonic_seconds();
    if (!kv_cache_run(self->cache, self->model, self->sequences, self->sequence_count,
                      self->job->observer, error))
        return false;
    int64_t logit_row = 0;
    for (int64_t i = 0; i < self->sequence_count; logit_row += self->sequences[i++].wanted)
        if (!choose_tokens(self, self->sequence_seats[i], logit_row, self->sequences[i].wanted,
                           error))
            return false;
    counts->passes++;
    counts->run_tokens += self->model->geometry.chunk_tokens - self->room_tokens;
    if (self->decoding_count == self->sequence_count) {
        self->decode_seconds = monotonic_seconds() - start;
        counts->decode_passes++;
        counts->decode_tokens += counts->new_tokens - tokens_before;
        counts->decode_seconds += monotonic_seconds() - filling_began;
    }
    return true;
}

// ---- Handing rows out

static bool emit_row(scheduler *self, completion *result, osp_error *error) {
    const generation *job = self->job;
    osp_error problem = {0};
    if (result->finish == FINISH_ERROR) {
        prompt_head head;
        if (!prompts_read_head(job->prompts, self->emitted, &head, error))
            return false;
        describe_refusal(self, head, &problem);
    }
    if (!job->sink->row)
        return true;
    return prompts_read_fields(job->prompts, self->emitted, &self->line, error) &&
           completion_format(result, problem.status ? problem.message : NULL, &self->line, error) &&
           (job->sink->row(job->sink->context, self->line.data) || stopped_on_request(error));
}

static bool emit(scheduler *self, osp_error *error) {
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

static bool run(scheduler *self, osp_error *error) {
    const generation *job = self->job;
    while (self->emitted < job->prompts->count) {
        double start = monotonic_seconds();
        if (!fill_pass(self, error)) {
            kv_cache_forget(self->cache, self->sequences, self->sequence_count);
            return false;
        }
        if ((self->sequence_count && !run_pass(self, start, error)) || !emit(self, error))
            return false;
        notify_progress(job->observer,
                        (osp_progress){"generating", "rows", self->emitted, job->prompts->count,
                                       self->counts->new_tokens});
    }
    return true;
}

static bool gather_stops(const generation *job, stop_strings *stops, osp_error *error) {
    json_object *listed = job->sampling.stop_strings;
    *stops = listed ? (stop_strings){.count = (int)sampling_list_count(listed)} : *job->stops;
    for (int i = 0; listed && i < stops->count; i++)
        snprintf(stops->strings[i], STOP_STRING_BYTES, "%s",
                 json_object_get_string(sampling_list_item(listed, i)));
    return !listed || job->tokenizer ||
           FAIL(error, OSP_ERROR_INPUT,
                "the model's stop_strings need a tokenizer, and it has none; give --tokenizer, or "
                "--ignore-generation-keys stop_strings");
}

bool generate(model *placed, kv_cache *cache, const generation *job, generation_counts *counts,
              osp_error *error) {
    scheduler self = {.model = placed,
                      .cache = cache,
                      .job = job,
                      .counts = counts,
                      .seat_count = min64(placed->geometry.batch, job->prompts->count),
                      .decode_seconds = model_token_seconds(placed)};
    carve(&self, &placed->shape, placed->job.longest);
    if (!gather_stops(job, &self.stops, error) ||
        !arena_map(&self.memory, self.memory.used_bytes, error))
        return false;
    carve(&self, &placed->shape, placed->job.longest);
    bool done = run(&self, error);
    for (int64_t i = 0; i < self.seat_count; i++)
        vacate(&self, &self.seats[i]);
    for (int64_t i = 0; i < self.result_count; i++)
        buffer_free(&self.results[i].text);
    buffer_free(&self.line);
    arena_unmap(&self.memory);
    if (!done)
        return false;
    if (!job->prompts->too_long) {
        if (!fills_max_length(job, job->prompts->longest))
            return true;
        describe_max_length(job, job->prompts->longest, error);
        return false;
    }
    describe_refusal(&self, job->prompts->first_too_long, error);
    if (job->prompts->too_long > 1)
        error_prefix(error, "%lld prompts are too long; the first",
                     (long long)job->prompts->too_long);
    return false;
}
