// The state of one call of generate.
#pragma once

#include "generate/generate.h"
#include "generate/guess.h"

// A place in the batch.
typedef struct {
    completion *result; // NULL while free
    int32_t *ids;       // the prompt, the new tokens, and then guesses
    int32_t known, guessed, most_known;
    uint64_t random_key;
    kv_row cached;

    guess_record record;
    int32_t text_guess; // at the next token, whether or not it is run; or -1
    int32_t to_draft;   // guesses that the draft model is to make
    bool draftable;     // the draft model knows all of its tokens
    kv_row drafted;     // in the draft model's cache
} seat;

typedef struct {
    model *model;
    kv_cache *cache;
    const generation *job;
    generation_counts *counts;
    arena memory;

    seat *seats;
    int64_t seat_count;
    completion *results; // a ring, by row
    int64_t result_count;
    int64_t admitted, emitted;

    sequence *sequences; // of the pass in hand
    seat **sequence_seats;
    int64_t sequence_count, decoding_count, room_tokens;
    // Of a recent pass without prompts: the model's, and the draft model's.
    double decode_seconds, draft_seconds;

    float *logits;
    void *sampling_scratch;
    stop_strings stops; // the job's, or else its model's
    buffer line;
} scheduler;

static inline bool is_decoding(const seat *row) {
    return row->result && row->cached.tokens == row->known - 1 && row->result->count;
}

// ---- generate.c

// From the first `vocabulary` of self->logits, the token that follows the row's first `length`.
bool choose_after(scheduler *self, const seat *row, int32_t length, int64_t vocabulary,
                  sampled_token *choice, osp_error *error);

// ---- speculate.c

// Puts as many guesses as pay after the known tokens of each decoding row.
bool speculate(scheduler *self, osp_error *error);
