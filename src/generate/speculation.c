// Speculative decoding: the draft tokens that the next pass checks, and how many of them pay.
//
// A pass checks them by choosing each token as it would have anyway, with the same random key. So
// they change the speed and never the output, greedy or sampled.
#include "comm/comm.h"
#include "generate/prompt_lookup.h"
#include "generate/scheduler_state.h"
#include "sizing/sizing.h"

// The acceptance rates to expect before any token has been tried.
#define LOOKUP_PRIOR 0.25
#define DRAFT_MODEL_PRIOR 0.7
#define MEMORY 0.9 // the weight of the record so far, against one new token

void acceptance_add(acceptance *self, bool accepted) {
    self->accepted = MEMORY * self->accepted + accepted;
    self->tried = MEMORY * self->tried + 1;
}

// `cost` is what one more draft token takes of a pass, in new tokens forgone.
static int32_t tokens_that_pay(const acceptance *self, double prior, double cost, int32_t limit) {
    double rate = (self->accepted + prior) / (self->tried + 1), chance = rate;
    int32_t count = 0;
    for (; count < limit && chance > cost; count++)
        chance *= rate;
    return count;
}

// No draft goes past the row's end, or to where the rotary frequencies change.
static int32_t room_to_draft(const sequence_slot *row, const kv_cache *cache, int64_t limit) {
    limit = min64(limit, row->most_known - row->known - 1);
    if (row->known <= cache->long_after)
        limit = min64(limit, cache->long_after - row->known);
    return (int32_t)limit;
}

// A lookup costs nothing, so the record is kept even while none of its tokens is run.
static int32_t draft_by_lookup(sequence_slot *row, double cost, int32_t limit) {
    int32_t found = limit > 0 ? prompt_lookup(row->ids, row->known, limit) : 0;
    row->looked_up = found ? row->ids[row->known] : -1;
    return row->drafted = tokens_that_pay(&row->record, LOOKUP_PRIOR, cost, found);
}

// ---- A draft model

static int32_t order_draft(scheduler *self, sequence_slot *row, double cost, int32_t limit) {
    const cached_model draft = self->setup.draft;
    limit = room_to_draft(row, draft.cache, min64(limit, draft.model->shape.context - row->known));
    row->to_draft = tokens_that_pay(&row->record, DRAFT_MODEL_PRIOR, cost, limit);
    const kv_text text = {row->ids, row->known, row->to_draft, row->known - 1};
    const int32_t pages = draft.cache->serves && row->to_draft
                              ? kv_cache_missing_pages(draft.cache, &row->draft_cached, text)
                              : 0;
    if (pages > self->spare_draft_pages)
        return row->to_draft = 0;
    self->spare_draft_pages -= pages;
    if (!row->to_draft) // the record fades, so that the draft model gets another chance
        row->record = (acceptance){MEMORY * row->record.accepted, MEMORY * row->record.tried};
    return row->to_draft;
}

// The tokens that the draft model has yet to see of each row that wants another draft token.
static int64_t fill_draft_pass(scheduler *self) {
    int64_t count = 0, room = self->setup.draft.model->geometry.chunk_tokens;
    for (int64_t i = 0; i < self->active_count && room; i++) {
        sequence_slot *row = self->active[i];
        if (row->drafted >= row->to_draft)
            continue;
        sequence next =
            kv_cache_next(self->setup.draft.cache, &row->draft_cached, text_of(row), room);
        next.wanted = row->draft_cached.tokens == row->known + row->drafted;
        room -= next.count;
        self->sequences[count] = next;
        self->sequence_slots[count++] = row;
    }
    return count;
}

// The draft chooses with the model's random keys, so the two tend to agree even when sampling.
static void take_draft_token(scheduler *self, sequence_slot *row, int64_t logit_row) {
    model *draft = self->setup.draft.model;
    int64_t vocabulary = min64(draft->shape.vocabulary, self->setup.target.model->shape.vocabulary);
    sampled_token choice;
    const sampling_row next =
        sampling_after(row, row->known + row->drafted, model_logits(draft, logit_row), vocabulary);
    if (!sampling_choose(row->wanted.sampling, &next, self->sampling_scratch, &choice,
                         &(osp_error){0})) {
        row->draftable = false; // its logits are not finite
        row->to_draft = 0;
        return;
    }
    row->ids[row->known + row->drafted++] = choice.token;
    if (row->drafted == row->to_draft || sampling_ends_row(row->wanted.sampling, choice.token))
        row->to_draft = 0;
}

static bool run_draft_model(scheduler *self, osp_error *error) {
    const scheduler_setup *setup = &self->setup;
    for (int64_t count; (count = fill_draft_pass(self));) {
        double start = setup->clock();
        int64_t logit_row = 0, tokens = 0;
        if (!kv_cache_run(setup->draft.cache, self->sequences, count, setup->observer, error))
            return false;
        for (int64_t i = 0; i < count; tokens += self->sequences[i++].count)
            if (self->sequences[i].wanted)
                take_draft_token(self, self->sequence_slots[i], logit_row++);
        if (tokens == count)
            self->draft_seconds = setup->clock() - start;
    }
    self->draft_seconds *= 0.97; // so that one slow pass does not rule the draft out for good
    return true;
}

// ---- A pass

// The costs of a draft token: for the model to check it, and for a draft model to make it.
enum { TO_CHECK, TO_MAKE, COSTS };

// One more token slows a pass by its compute time and by the experts that only it uses. In that
// time every row would have made progress. Ranks that share a pass must draft the same tokens,
// whatever their clocks, threads and caches, so they go by their mean.
static bool find_costs(const scheduler *self, int64_t decoding, double costs[COSTS],
                       osp_error *error) {
    const model *target = self->setup.target.model;
    comm *ranks = model_is_in_lockstep(target) ? target->comm : NULL;
    costs[TO_CHECK] = (double)decoding * (model_draft_token_seconds(target) / self->decode_seconds +
                                          model_token_growth(target, max64(decoding, 1)));
    costs[TO_MAKE] = self->draft_seconds / self->decode_seconds;
    if (!comm_sum(ranks, "pricing draft tokens", costs, COSTS, error))
        return false;
    costs[TO_CHECK] /= comm_ranks(ranks);
    costs[TO_MAKE] /= comm_ranks(ranks);
    return true;
}

bool speculate(scheduler *self, osp_error *error) {
    const cached_model target = self->setup.target;
    if (!self->setup.speculates)
        return true;
    int64_t decoding = 0;
    for (int64_t i = 0; i < self->active_count; i++)
        decoding += is_decoding(self->active[i]);
    double costs[COSTS];
    if (!find_costs(self, decoding, costs, error))
        return false;
    int64_t spare_logits = model_logit_rows(target.model) - self->slot_count;
    self->spare_draft_pages =
        self->setup.draft.model ? self->setup.draft.cache->pages.free_count : 0;
    for (int64_t i = 0; decoding; i++) {
        sequence_slot *row = self->active[i];
        if (!is_decoding(row))
            continue;
        int64_t share = min64(DRAFT_LIMIT, divide_up(spare_logits, decoding--));
        int32_t limit = room_to_draft(row, target.cache, share);
        spare_logits -= self->setup.draft.model && row->draftable
                            ? order_draft(self, row, costs[TO_CHECK] + costs[TO_MAKE], limit)
                            : draft_by_lookup(row, costs[TO_CHECK], limit);
    }
    return !self->setup.draft.model || run_draft_model(self, error);
}
