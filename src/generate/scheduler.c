#include "backend/cpu/threads.h"
#include "backend/gpu.h"
#include "generate/logits.h"
#include "generate/scheduler_state.h"
#include "sizing/sizing.h"

#include <assert.h>
#include <math.h>

// ---- Lifetime

static scheduler *carve(arena *memory, int64_t slots, int64_t longest, int64_t vocabulary) {
    scheduler counted, *placed = ARENA_ARRAY(memory, scheduler, 1);
    scheduler *self = placed ? placed : &counted;
    self->sampling_scratch = ARENA_ARRAY(memory, char, sampling_scratch_bytes(vocabulary));
    self->sequences = ARENA_ARRAY(memory, sequence, slots);
    self->sequence_slots = ARENA_ARRAY(memory, sequence_slot *, slots);
    self->active = ARENA_ARRAY(memory, sequence_slot *, slots);
    self->slots = ARENA_ARRAY(memory, sequence_slot, slots);
    for (int64_t i = 0; i < slots; i++) {
        sequence_slot *each = placed ? &self->slots[i] : &(sequence_slot){0};
        each->ids = ARENA_ARRAY(memory, int32_t, longest + 1);
        each->cached.pages = ARENA_ARRAY(memory, int32_t, divide_up(longest, PAGE_TOKENS));
        each->draft_cached.pages = ARENA_ARRAY(memory, int32_t, divide_up(longest, PAGE_TOKENS));
    }
    return placed;
}

int64_t scheduler_bytes(int64_t slots, int64_t longest, int64_t vocabulary) {
    arena counter = {0};
    carve(&counter, slots, longest, vocabulary);
    return counter.used_bytes;
}

scheduler *scheduler_open(const scheduler_setup *setup, int64_t slots, generation_counts *counts,
                          osp_error *error) {
    const model *target = setup->target.model, *draft = setup->draft.model;
    int64_t vocabulary = max64(target->shape.vocabulary, draft ? draft->shape.vocabulary : 0);
    arena memory = {0};
    assert(slots <= target->geometry.batch);
    if (!arena_map(&memory, scheduler_bytes(slots, target->job.longest, vocabulary), error))
        return NULL;
    scheduler *self = carve(&memory, slots, target->job.longest, vocabulary);
    self->setup = *setup;
    self->counts = counts;
    self->memory = memory;
    self->slot_count = slots;
    self->decode_seconds = model_token_seconds(target);
    return self;
}

static void vacate(scheduler *self, sequence_slot *row) {
    release_caches(self, row);
    row->wanted.result = NULL;
    int64_t at = 0;
    while (self->active[at] != row)
        at++;
    for (self->active_count--; at < self->active_count; at++)
        self->active[at] = self->active[at + 1];
}

static void cancel_all(scheduler *self) {
    while (self->active_count)
        vacate(self, self->active[0]);
}

void scheduler_close(scheduler *self) {
    if (!self)
        return;
    arena memory = self->memory;
    cancel_all(self);
    buffer_free(&self->text);
    arena_unmap(&memory);
}

double scheduler_now(const scheduler *self) {
    return self->setup.clock();
}

// ---- Requests

int64_t scheduler_free_slots(const scheduler *self) {
    return self->slot_count - self->active_count;
}

bool scheduler_is_idle(const scheduler *self) {
    return !self->active_count;
}

// The draft model may have been placed for fewer rows, and may know fewer tokens.
static bool is_draftable(const scheduler *self, const sequence_slot *row) {
    const model *draft = self->setup.draft.model;
    bool draftable = draft && row - self->slots < draft->geometry.batch;
    for (int32_t i = 0; draftable && i < row->known; i++)
        draftable = row->ids[i] < draft->shape.vocabulary;
    return draftable;
}

void scheduler_add(scheduler *self, const generation_request *wanted) {
    const model *target = self->setup.target.model;
    const int64_t prompt = wanted->id_count;
    // The last new token is never run, so it needs no position.
    const int64_t context = min64(target->shape.context, target->job.longest);
    int64_t most_known = min64(prompt + sampling_most_new_tokens(wanted->sampling, prompt),
                               max64(context, prompt + 1));
    assert(scheduler_free_slots(self) && (prompt < most_known || wanted->echo) &&
           most_known <= target->job.longest + 1);
    sequence_slot *row = self->slots;
    while (row->wanted.result)
        row++;
    *row = (sequence_slot){.wanted = *wanted,
                           .ids = row->ids,
                           .known = wanted->id_count,
                           .most_known = (int32_t)most_known,
                           .cached = row->cached,
                           .looked_up = -1,
                           .draft_cached = row->draft_cached};
    memcpy(row->ids, wanted->ids, (size_t)prompt * sizeof *row->ids);
    row->draftable = is_draftable(self, row);
    if (self->setup.tokenizer)
        wanted->result->decoder =
            token_decoder_begin(self->setup.tokenizer, row->ids, prompt, true);
    self->counts->prompt_tokens += prompt;
    self->active[self->active_count++] = row;
}

void scheduler_cancel(scheduler *self, const completion *result) {
    for (int64_t i = 0; i < self->active_count; i++)
        if (self->active[i]->wanted.result == result)
            vacate(self, self->active[i]);
}

// ---- Taking its tokens

static sampling_row next_token(const scheduler *self, const sequence_slot *row, int64_t logit_row) {
    const model *target = self->setup.target.model;
    return sampling_after(row, row->known, model_logits(target, logit_row),
                          target->shape.vocabulary);
}

// Constraints share their working memory.
static bool may_choose_early(const scheduler *self, int64_t index) {
    const sequence_slot *row = self->sequence_slots[index];
    return self->sequences[index].wanted && !is_scoring(row) && !row->wanted.result->constraint;
}

// A row that fails here fails again in choose_token, which tells why.
static void choose_early(const void *context, int64_t index, void *scratch) {
    const scheduler *self = context;
    sequence_slot *row = self->sequence_slots[index];
    if (!may_choose_early(self, index))
        return;
    const sampling_row next = next_token(self, row, row->logit_row);
    row->has_chosen =
        sampling_choose(row->wanted.sampling, &next, scratch, &row->chosen, &(osp_error){0});
}

// The threads share the rows' first tokens. Those after draft tokens are left to choose_token.
static void choose_together(scheduler *self) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < self->sequence_count; i++) {
        const sequence_slot *row = self->sequence_slots[i];
        const sampling_row next = next_token(self, row, row->logit_row);
        if (may_choose_early(self, i) && sampling_needs_scratch(row->wanted.sampling, &next))
            bytes = sampling_scratch_bytes(next.vocabulary);
    }
    cpu_run_in_scratch(backend_on_host(self->setup.target.model->device), self->sequence_count,
                       bytes, choose_early, self);
}

static bool choose_token(scheduler *self, sequence_slot *row, int64_t logit_row, osp_error *error) {
    const scheduler_setup *setup = &self->setup;
    const generation_request *wanted = &row->wanted;
    const sampling_row next = next_token(self, row, logit_row);
    sampled_token choice = row->chosen;
    if (!row->has_chosen &&
        !sampling_choose(wanted->sampling, &next, self->sampling_scratch, &choice, error))
        return false;
    row->has_chosen = false;
    row->draftable = row->draftable && choice.token < setup->draft.model->shape.vocabulary;
    row->ids[row->known++] = choice.token;
    self->counts->new_tokens++;
    bool ends = sampling_ends_row(wanted->sampling, choice.token);
    if (wanted->sampling->stop_strings && !ends) {
        ends =
            stop_text_ends_row(wanted->stops, setup->tokenizer, row->ids, row->known, &self->text);
        if (!buffer_check(&self->text, error))
            return false;
    }
    completion_rank(wanted->result, next.logits, next.vocabulary);
    completion_add(wanted->result, choice, setup->tokenizer, wanted->stops);
    ends |= wanted->ends_at_first_call && wanted->result->reply.call_count;
    if (ends || row->known == row->most_known)
        completion_finish(wanted->result, ends ? FINISH_STOP : FINISH_LENGTH, setup->tokenizer);
    return completion_check(wanted->result, error);
}

// From the logits that precede it.
static bool score_token(scheduler *self, sequence_slot *row, int64_t logit_row, osp_error *error) {
    model *target = self->setup.target.model;
    const int64_t vocabulary = target->shape.vocabulary;
    completion *echo = row->wanted.echo;
    const int32_t token = row->ids[echo->count + 1];
    const float *logits = model_logits(target, logit_row);
    if (!isfinite(logits_highest(logits, vocabulary)))
        return FAIL(error, OSP_ERROR_DIVERGED,
                    "the model's logits are not finite: its weights are broken, or overflow the "
                    "compute type");
    const float logprob = sampling_rate(logits, vocabulary, token, NULL, 0);
    completion_rank(echo, logits, vocabulary);
    completion_add(echo, (sampled_token){token, logprob}, NULL, NULL);
    if (!is_scoring(row) && row->known == row->most_known)
        completion_finish(row->wanted.result, FINISH_LENGTH, NULL);
    return completion_check(echo, error);
}

// The first logits are those of the last known token. Each next row of them is of use only if the
// draft token before it is the one that was chosen.
static bool choose_tokens(scheduler *self, sequence_slot *row, int64_t logit_row, int32_t count,
                          osp_error *error) {
    for (int32_t i = 0; i < count && !row->wanted.result->finish; i++) {
        bool was_run = i + 1 < count;
        int32_t expected = was_run ? row->ids[row->known] : i ? -1 : row->looked_up;
        if (!choose_token(self, row, logit_row + i, error))
            return false;
        bool accepted = expected == row->ids[row->known - 1];
        if (expected >= 0)
            acceptance_add(&row->record, accepted);
        self->counts->accepted_tokens += was_run && accepted;
        if (!accepted)
            break;
    }
    return true;
}

static bool take_logits(scheduler *self, sequence_slot *row, int32_t count, osp_error *error) {
    int64_t logit_row = row->logit_row;
    osp_error *cause = row->wanted.failure ? row->wanted.failure : error;
    bool done = true;
    for (; done && count && is_scoring(row); count--)
        done = score_token(self, row, logit_row++, cause);
    done = done && choose_tokens(self, row, logit_row, count, cause);
    if (!done && !row->wanted.failure)
        return false;
    if (!done)
        completion_finish(row->wanted.result, FINISH_ERROR, NULL);
    row->drafted = 0;
    row->looked_up = -1;
    kv_cache_trim(self->setup.target.cache, &row->cached, row->known);
    if (self->setup.draft.model)
        kv_cache_trim(self->setup.draft.cache, &row->draft_cached, row->known);
    if (row->wanted.result->finish)
        vacate(self, row);
    return true;
}

static bool run_pass(scheduler *self, osp_error *error) {
    const scheduler_setup *setup = &self->setup;
    generation_counts *counts = self->counts;
    const int64_t tokens_before = counts->new_tokens;
    const double drafting_began = setup->clock();
    choose_running_rows(self);
    if (!speculate(self, error))
        return false;
    fill_pass(self);
    const double began = setup->clock();
    if (!kv_cache_run(setup->target.cache, self->sequences, self->sequence_count, setup->observer,
                      error))
        return false;
    for (int64_t i = 0, logit_row = 0; i < self->sequence_count; i++) {
        self->sequence_slots[i]->logit_row = logit_row;
        logit_row += self->sequences[i].wanted;
    }
    choose_together(self);
    for (int64_t i = 0; i < self->sequence_count; i++)
        if (!take_logits(self, self->sequence_slots[i], self->sequences[i].wanted, error))
            return false;

    counts->passes++;
    counts->run_tokens += setup->target.model->geometry.chunk_tokens - self->room_tokens;
    if (self->decoding_count == self->sequence_count) {
        const double ended = setup->clock();
        self->decode_seconds = ended - began;
        counts->decode_passes++;
        counts->decode_tokens += counts->new_tokens - tokens_before;
        counts->decode_seconds += ended - drafting_began;
    }
    return true;
}

bool scheduler_step(scheduler *self, osp_error *error) {
    if (scheduler_is_idle(self) || run_pass(self, error))
        return true;
    cancel_all(self);
    return false;
}
