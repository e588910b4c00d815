// Continuous batching: every pass takes a token from each row that is decoding, and fills the rest
// of its chunk with new prompts. A finished row makes room at once.
#pragma once

#include "generate/kv_cache.h"
#include "generate/output.h"
#include "generate/prompts.h"

enum { GUESS_LIMIT = 7 };

typedef struct {
    prompts *prompts;
    const char *source; // of the rows, for messages
    sampling sampling;
    const stop_strings *stops;
    uint64_t seed;
    bool guess;
    model *draft; // which guesses, if not NULL; placed for the same workload, or fewer prompts
    kv_cache *draft_cache;
    const tokenizer *tokenizer; // may be NULL
    const osp_sink *sink;
    const osp_observer *observer;
} generation;

// All of the workload but the compute type, the placement wishes and the caller's own memory.
workload generation_workload(const generation *job, const architecture *shape);

typedef struct {
    int64_t passes, prompt_tokens, new_tokens, guesses, right_guesses;
    int64_t run_tokens; // that went through the model: a shared start counts once
    // Of the passes that held no prompt, with the guessing for them.
    int64_t decode_passes, decode_tokens;
    double decode_seconds;
} generation_counts;

// The model is placed for that workload or a larger one. A prompt longer than the context, or that
// leaves no room under max_length, gets a row with an error; the others are finished before the
// call fails.
bool generate(model *placed, kv_cache *cache, const generation *job, generation_counts *counts,
              osp_error *error);
