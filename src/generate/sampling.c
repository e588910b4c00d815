// Top-k, top-p and typical-p each come down to a lowest score that stays. It is found a byte at a
// time, from histograms of the scores' bits, so the vocabulary is never sorted.
#include "generate/sampling.h"

#include "base/number.h"
#include "base/random.h"
#include "base/sizes.h"
#include "generate/logits.h"
#include "generate/penalties.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <xxhash.h>

typedef struct {
    uint32_t order; // rises with the score
    float weight;
} ranked;

// The tokens still in the draw, by rising id.
typedef struct {
    int64_t count;
    int32_t *ids;
    float *scores, *weights;
    ranked *spare;
} entrants;

int64_t sampling_scratch_bytes(int64_t vocabulary) {
    return vocabulary * (int64_t)(sizeof(ranked) + sizeof(int32_t) + 2 * sizeof(float));
}

static entrants carve(void *scratch, int64_t count) {
    ranked *spare = scratch;
    float *scores = (float *)(spare + count);
    return (entrants){count, (int32_t *)(scores + 2 * count), scores, scores + count, spare};
}

// Of ids, of strings, or of lists of them.
static uint64_t hash_list(json_object *list, uint64_t hash) {
    if (json_object_is_type(list, json_type_string))
        return XXH3_64bits_withSeed(json_object_get_string(list),
                                    (size_t)json_object_get_string_len(list), hash);
    if (!json_object_is_type(list, json_type_array))
        return random_derive(hash, list ? (uint64_t)json_object_get_int64(list) : UINT64_MAX);
    for (int64_t i = 0; i < sampling_list_count(list); i++)
        hash = hash_list(sampling_list_item(list, i), hash);
    return random_derive(~hash, (uint64_t)sampling_list_count(list));
}

uint64_t sampling_hash(const sampling *self, uint64_t seed) {
    const double reals[] = {
        self->temperature,     self->top_p,      self->typical_p,          self->min_p,
        self->epsilon_cutoff,  self->eta_cutoff, self->repetition_penalty, self->frequency_penalty,
        self->presence_penalty};
    const int64_t counts[] = {
        self->max_new_tokens, self->min_new_tokens,       self->max_length, self->min_length,
        self->top_k,          self->no_repeat_ngram_size, self->ignore_eos};
    json_object *lists[] = {self->suppress_tokens,     self->begin_suppress_tokens,
                            self->forced_bos_token_id, self->forced_eos_token_id,
                            self->bad_words_ids,       self->stop_strings};
    uint64_t hash = XXH3_64bits_withSeed(reals, sizeof reals, seed);
    hash = XXH3_64bits_withSeed(counts, sizeof counts, hash);
    for (int i = 0; i < COUNT_OF(lists); i++)
        hash = hash_list(lists[i], hash);
    return XXH3_64bits_withSeed(self->eos_ids, (size_t)self->eos_count * sizeof *self->eos_ids,
                                hash);
}

int64_t sampling_most_new_tokens(const sampling *self, int64_t prompt_tokens) {
    return self->max_length ? min64(self->max_new_tokens, self->max_length - prompt_tokens)
                            : self->max_new_tokens;
}

bool sampling_ends_row(const sampling *self, int32_t token) {
    for (int i = 0; i < self->eos_count && !self->ignore_eos; i++)
        if (self->eos_ids[i] == token)
            return true;
    return false;
}

static uint32_t order_of(float score) {
    uint32_t bits = float_bits(score + 0.0f); // the sum turns -0 into +0
    return bits ^ (bits >> 31 ? UINT32_MAX : 0x80000000);
}

static float score_of(uint32_t order) {
    return float_from_bits(order ^ (order >> 31 ? 0x80000000 : UINT32_MAX));
}

// The score at which the weights, added up from the best down, reach `wanted`. Overwrites `items`.
static float find_cut(ranked *items, int64_t count, double wanted) {
    for (int shift = 24; shift >= 0; shift -= 8) {
        double bins[256] = {0};
        for (int64_t i = 0; i < count; i++)
            bins[items[i].order >> shift & 255] += items[i].weight;
        uint32_t bin = 255, lowest = 0;
        while (lowest < 255 && bins[lowest] == 0) // if rounding leaves the sum short, it ends there
            lowest++;
        for (; bin > lowest && (bins[bin] == 0 || bins[bin] < wanted); bin--)
            wanted -= bins[bin];
        int64_t kept = 0;
        for (int64_t i = 0; i < count; i++) {
            items[kept] = items[i];
            kept += (items[i].order >> shift & 255) == bin;
        }
        count = kept;
    }
    return score_of(items[0].order);
}

// Of `top_k` parts, each has a score no lower than the lowest of their highest. Few others reach
// that floor.
static float floor_of_top_k(const entrants *tokens, int64_t top_k) {
    float lowest = INFINITY;
    int64_t part = tokens->count / top_k;
    for (int64_t i = 0; i < top_k; i++)
        lowest = fminf(lowest, logits_highest(tokens->scores + i * part, part));
    return lowest;
}

static void keep_from(entrants *tokens, float lowest, bool first_time) {
    int64_t kept = 0;
    for (int64_t i = 0; i < tokens->count; i++) {
        if (tokens->scores[i] < lowest)
            continue;
        tokens->ids[kept] = first_time ? (int32_t)i : tokens->ids[i];
        tokens->scores[kept++] = tokens->scores[i];
    }
    tokens->count = kept;
}

// All that tie with the k-th stay, as in transformers.
static void keep_top_k(entrants *tokens, int64_t top_k, float lowest) {
    bool cuts = top_k && top_k < tokens->count;
    keep_from(tokens, cuts ? fmaxf(floor_of_top_k(tokens, top_k), lowest) : lowest, true);
    if (!cuts)
        return;
    for (int64_t i = 0; i < tokens->count; i++)
        tokens->spare[i] = (ranked){order_of(tokens->scores[i]), 1};
    keep_from(tokens, find_cut(tokens->spare, tokens->count, (double)top_k), false);
}

// Leaves weight to the fewest tokens that weigh `wanted`; of those that tie at the cut, to the
// lowest ids. Returns what they weigh.
static double keep_top_p(const entrants *tokens, double wanted) {
    for (int64_t i = 0; i < tokens->count; i++)
        tokens->spare[i] = (ranked){order_of(tokens->scores[i]), tokens->weights[i]};
    float cut = find_cut(tokens->spare, tokens->count, wanted);
    double sum = 0;
    for (int64_t i = 0; i < tokens->count; i++)
        if (tokens->scores[i] > cut)
            sum += tokens->weights[i];
    for (int64_t i = 0; i < tokens->count; i++) {
        if (tokens->scores[i] == cut && (sum < wanted || sum == 0))
            sum += tokens->weights[i];
        else if (tokens->scores[i] <= cut)
            tokens->weights[i] = 0;
    }
    return sum;
}

// Takes the weight from tokens that have less than `least`, but not from the heaviest. Returns what
// the others weigh.
static double keep_heavy(const entrants *tokens, double least) {
    least = fmin(least, logits_highest(tokens->weights, tokens->count));
    double sum = 0;
    for (int64_t i = 0; i < tokens->count; i++) {
        if (tokens->weights[i] < least)
            tokens->weights[i] = 0;
        sum += tokens->weights[i];
    }
    return sum;
}

// The expected score of a draw. A token with this score is as surprising as the entropy says.
static double mean_score(const entrants *tokens) {
    double scores = 0, sum = 0;
    for (int64_t i = 0; i < tokens->count; i++) {
        if (tokens->weights[i] > 0)
            scores += (double)tokens->weights[i] * tokens->scores[i];
        sum += tokens->weights[i];
    }
    return scores / sum;
}

static float typicality(float score, double mean) {
    return (float)-fabs(score - mean);
}

// Leaves weight to the tokens nearest the mean score that weigh `wanted`. Returns what they weigh.
static double keep_typical(const entrants *tokens, double wanted) {
    double mean = mean_score(tokens), sum = 0;
    for (int64_t i = 0; i < tokens->count; i++)
        tokens->spare[i] =
            (ranked){order_of(typicality(tokens->scores[i], mean)), tokens->weights[i]};
    float cut = find_cut(tokens->spare, tokens->count, wanted);
    for (int64_t i = 0; i < tokens->count; i++) {
        if (typicality(tokens->scores[i], mean) < cut)
            tokens->weights[i] = 0;
        sum += tokens->weights[i];
    }
    return sum;
}

// In the order of transformers' warpers. The highest score weighs 1.
static int32_t draw(const sampling *self, entrants *tokens, float highest,
                    const sampling_row *row) {
    keep_top_k(tokens, self->top_k, row->constraint ? -FLT_MAX : -INFINITY);
    double sum = logits_weigh(tokens->scores, tokens->count, highest, (float)self->temperature,
                              tokens->weights);
    if (self->top_p < 1)
        sum = keep_top_p(tokens, self->top_p * sum);
    if (self->min_p > 0)
        sum = keep_heavy(tokens, self->min_p);
    if (self->typical_p < 1)
        sum = keep_typical(tokens, self->typical_p * sum);
    if (self->epsilon_cutoff > 0)
        sum = keep_heavy(tokens, self->epsilon_cutoff * sum);
    if (self->eta_cutoff > 0) {
        double typical_weight = exp((mean_score(tokens) - highest) / self->temperature);
        sum = keep_heavy(tokens,
                         fmin(self->eta_cutoff * sum, sqrt(self->eta_cutoff) * typical_weight));
    }
    double left = random_uniform(row->key) * sum;
    for (int64_t i = 0; i < tokens->count; i++)
        if ((left -= tokens->weights[i]) < 0)
            return tokens->ids[i];
    // Rounding left a little over.
    float heaviest = logits_highest(tokens->weights, tokens->count);
    return tokens->ids[logits_find(tokens->weights, heaviest)];
}

// Rules out the tokens that the constraint does, and returns the best score that is left. If the
// penalties leave it nothing, they give way.
static float constrain(const sampling_row *row, const entrants *tokens) {
    uint8_t *allowed = (uint8_t *)tokens->spare;
    constraint_mask(row->constraint, allowed, tokens->count);
    const float best = logits_mask(tokens->scores, allowed, tokens->count, tokens->scores);
    return best > -INFINITY ? best
                            : logits_mask(row->logits, allowed, tokens->count, tokens->scores);
}

static bool is_allowed(const sampling_row *row, int32_t token) {
    return !row->constraint || constraint_allows(row->constraint, token);
}

// Where the highest logit may not do.
static bool choose_by_scores(const sampling *self, const sampling_row *row, void *scratch,
                             int32_t *token, osp_error *error) {
    entrants tokens = carve(scratch, row->vocabulary);
    penalties_apply(self, row, tokens.scores, tokens.weights);
    const float best =
        row->constraint ? constrain(row, &tokens) : logits_highest(tokens.scores, tokens.count);
    if (!isfinite(best))
        return FAIL(error, OSP_ERROR_USAGE, "%s no token to choose after %" PRId64 " tokens",
                    row->constraint ? "the JSON schema and the model's vocabulary leave"
                                    : "the flags and the model's generation config leave",
                    row->id_count);
    *token = (float)self->temperature > 0 ? draw(self, &tokens, best, row)
                                          : (int32_t)logits_find(tokens.scores, best);
    return true;
}

// JSON has no infinity.
static float logprob_of(float logit, float highest, double sum) {
    return fmaxf((float)((double)logit - highest - log(sum)), -FLT_MAX);
}

static bool takes_highest(const sampling *self, const sampling_row *row) {
    return !((float)self->temperature > 0) && !penalties_may_apply(self, row);
}

bool sampling_needs_scratch(const sampling *self, const sampling_row *row) {
    return row->constraint || !takes_highest(self, row);
}

bool sampling_choose(const sampling *self, const sampling_row *row, void *scratch,
                     sampled_token *choice, osp_error *error) {
    float highest = logits_highest(row->logits, row->vocabulary);
    if (!isfinite(highest))
        return FAIL(error, OSP_ERROR_DIVERGED,
                    "the model's logit for token %" PRId64 " is %s: its weights are broken, or "
                    "overflow the compute type",
                    logits_find(row->logits, highest), isnan(highest) ? "NaN" : "infinite");
    const bool is_plain = takes_highest(self, row);
    if (is_plain)
        choice->token = (int32_t)logits_find(row->logits, highest);
    if (!(is_plain && is_allowed(row, choice->token)) &&
        !choose_by_scores(self, row, scratch, &choice->token, error))
        return false;
    double sum = logits_weigh(row->logits, row->vocabulary, highest, 1, NULL);
    choice->logprob = logprob_of(row->logits[choice->token], highest, sum);
    return true;
}

float sampling_rate(const float *logits, int64_t vocabulary, int32_t token, sampled_token *top,
                    int64_t top_count) {
    for (int64_t id = 0; id < vocabulary && top_count; id++) {
        if (id >= top_count && logits[id] <= top[top_count - 1].logprob)
            continue;
        int64_t at = min64(id, top_count - 1);
        for (; at && top[at - 1].logprob < logits[id]; at--)
            top[at] = top[at - 1];
        top[at] = (sampled_token){(int32_t)id, logits[id]};
    }
    const float highest = logits_highest(logits, vocabulary);
    const double sum = logits_weigh(logits, vocabulary, highest, 1, NULL);
    for (int64_t i = 0; i < min64(top_count, vocabulary); i++)
        top[i].logprob = logprob_of(top[i].logprob, highest, sum);
    return logprob_of(logits[token], highest, sum);
}
