// Choosing the guesses that the next pass checks: from each row's own text, or by a draft model.
#include "base/sizes.h"
#include "generate/scheduler.h"

// How often a guess is expected to be right before any has been tried.
#define HOPE_OF_TEXT 0.25
#define HOPE_OF_DRAFT 0.7

// No guess goes past the row's end, or to where the rotary frequencies change.
static int32_t room_to_guess(const seat *row, const kv_cache *cache, int64_t limit) {
    limit = min64(limit, row->most_known - row->known - 1);
    if (row->known <= cache->long_after)
        limit = min64(limit, cache->long_after - row->known);
    return (int32_t)limit;
}

// Text guesses cost nothing to make, so the record is kept even while none is run.
static int32_t guess_by_text(seat *row, double cost, int32_t limit) {
    int32_t found = limit > 0 ? guess_from_text(row->ids, row->known, limit) : 0;
    row->text_guess = found ? row->ids[row->known] : -1;
    return row->guessed = guesses_that_pay(&row->record, HOPE_OF_TEXT, cost, found);
}

static int32_t order_draft(scheduler *self, seat *row, double cost, int32_t limit) {
    const generation *job = self->job;
    limit =
        room_to_guess(row, job->draft_cache, min64(limit, job->draft->shape.context - row->known));
    cost += self->draft_seconds / self->decode_seconds;
    row->to_draft = guesses_that_pay(&row->record, HOPE_OF_DRAFT, cost, limit);
    if (!row->to_draft)
        guess_record_fade(&row->record);
    return row->to_draft;
}

// The tokens that the draft model has yet to see of each row that wants another guess.
static int64_t fill_draft_pass(scheduler *self) {
    int64_t count = 0, room = self->job->draft->geometry.chunk_tokens;
    for (seat *row = self->seats; row < self->seats + self->seat_count && room; row++) {
        if (row->guessed >= row->to_draft)
            continue;
        sequence next = kv_cache_next(self->job->draft_cache, &row->drafted, row->ids, row->known,
                                      row->guessed, room);
        next.wanted = row->drafted.tokens == row->known + row->guessed;
        room -= next.count;
        self->sequences[count] = next;
        self->sequence_seats[count++] = row;
    }
    return count;
}

// The draft chooses with the model's random keys, so the two tend to agree even when sampling.
static void take_draft_guess(scheduler *self, seat *row, int64_t logit_row) {
    const generation *job = self->job;
    int64_t vocabulary = min64(job->draft->shape.vocabulary, self->model->shape.vocabulary);
    sampled_token choice;
    model_logits(job->draft, logit_row, self->logits);
    if (!choose_after(self, row, row->known + row->guessed, vocabulary, &choice, &(osp_error){0})) {
        row->draftable = false; // its logits are not finite
        row->to_draft = 0;
        return;
    }
    row->ids[row->known + row->guessed++] = choice.token;
    if (row->guessed == row->to_draft || sampling_ends_row(&job->sampling, choice.token))
        row->to_draft = 0;
}

static bool run_draft(scheduler *self, osp_error *error) {
    const generation *job = self->job;
    for (int64_t count; (count = fill_draft_pass(self));) {
        double start = monotonic_seconds();
        int64_t logit_row = 0, tokens = 0;
        if (!kv_cache_run(job->draft_cache, job->draft, self->sequences, count, job->observer,
                          error))
            return false;
        for (int64_t i = 0; i < count; tokens += self->sequences[i++].count)
            if (self->sequences[i].wanted)
                take_draft_guess(self, self->sequence_seats[i], logit_row++);
        if (tokens == count)
            self->draft_seconds = monotonic_seconds() - start;
    }
    self->draft_seconds *= 0.97; // so that one slow pass does not rule the draft out for good
    return true;
}

// Ranks that share a pass must make the same guesses, whatever their clocks say.
static bool agree_on_seconds(scheduler *self, osp_error *error) {
    comm *ranks = self->job->guess && model_is_in_step(self->model) ? self->model->comm : NULL;
    double seconds[] = {self->decode_seconds, self->draft_seconds};
    if (!comm_sum(ranks, "timing passes", seconds, COUNT_OF(seconds), error))
        return false;
    self->decode_seconds = seconds[0] / comm_ranks(ranks);
    self->draft_seconds = seconds[1] / comm_ranks(ranks);
    return true;
}

bool speculate(scheduler *self, osp_error *error) {
    int64_t decoding = 0;
    if (!agree_on_seconds(self, error))
        return false;
    for (int64_t i = 0; self->job->guess && i < self->seat_count; i++)
        decoding += is_decoding(&self->seats[i]);
    // One more token slows a pass by its compute time, in which every row would have made progress.
    double cost = (double)decoding * model_token_seconds(self->model) / self->decode_seconds;
    int64_t spare_logits = model_logit_rows(self->model) - self->seat_count;
    for (seat *row = self->seats; decoding; row++) {
        if (!is_decoding(row))
            continue;
        int64_t share = min64(GUESS_LIMIT, divide_up(spare_logits, decoding--));
        int32_t limit = room_to_guess(row, self->cache, share);
        spare_logits -=
            row->draftable ? order_draft(self, row, cost, limit) : guess_by_text(row, cost, limit);
    }
    return !self->job->draft || run_draft(self, error);
}
