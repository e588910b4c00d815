#include "settings/settings.h"

#include "base/fields.h"
#include "base/observer.h"
#include "base/range.h"
#include "base/sizes.h"
#include "settings/generation_keys.h"

#include <math.h>

enum {
    DEFAULT_NEW_TOKENS = 256,
    COSTLY_LENGTH = 4096, // a plan keeps room for every row to reach its bound
};

static bool reject(const generation_keys *file, const char *key, json_object *value,
                   const char *rule) {
    const char *text = json_object_to_json_string(value);
    return FAIL(file->error, OSP_ERROR_INPUT, "%s: %s is %.80s, but must be %s",
                generation_keys_source(file, key), key, text ? text : "wrong", rule);
}

static bool check(const generation_keys *file, const char *key, json_object *value, range within) {
    return range_holds(within, fields_number_of(value)) ||
           reject(file, key, value, range_rule(within));
}

// Leaves *number as it is if the file does not have the key.
static bool read_number(const generation_keys *file, const char *key, range within,
                        double *number) {
    json_object *value = generation_keys_get(file, key);
    if (!value)
        return true;
    *number = fields_number_of(value);
    return check(file, key, value, within);
}

// An option's value, or else the file's, or else `fallback`.
#define RESOLVE(field, within, fallback, result)                                                   \
    (*(result) = OPTION_GIVEN(options, field) ? (double)options->field : (fallback),               \
     OPTION_GIVEN(options, field) || read_number(file, #field, within, result))
#define IS_SET(field) (OPTION_GIVEN(options, field) || generation_keys_get(file, #field))

// ---- Lists

static bool add_eos_id(sampling *self, const generation_keys *file, json_object *id) {
    if (!check(file, "eos_token_id", id, RANGE_COUNT_OR_OFF))
        return false;
    if (self->eos_count == EOS_ID_LIMIT)
        return FAIL(file->error, OSP_ERROR_UNSUPPORTED, "%s: eos_token_id lists more than %d ids",
                    file->name, EOS_ID_LIMIT);
    if (fields_number_of(id) >= 0)
        self->eos_ids[self->eos_count++] = (int32_t)fields_number_of(id);
    return true;
}

// The first file that names any ids is the one that counts.
static bool read_eos_ids(sampling *self, const generation_keys *file) {
    json_object *ids = self->eos_count ? NULL : generation_keys_get(file, "eos_token_id");
    for (int64_t i = 0; i < sampling_list_count(ids); i++)
        if (!add_eos_id(self, file, sampling_list_item(ids, i)))
            return false;
    return true;
}

static bool are_ids(json_object *list) {
    for (int64_t i = 0; i < sampling_list_count(list); i++)
        if (!range_holds(RANGE_COUNT_OR_OFF, fields_number_of(sampling_list_item(list, i))))
            return false;
    return true;
}

static bool read_ids(const generation_keys *file, const char *key, json_object **ids) {
    *ids = generation_keys_get(file, key);
    return are_ids(*ids) || reject(file, key, *ids, "a token id or a list of them");
}

static bool read_bad_words(sampling *self, const generation_keys *file) {
    json_object *words = self->bad_words_ids = generation_keys_get(file, "bad_words_ids");
    for (int64_t i = 0; i < sampling_list_count(words); i++) {
        json_object *word = sampling_list_item(words, i);
        if (!json_object_is_type(word, json_type_array) || !are_ids(word))
            return reject(file, "bad_words_ids", words, "a list of lists of token ids");
    }
    return true;
}

static bool read_stop_strings(sampling *self, const generation_keys *file) {
    json_object *strings = self->stop_strings = generation_keys_get(file, "stop_strings");
    return stop_strings_read(&(stop_strings){0}, strings) ||
           reject(file, "stop_strings", strings, STOP_STRINGS_RULE);
}

// ---- Settings

// As in transformers, a bound on the new tokens takes the place of that on the whole row.
static bool resolve_lengths(sampling *self, const osp_options *options,
                            const generation_keys *file) {
    double most, least, longest = 0, shortest = 0;
    if (!RESOLVE(min_new_tokens, RANGE_COUNT_OR_ZERO, 0, &least) ||
        (!IS_SET(min_new_tokens) &&
         !read_number(file, "min_length", RANGE_COUNT_OR_OFF, &shortest)) ||
        (!IS_SET(max_new_tokens) && !read_number(file, "max_length", RANGE_POSITIVE, &longest)))
        return false;
    longest = fmin(ceil(longest), INT32_MAX);
    double usual = fmax(DEFAULT_NEW_TOKENS, fmax(least, shortest));
    if (!RESOLVE(max_new_tokens, RANGE_COUNT, longest ? longest : usual, &most))
        return false;
    self->max_new_tokens = (int64_t)most;
    self->min_new_tokens = (int64_t)least;
    self->max_length = (int64_t)longest;
    self->min_length = (int64_t)fmax(shortest, 0);
    return true;
}

static bool resolve_penalties(sampling *self, const osp_options *options,
                              const generation_keys *file) {
    double ngram_size;
    if (!RESOLVE(no_repeat_ngram_size, RANGE_COUNT_OR_OFF, 0, &ngram_size))
        return false;
    self->no_repeat_ngram_size = (int64_t)fmax(ngram_size, 0);
    return RESOLVE(repetition_penalty, RANGE_POSITIVE, 1, &self->repetition_penalty) &&
           read_bad_words(self, file) &&
           read_ids(file, "forced_bos_token_id", &self->forced_bos_token_id) &&
           read_ids(file, "forced_eos_token_id", &self->forced_eos_token_id) &&
           read_ids(file, "suppress_tokens", &self->suppress_tokens) &&
           read_ids(file, "begin_suppress_tokens", &self->begin_suppress_tokens);
}

// transformers takes one of 1 or more as none.
static bool read_cutoff(const generation_keys *file, const char *key, double *cutoff) {
    bool valid = read_number(file, key, RANGE_NOT_NEGATIVE, cutoff);
    *cutoff = *cutoff < 1 ? *cutoff : 0;
    return valid;
}

static bool resolve_randomness(sampling *self, const osp_options *options,
                               const generation_keys *file, bool samples_anyway) {
    bool do_sample =
        samples_anyway || json_object_get_boolean(generation_keys_get(file, "do_sample"));
    if (!do_sample && json_object_object_get(file->given, "do_sample"))
        return true;
    double top_k;
    if ((do_sample || OPTION_GIVEN(options, temperature)) &&
        !RESOLVE(temperature, RANGE_NOT_NEGATIVE, 1, &self->temperature))
        return false;
    if (!self->temperature && samples_anyway)
        self->temperature = 1;
    if (!self->temperature)
        return true;
    if (!RESOLVE(top_k, RANGE_COUNT_OR_OFF, 50, &top_k))
        return false;
    self->top_k = (int64_t)fmax(0, top_k);
    return RESOLVE(top_p, RANGE_SHARE, 1, &self->top_p) &&
           RESOLVE(min_p, RANGE_SHARE, 0, &self->min_p) &&
           read_number(file, "typical_p", RANGE_POSITIVE, &self->typical_p) &&
           read_cutoff(file, "epsilon_cutoff", &self->epsilon_cutoff) &&
           read_cutoff(file, "eta_cutoff", &self->eta_cutoff);
}

static bool check_other_keys(const sampling *self, const osp_options *options,
                             const generation_keys *file) {
    json_object *listed = generation_keys_get(file, "top_k");
    double top_k = OPTION_GIVEN(options, top_k) ? (double)options->top_k
                   : listed                     ? fields_number_of(listed)
                                                : 50;
    return generation_keys_check(file, self->temperature > 0, top_k);
}

static void explain(const sampling *self, const osp_options *options, const generation_keys *file,
                    const osp_observer *observer) {
    const int64_t max_length =
        json_object_object_get(file->given, "max_length") ? 0 : self->max_length;
    if (max_length > COSTLY_LENGTH)
        notify(observer,
               "%s: max_length lets rows grow to %lld tokens, and the plan keeps room for that; "
               "--max-new-tokens saves memory, disk and time",
               file->name, (long long)self->max_length);
    else if (max_length && max_length <= DEFAULT_NEW_TOKENS)
        notify(observer,
               "%s: max_length ends rows at %lld tokens, the prompt included; give "
               "--max-new-tokens for more",
               file->name, (long long)self->max_length);
    if (!self->temperature && !OPTION_GIVEN(options, temperature) &&
        (OPTION_GIVEN(options, top_k) || OPTION_GIVEN(options, top_p) ||
         OPTION_GIVEN(options, min_p)))
        notify(observer, "decoding is greedy, so --top-k, --top-p and --min-p do nothing; give a "
                         "--temperature to sample");
}

bool settings_resolve_sampling_from(sampling *self, const sampling_sources *sources,
                                    const osp_observer *observer, osp_error *error) {
    const osp_options *options = sources->options;
    const char *aside = options->ignore_generation_keys;
    json_object *generation_config = sources->generation_config, *given = sources->given_keys;
    json_object *text_config = json_object_object_get(sources->model_config, "text_config");
    const generation_keys own = {
        "generation_config.json", generation_config, NULL, aside, error, given};
    const generation_keys model = {"config.json", sources->model_config, text_config, aside, error,
                                   given};
    const generation_keys text = {model.name, text_config, NULL, aside, error, given};
    // Older models keep their generation defaults in config.json.
    const generation_keys *file = generation_config ? &own : &model;
    *self = (sampling){.top_p = 1, .typical_p = 1, .ignore_eos = options->ignore_eos};
    if (!generation_keys_check_given(file) || !resolve_lengths(self, options, file) ||
        !resolve_randomness(self, options, file, sources->samples_anyway) ||
        !resolve_penalties(self, options, file) || !read_eos_ids(self, &own) ||
        !read_eos_ids(self, &model) || !read_eos_ids(self, &text) ||
        (!options->stop.count && !read_stop_strings(self, file)) ||
        !check_other_keys(self, options, file))
        return false;
    generation_keys_name_unknown(&own, observer);
    explain(self, options, file, observer);
    return true;
}

bool settings_resolve_sampling(sampling *self, const osp_options *options,
                               json_object *generation_config, json_object *model_config,
                               const osp_observer *observer, osp_error *error) {
    const sampling_sources sources = {options, NULL, generation_config, model_config, false};
    return settings_resolve_sampling_from(self, &sources, observer, error);
}
