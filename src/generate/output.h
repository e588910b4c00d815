// A row's new tokens, text and log-probabilities, and its line of output.
#pragma once

#include "generate/rules.h"

typedef enum { FINISH_NOT_YET, FINISH_STOP, FINISH_LENGTH, FINISH_ERROR } finish_reason;

typedef enum {
    AS_TEXT,
    AS_REPLY, // of a conversation, so it is also parsed
    AS_CHAT,  // the same, and completion_take_text gives the reasoning and then the answer
} completion_form;

// Zero all but `tokens` first. All text only ever grows, so a stream sends what is new in it.
typedef struct {
    sampled_token *tokens; // with room for the most new tokens; or NULL, and it then grows
    int64_t count;
    finish_reason finish;
    token_decoder decoder;
    buffer text;
    size_t clear_bytes; // of the text, that cannot be the start of a stop string
    int64_t top_count;
    buffer top;  // sampled_token: for each token, the top_count likeliest in its place, best first
    reply reply; // unless the form is AS_TEXT; it holds no stop string either

    completion_form form;
    const tokenizer *words;
    const reply_format *format;
    const request_rules *rules;
    reply_parser *parser;   // these two last until it finishes,
    constraint *constraint; // and may be NULL
    bool is_in_strict_call; // and so the constraint is that call's
    buffer token_room;
    buffer waiting; // control tokens that lie past the clear text
    size_t parsed_bytes, shown_bytes;
    size_t leading_reasoning_bytes; // that came before the answer
    bool met_stop_string;
} completion;

// The heap that a completion takes, beside its `tokens` and REPLY_WORKING_BYTES.
typedef struct {
    int64_t running; // until it finishes
    int64_t held;    // until it is freed
    int64_t line;    // in completion_format
} completion_sizes;

completion_sizes completion_measure(const request_rules *rules, completion_form form,
                                    int64_t new_tokens);
// What it holds by now.
int64_t completion_held_bytes(const completion *self);

// Before scheduler_add. The rules last until it finishes. Free it whatever the outcome.
bool completion_begin(completion *self, const request_rules *rules, completion_form form,
                      const int32_t *prompt, int64_t prompt_tokens, osp_error *error);
// Leaves it zero, but for the caller's `tokens`.
void completion_free(completion *self);

// Notes the likeliest tokens, if the rules ask for them. It comes before completion_add.
void completion_rank(completion *self, const float *logits, int64_t vocabulary);
// The tokenizer may be NULL; there is then no text. A stop string, or the end of a schema's value,
// finishes it.
void completion_add(completion *self, sampled_token token, const tokenizer *words,
                    const stop_strings *stops);
// Unless it has finished already.
void completion_finish(completion *self, finish_reason reason, const tokenizer *words);
// Fails if memory ran out at any time.
bool completion_check(const completion *self, osp_error *error);

// The next piece of text that has not been taken, or NULL.
const char *completion_take_text(completion *self, size_t *bytes);
// Adds the results to the JSON object in `line`. `problem` is for a row that could not be run.
bool completion_format(const completion *self, const char *problem, buffer *line, osp_error *error);
