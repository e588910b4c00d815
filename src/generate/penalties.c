#include "generate/penalties.h"

#include <math.h>
#include <string.h>

// A config may list ids that this model, or its draft, does not have.
static void set_score(const sampling_row *row, float *scores, int64_t id, float score) {
    if (id >= 0 && id < row->vocabulary)
        scores[id] = score;
}

static int64_t id_at(json_object *list, int64_t index) {
    return json_object_get_int64(sampling_list_item(list, index));
}

static void set_scores(const sampling_row *row, float *scores, json_object *ids, float score) {
    for (int64_t i = 0, count = sampling_list_count(ids); i < count; i++)
        set_score(row, scores, id_at(ids, i), score);
}

// Counts each token of ids[first...] in `counts`, whose other entries are left as they are.
static void count_tokens(const sampling_row *row, int64_t first, float *counts) {
    for (int64_t i = first; i < row->id_count; i++)
        set_score(row, counts, row->ids[i], 0);
    for (int64_t i = first; i < row->id_count; i++)
        if (row->ids[i] < row->vocabulary)
            counts[row->ids[i]]++;
}

// A token's count when it is first asked for, and then 0.
static float take_count(const sampling_row *row, float *counts, int32_t id) {
    const float count = id < row->vocabulary ? counts[id] : 0;
    set_score(row, counts, id, 0);
    return count;
}

static void penalize_repetition(const sampling_row *row, float *scores, float *counts,
                                float penalty) {
    count_tokens(row, 0, counts);
    for (const int32_t *id = row->ids; id < row->ids + row->id_count; id++)
        if (take_count(row, counts, *id))
            scores[*id] = scores[*id] < 0 ? scores[*id] * penalty : scores[*id] / penalty;
}

static void penalize_frequency(const sampling *self, const sampling_row *row, float *scores,
                               float *counts) {
    count_tokens(row, row->id_count - row->new_tokens, counts);
    for (int64_t i = row->id_count - row->new_tokens; i < row->id_count; i++) {
        const float count = take_count(row, counts, row->ids[i]);
        if (count)
            scores[row->ids[i]] -=
                count * (float)self->frequency_penalty + (float)self->presence_penalty;
    }
}

static void ban_repeated_ngrams(const sampling_row *row, float *scores, int64_t size) {
    const int64_t lead = size - 1;
    for (int64_t at = 0; at + lead < row->id_count; at++)
        if (!memcmp(row->ids + at, row->ids + row->id_count - lead,
                    (size_t)lead * sizeof *row->ids))
            set_score(row, scores, row->ids[at + lead], -INFINITY);
}

// Bans the word's last token where the row ends in its others. A lone EOS id is never a bad word.
static void ban_word(const sampling *self, const sampling_row *row, float *scores,
                     json_object *word) {
    const int64_t lead = sampling_list_count(word) - 1;
    if (lead < 0 || lead > row->id_count ||
        (!lead && sampling_ends_row(self, (int32_t)id_at(word, 0))))
        return;
    for (int64_t i = 0; i < lead; i++)
        if (row->ids[row->id_count - lead + i] != id_at(word, i))
            return;
    set_score(row, scores, id_at(word, lead), -INFINITY);
}

static bool forbids_ending(const sampling *self, const sampling_row *row) {
    return (row->new_tokens < self->min_new_tokens || row->id_count < self->min_length) &&
           !self->ignore_eos;
}

// The ids among which the next token has to be, or NULL.
static json_object *forced_ids(const sampling *self, const sampling_row *row) {
    const int64_t most = sampling_most_new_tokens(self, row->id_count - row->new_tokens);
    if (self->forced_eos_token_id && row->new_tokens == most - 1)
        return self->forced_eos_token_id;
    return row->id_count == 1 ? self->forced_bos_token_id : NULL;
}

// The first token that the model is free to choose: a forced BOS comes before it.
static bool is_beginning(const sampling *self, const sampling_row *row) {
    return row->new_tokens == (self->forced_bos_token_id && row->id_count - row->new_tokens == 1);
}

bool penalties_may_apply(const sampling *self, const sampling_row *row) {
    return self->repetition_penalty != 1 || self->frequency_penalty || self->presence_penalty ||
           self->bias_count || self->no_repeat_ngram_size || self->bad_words_ids ||
           forbids_ending(self, row) || forced_ids(self, row) || self->suppress_tokens ||
           (self->begin_suppress_tokens && is_beginning(self, row));
}

// In the order of transformers' _get_logits_processor.
void penalties_apply(const sampling *self, const sampling_row *row, float *scores, float *spare) {
    memcpy(scores, row->logits, (size_t)row->vocabulary * sizeof *scores);
    for (int64_t i = 0; i < self->bias_count; i++)
        if (self->biases[i].id < row->vocabulary)
            scores[self->biases[i].id] += self->biases[i].bias;
    if (self->repetition_penalty != 1)
        penalize_repetition(row, scores, spare, (float)self->repetition_penalty);
    if (self->frequency_penalty || self->presence_penalty)
        penalize_frequency(self, row, scores, spare);
    if (self->no_repeat_ngram_size)
        ban_repeated_ngrams(row, scores, self->no_repeat_ngram_size);
    for (int64_t i = 0; i < sampling_list_count(self->bad_words_ids); i++)
        ban_word(self, row, scores, sampling_list_item(self->bad_words_ids, i));
    for (int i = 0; i < self->eos_count && forbids_ending(self, row); i++)
        set_score(row, scores, self->eos_ids[i], -INFINITY);
    json_object *forced = forced_ids(self, row);
    for (int64_t id = 0; forced && id < row->vocabulary; id++)
        scores[id] = -INFINITY;
    set_scores(row, scores, forced, 0);
    set_scores(row, scores, self->suppress_tokens, -INFINITY);
    if (is_beginning(self, row))
        set_scores(row, scores, self->begin_suppress_tokens, -INFINITY);
}
