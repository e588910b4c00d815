#include "generate/rules.h"

#include "base/fields.h"
#include "base/random.h"
#include "base/range.h"
#include "generate/setting_fields.h"
#include "text/row/fields.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { COPIES_OF_TEXT = 6 }; // of the fields: in their tree, printed, and printed as part of others

static json_object *asked(const request_rules *self, const char *name) {
    return json_object_object_get(self->asked, name);
}

// ---- Lengths and randomness

// As in transformers, a bound on the new tokens takes the place of that on the whole row.
static void settle_lengths(request_rules *self) {
    sampling *how = &self->sampling;
    if (asked(self, "max_new_tokens"))
        how->max_length = 0;
    else if (asked(self, "max_length"))
        how->max_new_tokens = how->max_length;
    if (asked(self, "min_new_tokens"))
        how->min_length = 0;
}

static bool settle_randomness(request_rules *self, osp_error *error) {
    const request_defaults *defaults = self->defaults;
    json_object *samples = asked(self, "do_sample"), *seed = asked(self, "seed");
    if (samples && !json_object_get_boolean(samples))
        self->sampling.temperature = 0;
    else if (samples && !asked(self, "temperature"))
        self->sampling.temperature = defaults->sampling_temperature;
    if (self->sampling.temperature && defaults->sampling_fault.status != OSP_OK) {
        *error = defaults->sampling_fault;
        return false;
    }
    if (!(self->has_own_seed = seed))
        return true;
    self->seed = json_object_get_double(seed) < 0 ? (uint64_t)json_object_get_int64(seed)
                                                  : json_object_get_uint64(seed);
    return json_object_get_double(seed) == floor(json_object_get_double(seed)) ||
           setting_refuse("seed", seed, "a whole number", error);
}

// ---- Tokens and strings

static bool are_ids(const request_rules *self, json_object *list) {
    for (int64_t i = 0; i < sampling_list_count(list); i++) {
        const double id = fields_number_of(sampling_list_item(list, i));
        if (!range_holds(RANGE_COUNT_OR_ZERO, id) || id >= (double)self->defaults->vocabulary)
            return false;
    }
    return true;
}

static bool take_ids(request_rules *self, const char *name, json_object **ids, osp_error *error) {
    json_object *given = asked(self, name);
    if (given)
        *ids = sampling_list_count(given) ? given : NULL;
    return are_ids(self, given) ||
           setting_refuse(name, given, "a list of the model's token ids", error);
}

static bool take_tokens(request_rules *self, osp_error *error) {
    sampling *how = &self->sampling;
    json_object *words = asked(self, "bad_words_ids"), *ends = NULL;
    for (int64_t i = 0; i < sampling_list_count(words); i++)
        if (!is_array(sampling_list_item(words, i)) || !are_ids(self, sampling_list_item(words, i)))
            return setting_refuse("bad_words_ids", words,
                                  "a list of lists of the model's token ids", error);
    how->bad_words_ids = words ? words : how->bad_words_ids;
    if (!take_ids(self, "suppress_tokens", &how->suppress_tokens, error) ||
        !take_ids(self, "begin_suppress_tokens", &how->begin_suppress_tokens, error) ||
        !take_ids(self, "eos_token_id", &ends, error))
        return false;
    if (sampling_list_count(ends) > EOS_ID_LIMIT)
        return FAIL(error, OSP_ERROR_INPUT, "\"eos_token_id\" lists more than %d ids",
                    EOS_ID_LIMIT);
    how->eos_count = ends ? (int)sampling_list_count(ends) : how->eos_count;
    for (int i = 0; ends && i < how->eos_count; i++)
        how->eos_ids[i] = json_object_get_int(sampling_list_item(ends, i));
    return true;
}

static bool take_biases(request_rules *self, osp_error *error) {
    json_object *given = asked(self, "logit_bias");
    json_object_iter field;
    if (!given)
        return true;
    json_object_object_foreachC(given, field) {
        const size_t digits = strspn(field.key, "0123456789");
        const long long id =
            digits && !field.key[digits] ? strtoll(field.key, NULL, 10) : INT64_MAX;
        const double bias = fields_number_of(field.val);
        if (id >= self->defaults->vocabulary)
            return FAIL(
                error, OSP_ERROR_INPUT,
                "\"logit_bias\" has the key \"%.40s\", but the model's token ids are 0 to %lld",
                field.key, (long long)self->defaults->vocabulary - 1);
        if (!(fabs(bias) <= 100))
            return setting_refuse("logit_bias", given, "token ids with numbers from -100 to 100",
                                  error);
        BUFFER_PUSH(&self->own_biases, token_bias, {(int32_t)id, (float)bias});
    }
    self->sampling.biases = BUFFER_ITEMS(&self->own_biases, token_bias);
    self->sampling.bias_count = BUFFER_COUNT(&self->own_biases, token_bias);
    return buffer_check(&self->own_biases, error);
}

// transformers' stop_strings may also be special tokens, or begin in the prompt.
static bool take_stops(request_rules *self, osp_error *error) {
    const char *name = asked(self, "stop_strings") ? "stop_strings" : "stop";
    json_object *given = asked(self, name);
    if (!given)
        return true;
    if (asked(self, "stop_strings") && asked(self, "stop"))
        return FAIL(error, OSP_ERROR_INPUT, "give \"stop\" or \"stop_strings\", not both");
    self->sampling.stop_strings = asked(self, "stop_strings");
    return stop_strings_read(&self->stops, given) ||
           setting_refuse(name, given, STOP_STRINGS_RULE, error);
}

// ---- Schemas

static bool compile_own(request_rules *self, json_object *source, const char *name,
                        osp_error *error) {
    return (self->schema = self->own_schema = schema_compile(source, error)) ||
           FAIL_WITHIN(error, "\"%s\"", name);
}

static bool take_schema(request_rules *self, osp_error *error) {
    static const char any_object[] = "{\"type\": \"object\"}";
    json_object *format = asked(self, "response_format"), *source = asked(self, "json_schema");
    if (source && format)
        return FAIL(error, OSP_ERROR_INPUT,
                    "give \"json_schema\" or \"response_format\", not both");
    if (!format)
        return !source || compile_own(self, source, "json_schema", error);
    self->schema = NULL;
    source = row_field(row_field(format, "json_schema"), "schema");
    source = source ? source : row_field(format, "schema");
    const bool has_schema = source && row_field_is(format, "type", "json_schema");
    if (!has_schema && !row_field_is(format, "type", "json_object"))
        return row_field_is(format, "type", "text") ||
               setting_refuse(
                   "response_format", format,
                   "of the type text or json_object, or of the type json_schema and with a schema",
                   error);
    source = json_object_get(source);
    const bool done = (source || json_parse(any_object, strlen(any_object), &source, error)) &&
                      compile_own(self, source, "response_format", error);
    json_object_put(source);
    return done;
}

static bool take_tool_choice(request_rules *self, osp_error *error) {
    json_object *choice = asked(self, "tool_choice"), *function = row_field(choice, "function");
    json_object *name = row_field(function ? function : choice, "name");
    const bool is_none = row_field_is(self->asked, "tool_choice", "none");
    self->tools = asked(self, "tools");
    if (!choice || is_none || row_field_is(self->asked, "tool_choice", "auto")) {
        self->calls = is_none || (self->schema && !self->tools) ? CALLS_NONE : CALLS_ALLOWED;
        return is_none || self->defaults->ignores_rows || !schema_is_strict(self->tools, NULL) ||
               (self->strict_calls = schema_compile_calls(self->tools, NULL, error)) ||
               FAIL_WITHIN(error, "\"tools\"");
    }
    if (!is_text(name) && !row_field_is(self->asked, "tool_choice", "required"))
        return setting_refuse("tool_choice", choice,
                              "none, auto, required, or a function with its name", error);
    schema_free(self->own_schema);
    self->calls = CALLS_REQUIRED;
    self->schema = self->own_schema = schema_compile_calls(
        self->tools, is_text(name) ? json_object_get_string(name) : NULL, error);
    return self->schema || FAIL_WITHIN(error, "\"tool_choice\"");
}

// ---- Rules

static bool count_fields(request_rules *self, allowance *memory, osp_error *error) {
    const char *text = self->asked ? json_text(self->asked, JSON_C_TO_STRING_NOSLASHESCAPE) : "";
    const size_t bytes = text ? strlen(text) : 0;
    return (text || FAIL_MEMORY(error)) &&
           allow(memory, bytes ? json_tree_bytes(text, bytes) + COPIES_OF_TEXT * (int64_t)bytes : 0,
                 error);
}

bool request_rules_read(request_rules *self, request_defaults *defaults, json_object *row,
                        int64_t limit_bytes, osp_error *error) {
    const request_rules *usual = &defaults->rules;
    allowance memory = {.limit_bytes = limit_bytes};
    *self = (request_rules){defaults,
                            usual->sampling,
                            usual->stops,
                            usual->seed,
                            .sequences = usual->sequences,
                            .top_logprobs = usual->top_logprobs,
                            .schema = usual->schema};
    bool done =
        setting_fields_take(self, row, &memory, error) && count_fields(self, &memory, error);
    settle_lengths(self);
    done = done && settle_randomness(self, error) && take_tokens(self, error) &&
           take_biases(self, error) && take_stops(self, error) && take_schema(self, error) &&
           take_tool_choice(self, error) &&
           allow(&memory,
                 (int64_t)self->own_biases.capacity + schema_held_bytes(self->own_schema) +
                     schema_held_bytes(self->strict_calls),
                 error);
    self->memory_bytes = memory.peak_bytes;
    return done;
}

bool request_rules_check_text(const request_rules *self, osp_error *error) {
    return self->defaults->words || (!self->stops.count && !self->schema) ||
           FAIL(error, OSP_ERROR_INPUT, "%s needs a tokenizer, and the model has none",
                self->schema ? "a JSON schema" : "a stop string");
}

void request_rules_free(request_rules *self) {
    json_object_put(self->asked);
    schema_free(self->own_schema);
    schema_free(self->strict_calls);
    buffer_free(&self->own_biases);
    *self = (request_rules){0};
}

uint64_t request_random_key(const request_rules *self, const int32_t *ids, int64_t count,
                            uint64_t sample) {
    return random_derive(self->seed,
                         random_derive(XXH3_64bits(ids, (size_t)count * sizeof *ids), sample));
}

bool request_encode(const request_defaults *defaults, encoder_worker *worker, json_object *row,
                    int64_t limit_bytes, encoded_row *encoded, osp_error *error) {
    const prompt_defaults usual = {defaults->system, defaults->template_variables};
    return encode_prompt(worker, row, &usual, limit_bytes, encoded, error);
}

// ---- Defaults

void request_defaults_close(request_defaults *self) {
    request_rules_free(&self->rules);
    json_object_put(self->system);
    json_object_put(self->template_variables);
    json_object_put(self->given_keys);
    token_index_close(self->index);
    *self = (request_defaults){0};
}

static uint64_t hash_json(json_object *value, uint64_t hash) {
    const char *text = json_text(value, 0);
    return XXH3_64bits_withSeed(text, text ? strlen(text) : 0, hash);
}

uint64_t request_defaults_hash(const request_defaults *self) {
    const request_rules *usual = &self->rules;
    uint64_t hash = random_derive(usual->seed, self->ignores_rows);
    for (int i = 0; i < usual->stops.count; i++)
        hash = XXH3_64bits_withSeed(usual->stops.strings[i], strlen(usual->stops.strings[i]), hash);
    hash =
        XXH3_64bits_withSeed(&self->sampling_temperature, sizeof self->sampling_temperature, hash);
    hash =
        hash_json(usual->asked, hash_json(self->system, hash_json(self->template_variables, hash)));
    return sampling_hash(&usual->sampling, hash);
}
