// A row's new tokens, text and log-probabilities, and its line of output.
#pragma once

#include "generate/sampling.h"
#include "generate/stop_text.h"
#include "text/tokenizer.h"

typedef enum { FINISH_NOT_YET, FINISH_STOP, FINISH_LENGTH, FINISH_ERROR } finish_reason;

typedef struct {
    sampled_token *tokens; // with room for the most new tokens
    int64_t count;
    finish_reason finish;
    token_decoder decoder;
    buffer text;
    size_t clear_bytes; // of the text, that cannot be the start of a stop string
    size_t shown_bytes;
    bool is_reply; // in a chat, where reasoning is set apart from the answer
    enum { OUTSIDE_CHANNELS, IN_CHANNEL_HEADER, IN_CHANNEL } channel;
    size_t answer_start; // in the text
} completion;

// A generous guess at the heap that a token's text and its share of the line take.
enum { COMPLETION_BYTES_PER_TOKEN = 48 };

// The tokenizer may be NULL; there is then no text.
void completion_add(completion *self, sampled_token token, const tokenizer *words,
                    const stop_strings *stops);
// Unless a stop string has ended it already.
void completion_finish(completion *self, finish_reason reason, const tokenizer *words);
// Adds the results to the JSON object in `line`. `problem` is for a row that could not be run.
bool completion_format(const completion *self, const char *problem, buffer *line, osp_error *error);
