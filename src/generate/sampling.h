// Choosing the next token, as transformers' logits processors would.
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

typedef struct {
    int64_t max_new_tokens;
    int64_t min_new_tokens; // until then no EOS id can be chosen
    double temperature;     // 0: greedy, and then top_k and top_p do nothing
    int64_t top_k;          // 0: all
    double top_p, repetition_penalty;
    bool ignore_eos; // an EOS id is a token like any other
    int eos_count;
    int32_t eos_ids[EOS_ID_LIMIT];
} sampling;

// Whether this token ends its row.
bool sampling_ends_row(const sampling *self, int32_t token);

typedef struct {
    const float *logits; // in host memory
    int64_t vocabulary;
    const int32_t *ids; // the prompt and the new tokens; only read under a repetition penalty
    int64_t id_count, new_tokens;
    uint64_t key; // all the randomness: derive it from the seed, the row and the position
} sampling_row;

typedef struct {
    int32_t token;
    float logprob; // under the logits as given
} sampled_token;

int64_t sampling_scratch_bytes(int64_t vocabulary);

// Allocates nothing, so threads may each take a row, with a scratch of their own (aligned to 8).
// Fails if a logit is NaN or +infinity, or if no token can be chosen.
bool sampling_choose(const sampling *self, const sampling_row *row, void *scratch,
                     sampled_token *choice, osp_error *error);
