// Choosing the next token, as transformers' logits processors would.
#pragma once

#include "base/json.h"
#include "text/schema/constraint.h"

typedef struct {
    int32_t id;
    float bias;
} token_bias;

// The fields are those of transformers' GenerationConfig, and OpenAI's. It owns nothing, and may be
// copied.
typedef struct {
    int64_t max_new_tokens;
    int64_t min_new_tokens;         // until then no EOS id can be chosen
    int64_t max_length, min_length; // the same, with the prompt counted; 0: no bound
    double temperature;             // 0: greedy, and then the next three lines do nothing
    int64_t top_k;                  // 0: all
    double top_p, typical_p;        // 1: all
    double min_p, epsilon_cutoff, eta_cutoff;
    double repetition_penalty;
    double frequency_penalty, presence_penalty; // of new tokens only
    const token_bias *biases;
    int64_t bias_count;
    int64_t no_repeat_ngram_size; // 0: any may repeat
    bool ignore_eos;              // an EOS id is a token like any other
    int eos_count;
    int32_t eos_ids[EOS_ID_LIMIT];

    // Borrowed from the JSON that they were checked in, and NULL if absent or empty. Each is a list
    // or its one item.
    json_object *suppress_tokens, *begin_suppress_tokens; // of ids
    json_object *forced_bos_token_id, *forced_eos_token_id;
    json_object *bad_words_ids; // of lists of ids
    json_object *stop_strings;  // within the limits of stop_text.h
} sampling;

static inline int64_t sampling_list_count(const json_object *list) {
    return json_object_is_type(list, json_type_array) ? (int64_t)json_object_array_length(list)
                                                      : list != NULL;
}

static inline json_object *sampling_list_item(json_object *list, int64_t index) {
    return json_object_is_type(list, json_type_array)
               ? json_object_array_get_idx(list, (size_t)index)
               : list;
}

// Equal for settings that are equal, on any host. The biases are left out.
uint64_t sampling_hash(const sampling *self, uint64_t seed);

// Below 1 if the prompt leaves no room under max_length.
int64_t sampling_most_new_tokens(const sampling *self, int64_t prompt_tokens);
// Whether this token ends its row.
bool sampling_ends_row(const sampling *self, int32_t token);

typedef struct {
    const float *logits; // in host memory
    int64_t vocabulary;
    const int32_t *ids; // the prompt and the new tokens
    int64_t id_count, new_tokens;
    uint64_t key;           // all the randomness: derive it from the seed, the row and the position
    constraint *constraint; // that has taken the new tokens; or NULL
} sampling_row;

typedef struct {
    int32_t token;
    float logprob; // under the logits as given
} sampled_token;

int64_t sampling_scratch_bytes(int64_t vocabulary);
bool sampling_needs_scratch(const sampling *self, const sampling_row *row);

// Allocates nothing, so threads may each take a row without a constraint, with a scratch of their
// own (aligned to 8).
// Fails if a logit is NaN or +infinity, or if no token can be chosen.
bool sampling_choose(const sampling *self, const sampling_row *row, void *scratch,
                     sampled_token *choice, osp_error *error);

// The log-probability of `token`. `top` gets the `top_count` likeliest tokens, best first; of those
// that tie, the lowest id. No logit may be NaN.
float sampling_rate(const float *logits, int64_t vocabulary, int32_t token, sampled_token *top,
                    int64_t top_count);
