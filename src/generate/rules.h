// What one request asks for: a row's own settings, laid over those of the engine. docs/sampling.md
// lists the fields.
//
//     request_rules_read   once for a row
//     request_encode       once for a row
//     request_random_key   once for each of its rules.sequences
//     completion_begin     the same, and then scheduler_add
#pragma once

#include "generate/sampling.h"
#include "generate/stop_text.h"
#include "text/encoder.h"
#include "text/schema/constraint.h"

typedef struct request_defaults request_defaults;

// It may be moved, but not while a completion uses it.
typedef struct {
    request_defaults *defaults;
    sampling sampling;
    stop_strings stops;
    uint64_t seed;
    bool has_own_seed;
    int64_t sequences, top_logprobs;
    const json_schema *schema; // of the answer, or of the call that tool_choice demands; or NULL
    json_object *tools;        // or NULL
    json_schema *strict_calls; // where the model may choose to call a strict tool; else NULL
    call_policy calls;

    // The row's fields that were obeyed, or NULL. Read as a row, they give the same rules.
    json_object *asked;
    // Of fields whose name is also an everyday word: the first that was obeyed, and the first whose
    // value can be no setting, and so was taken for the row's data. Either may be NULL.
    const char *everyday_setting, *everyday_data;
    int64_t memory_bytes; // an upper bound on the heap that it holds

    json_schema *own_schema;
    buffer own_biases;
} request_rules;

// What all requests of a job share; settings_resolve_requests fills it in. It must not be moved.
struct request_defaults {
    request_rules rules; // of a row that asks for nothing
    // What a row gets that turns sampling on: the temperature, or why the model's keys forbid it.
    double sampling_temperature;
    osp_error sampling_fault;
    json_object *system, *template_variables; // for a row that has none; may be NULL
    bool ignores_rows;                        // no field of a row is a setting
    bool is_strict;                           // as in a server: no setting is data or a cell's text
    int64_t vocabulary;                       // the model's

    // The caller sets these once the tokenizer is loaded. `words` may stay NULL.
    const tokenizer *words;
    encoder *encoder;

    json_object *given_keys; // which the sampling borrows from
    token_index *index;      // from the first completion under a schema: see token_index_bytes
};

void request_defaults_close(request_defaults *self);
// Equal for defaults that give the same results, on any host.
uint64_t request_defaults_hash(const request_defaults *self);

// The row is not changed, and may be freed afterwards. Errors name the field; taking more than
// `limit_bytes` is an OSP_ERROR_BUDGET. Free `self` whatever the outcome.
bool request_rules_read(request_rules *self, request_defaults *defaults, json_object *row,
                        int64_t limit_bytes, osp_error *error);
// Fails if they need a tokenizer, and there is none.
bool request_rules_check_text(const request_rules *self, osp_error *error);
void request_rules_free(request_rules *self);

static inline bool request_rules_constrain(const request_rules *self) {
    return self->schema || self->strict_calls;
}

// encode_prompt, with the default system message and template variables.
bool request_encode(const request_defaults *defaults, encoder_worker *worker, json_object *row,
                    int64_t limit_bytes, encoded_row *encoded, osp_error *error);

// For sample number `sample` of a prompt, from 0.
uint64_t request_random_key(const request_rules *self, const int32_t *ids, int64_t count,
                            uint64_t sample);
