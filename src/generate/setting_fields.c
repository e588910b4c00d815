#include "generate/setting_fields.h"

#include "base/decimal.h"
#include "base/fields.h"
#include "base/range.h"
#include "text/row/fields.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef enum {
    A_NUMBER,
    A_SWITCH,
    SOME_IDS,
    SOME_STRINGS,
    AN_OBJECT,
    A_CHOICE,
    NOT_ONE,
    REFUSED
} form;

typedef struct {
    const char *name;
    form form;
    bool is_everyday; // a dataset may well have a column of this name
    size_t offset;    // in the rules; 0 for one that rules.c applies
    range range;      // the field is an int64_t if this is whole, else a double
    const char *usual_name;
} setting;

#define AT(field) offsetof(request_rules, field)
#define SAMPLING(field, within) #field, A_NUMBER, false, AT(sampling.field), .range = within
#define NEW_TOKENS(name)                                                                           \
    name, A_NUMBER, false, AT(sampling.max_new_tokens), RANGE_COUNT, "max_new_tokens"

// Of two that mean the same, the later one counts.
static const setting settings[] = {
    {"temperature", A_NUMBER, true, AT(sampling.temperature), .range = RANGE_NOT_NEGATIVE},
    {"top_k", A_NUMBER, true, AT(sampling.top_k), .range = RANGE_COUNT_OR_OFF},
    {SAMPLING(top_p, RANGE_SHARE)},
    {SAMPLING(min_p, RANGE_SHARE)},
    {SAMPLING(typical_p, RANGE_POSITIVE)},
    {SAMPLING(epsilon_cutoff, RANGE_BELOW_ONE)},
    {SAMPLING(eta_cutoff, RANGE_BELOW_ONE)},
    {SAMPLING(repetition_penalty, RANGE_POSITIVE)},
    {SAMPLING(frequency_penalty, RANGE_PENALTY)},
    {SAMPLING(presence_penalty, RANGE_PENALTY)},
    {SAMPLING(no_repeat_ngram_size, RANGE_COUNT_OR_ZERO)},
    {NEW_TOKENS("max_tokens")},
    {NEW_TOKENS("max_completion_tokens")},
    {SAMPLING(max_new_tokens, RANGE_COUNT)},
    {"min_tokens", A_NUMBER, false, AT(sampling.min_new_tokens), RANGE_COUNT_OR_ZERO,
     "min_new_tokens"},
    {SAMPLING(min_new_tokens, RANGE_COUNT_OR_ZERO)},
    {"max_length", A_NUMBER, true, AT(sampling.max_length), .range = RANGE_COUNT},
    {"min_length", A_NUMBER, true, AT(sampling.min_length), .range = RANGE_COUNT_OR_ZERO},
    {"num_return_sequences", A_NUMBER, false, AT(sequences), .range = RANGE_SEQUENCES},
    {"top_logprobs", A_NUMBER, true, AT(top_logprobs), .range = RANGE_TOP_LOGPROBS},
    {"seed", A_NUMBER, .is_everyday = true},
    {"ignore_eos", A_SWITCH, .offset = AT(sampling.ignore_eos)},
    {"do_sample", .form = A_SWITCH},
    {"eos_token_id", .form = SOME_IDS},
    {"suppress_tokens", .form = SOME_IDS},
    {"begin_suppress_tokens", .form = SOME_IDS},
    {"bad_words_ids", .form = SOME_IDS},
    {"stop", SOME_STRINGS, .is_everyday = true},
    {"stop_strings", .form = SOME_STRINGS},
    {"logit_bias", .form = AN_OBJECT},
    {"response_format", AN_OBJECT, .is_everyday = true},
    {"json_schema", .form = AN_OBJECT},
    {"tool_choice", .form = A_CHOICE},
    // transformers would act on these.
    {"num_beams", .form = NOT_ONE},
    {"encoder_repetition_penalty", .form = NOT_ONE},
    {"sequence_bias", .form = REFUSED},
    {"force_words_ids", .form = REFUSED},
    {"penalty_alpha", .form = REFUSED},
};

bool setting_refuse(const char *name, json_object *value, const char *rule, osp_error *error) {
    const char *text = json_text(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    return FAIL(error, OSP_ERROR_INPUT, "\"%s\" is %.80s, but must be %s", name,
                text ? text : "null", rule);
}

// A cell of a CSV file is text, whatever it stands for. *value is the caller's.
static bool read_cell(const setting *field, json_object *given, allowance *memory,
                      json_object **value, osp_error *error) {
    const truth on = value_as_switch(given);
    if (field->form == A_SWITCH && on != TRUTH_NEITHER)
        return (*value = json_object_new_boolean(on == TRUTH_TRUE)) || FAIL_MEMORY(error);
    const char *text = is_text(given) ? json_object_get_string(given) : "";
    const bool may_be_number =
        field->form == A_NUMBER || field->form == SOME_IDS || field->form == NOT_ONE;
    if (may_be_number && *text && strspn(text, "0123456789.eE+- ") == text_bytes(given)) {
        char *end;
        const double number = decimal_parse(text, &end);
        if (end > text && !end[strspn(end, " ")] && isfinite(number))
            return (*value = strpbrk(text, ".eE")
                                 ? json_object_new_double(number)
                                 : json_object_new_int64(strtoll(text, NULL, 10))) ||
                   FAIL_MEMORY(error);
    }
    // A stop string may look like any JSON but a list of strings.
    if (field->form == SOME_STRINGS && strncmp(text, "[\"", 2))
        return (*value = json_object_get(given));
    return value_as_json(given, memory, value, error);
}

// NULL if it has the type of that setting, and else what it must be.
static const char *type_rule(const setting *field, json_object *value) {
    const bool is_number = !isnan(fields_number_of(value));
    switch (field->form) {
    case A_NUMBER:
    case NOT_ONE:
        return is_number ? NULL : "a number";
    case A_SWITCH:
        return json_object_is_type(value, json_type_boolean) ? NULL : "true or false";
    case SOME_IDS:
        return is_number || is_array(value) ? NULL : "a list of token ids";
    case SOME_STRINGS:
        return is_text(value) || is_list_of(value, is_text) ? NULL
                                                            : "a string or a list of strings";
    case AN_OBJECT:
        return is_object(value) ? NULL : "an object";
    default:
        return NULL;
    }
}

static bool set(request_rules *rules, const setting *field, json_object *value, osp_error *error) {
    const double number = fields_number_of(value);
    void *place = (char *)rules + field->offset;
    if (field->form == REFUSED || (field->form == NOT_ONE && number != 1))
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "\"%s\" is not supported", field->name);
    if (field->offset && field->form == A_SWITCH)
        *(bool *)place = json_object_get_boolean(value);
    else if (field->offset && !range_holds(field->range, number))
        return setting_refuse(field->name, value, range_rule(field->range), error);
    else if (field->offset && range_is_whole(field->range))
        *(int64_t *)place = (int64_t)fmax(number, 0);
    else if (field->offset)
        *(double *)place = number;
    return true;
}

static bool keep(request_rules *rules, const char *name, json_object *value, osp_error *error) {
    rules->asked = rules->asked ? rules->asked : json_object_new_object();
    return json_put(rules->asked, name, json_object_get(value)) || FAIL_MEMORY(error);
}

static bool take(request_rules *rules, const setting *field, json_object *value, osp_error *error) {
    const char *rule = type_rule(field, value);
    const char **first = rule ? &rules->everyday_data : &rules->everyday_setting;
    if (field->is_everyday && !*first)
        *first = field->name;
    if (rule)
        return (field->is_everyday && !rules->defaults->is_strict) ||
               setting_refuse(field->name, value, rule, error);
    return set(rules, field, value, error) &&
           keep(rules, field->usual_name ? field->usual_name : field->name, value, error);
}

// They are no setting, but the reply's calls are read by them.
static bool take_tools(request_rules *rules, json_object *row, allowance *memory,
                       osp_error *error) {
    json_object *given = row_field(row_field(row, "chat_template_kwargs"), "tools"), *tools;
    given = given ? given : row_listed_field(row, "tools");
    const bool done =
        value_as_json(given ? given : row_field(row, "functions"), memory, &tools, error) &&
        (!list_length(tools) || keep(rules, "tools", tools, error));
    json_object_put(tools);
    return done;
}

// White space is a stop string like any other.
static bool is_unset(const setting *field, json_object *given, bool is_typed) {
    if (field->form == SOME_STRINGS && is_text(given))
        return !text_bytes(given);
    return !given || (!is_typed && value_is_blank(given));
}

bool setting_fields_take(request_rules *rules, json_object *row, allowance *memory,
                         osp_error *error) {
    const int count = rules->defaults->ignores_rows ? 0 : COUNT_OF(settings);
    const bool is_typed = rules->defaults->is_strict; // so no value is a table's cell
    for (const setting *field = settings; field < settings + count; field++) {
        json_object *given = row_field(row, field->name), *value = NULL;
        if (is_unset(field, given, is_typed))
            continue;
        const bool done = is_typed ? take(rules, field, given, error)
                                   : read_cell(field, given, memory, &value, error) &&
                                         take(rules, field, value, error);
        json_object_put(value);
        if (!done)
            return false;
    }
    return take_tools(rules, row, memory, error);
}
