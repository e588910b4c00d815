// Continuous batching. Requests join and leave between passes, each with its own sampling. A pass
// takes a token from every request that is decoding, and fills the rest of its chunk with prompts,
// as filling.c decides. A request's tokens never depend on the others.
#pragma once

#include "generate/kv_cache.h"
#include "generate/output.h"

typedef struct {
    const int32_t *ids; // the prompt, which is copied
    int32_t id_count;
    uint64_t random_key;
    // These three must last until the request has finished or is cancelled.
    const sampling *sampling;
    const stop_strings *stops;
    completion *result;      // empty, with room for the most new tokens
    bool ends_at_first_call; // of a tool

    // These may be NULL, and otherwise last as long.
    osp_error *failure;     // lets it end alone, with FINISH_ERROR, if no token can be chosen
    int32_t *cached_tokens; // gets how many of the prompt's did not have to be computed
    completion *echo;       // gets the prompt's own tokens from the second on, as if chosen
} generation_request;

typedef struct {
    model *model;
    kv_cache *cache;
} cached_model;

typedef double clock_reader(void); // seconds

typedef struct {
    cached_model target;
    bool speculates;
    // What drafts the tokens; without a model, the row's own text does. It is placed for the same
    // workload, or for fewer prompts.
    cached_model draft;
    clock_reader *clock;        // how long passes take decides how many draft tokens pay
    const tokenizer *tokenizer; // may be NULL
    const osp_observer *observer;
    // The most tokens of prompts in a pass that others are waiting for; 0 if only the total counts.
    int64_t prompt_share;
} scheduler_setup;

typedef struct {
    int64_t passes, prompt_tokens, new_tokens, draft_tokens, accepted_tokens;
    int64_t run_tokens; // that went through the model: a shared start counts once
    // Of the passes that held no prompt, with the drafting for them.
    int64_t decode_passes, decode_tokens;
    double decode_seconds;
} generation_counts;

typedef struct scheduler scheduler;

// For so many requests at once, of up to `longest` tokens with their new ones.
int64_t scheduler_bytes(int64_t slots, int64_t longest, int64_t vocabulary);
// The model is placed for at least so many. It adds to `counts` as it goes.
scheduler *scheduler_open(const scheduler_setup *setup, int64_t slots, generation_counts *counts,
                          osp_error *error);
// Cancels what is left.
void scheduler_close(scheduler *self);

double scheduler_now(const scheduler *self); // by its setup's clock
int64_t scheduler_free_slots(const scheduler *self);
bool scheduler_is_idle(const scheduler *self);
// Needs a free slot, and a prompt that fits the context and leaves room for a new token, or has
// an echo. Ranks in lockstep add and cancel the same requests between the same passes.
void scheduler_add(scheduler *self, const generation_request *wanted);
// Names a request by its result, which keeps the tokens so far. One that has finished is gone.
void scheduler_cancel(scheduler *self, const completion *result);
// Runs one pass, unless it is idle. A request whose result has a `finish` then has left. If the
// pass fails or is stopped, all are cancelled.
bool scheduler_step(scheduler *self, osp_error *error);
