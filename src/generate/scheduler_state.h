// What scheduler.c, filling.c and speculation.c share.
#pragma once

#include "base/random.h"
#include "generate/scheduler.h"

// A running estimate of how often a draft token is accepted, given that those before it were.
typedef struct {
    double accepted, tried;
} acceptance;

// A request's place in the batch.
typedef struct {
    generation_request wanted;
    int32_t *ids;           // the prompt, the new tokens, and then draft tokens
    int32_t known, drafted; // so many of the first two together, and of the last
    int32_t most_known;     // at which the row ends
    kv_row cached;
    bool has_begun;
    int64_t logit_row;    // its first, in the pass in hand
    sampled_token chosen; // from those, if `has_chosen`
    bool has_chosen;

    acceptance record;
    int32_t looked_up; // prompt lookup's next token, whether or not it is run; or -1
    int32_t to_draft;  // tokens that the draft model is to make
    bool draftable;    // the draft model knows all of its tokens
    kv_row draft_cached;
} sequence_slot;

struct scheduler {
    scheduler_setup setup;
    generation_counts *counts;
    arena memory;

    sequence_slot *slots; // one that is free has no result
    int64_t slot_count;
    sequence_slot **active; // oldest first
    int64_t active_count;
    int64_t running_count; // the first so many of them; the others wait for pages

    sequence *sequences; // of the pass in hand
    sequence_slot **sequence_slots;
    int64_t sequence_count, decoding_count, room_tokens;
    int64_t spare_logits;      // rows of them, beyond one for each running request
    int64_t spare_draft_pages; // of the draft model's cache
    // Of a recent pass without prompts: the model's, and the draft model's.
    double decode_seconds, draft_seconds;

    void *sampling_scratch;
    buffer text; // of a row's last tokens, to look for stop strings in
};

static inline bool is_decoding(const sequence_slot *row) {
    return row->cached.tokens == row->known - 1 && row->wanted.result->count;
}

static inline bool is_scoring(const sequence_slot *row) {
    return row->wanted.echo && row->wanted.echo->count < row->wanted.id_count - 1;
}

static inline kv_text text_of(const sequence_slot *row) {
    return (kv_text){row->ids, row->known, row->drafted,
                     is_scoring(row) ? (int32_t)row->wanted.echo->count : row->known - 1};
}

static inline void release_caches(scheduler *self, sequence_slot *row) {
    kv_cache_release(self->setup.target.cache, &row->cached);
    if (self->setup.draft.model)
        kv_cache_release(self->setup.draft.cache, &row->draft_cached);
}

// To choose, among the first `vocabulary` ids, the token that follows the row's first `length`.
static inline sampling_row sampling_after(const sequence_slot *row, int32_t length,
                                          const float *logits, int64_t vocabulary) {
    return (sampling_row){.logits = logits,
                          .vocabulary = vocabulary,
                          .ids = row->ids,
                          .id_count = length,
                          .new_tokens = length - row->wanted.id_count,
                          .key = random_derive(row->wanted.random_key, (uint64_t)length),
                          .constraint =
                              length == row->known ? row->wanted.result->constraint : NULL};
}

// ---- filling.c

// Before the tokens are drafted.
void choose_running_rows(scheduler *self);
void fill_pass(scheduler *self);

// ---- speculation.c

// Puts as many draft tokens as pay after the known tokens of each decoding row.
bool speculate(scheduler *self, osp_error *error);
void acceptance_add(acceptance *self, bool accepted);
