// A row to token ids, by the rules of docs/rows.md. Threads share an encoder; each works through
// its own worker. Errors name the field and the cause; the caller adds the row's place.
#pragma once

#include "formats/columns.h"
#include "text/reply/reply.h"

#include <time.h>

typedef struct encoder encoder;
typedef struct encoder_worker encoder_worker;

enum {
    NO_TARGET = -100,
    ENCODER_WORKER_BYTES = TOKENIZER_WORKER_BYTES, // beside the current row's memory_bytes
};

// The tokenizer is borrowed; without one, only input_ids rows can be encoded. The chat template is
// read from `folder` when a row first needs it. Ids must be below `model_vocabulary_size`.
encoder *encoder_open(const char *folder, const tokenizer *shared, int64_t model_vocabulary_size,
                      osp_error *error);
void encoder_close(encoder *self); // NULL is allowed
// Sets the error of a row that needs the tokenizer which the encoder lacks.
void encoder_explain_no_tokenizer(encoder *self, const osp_error *cause);
// Some templates write today's date into each row. It is that of encoder_open unless set here: a
// resumed run passes the time at which it first began, and so gets the same tokens.
void encoder_set_time(encoder *self, time_t now);
// The map is borrowed. It changes how rows are read, and not the rows.
void encoder_set_columns(encoder *self, const column_map *columns);
// Whether a prompt's last message is continued, as by transformers' continue_final_message. If not,
// which is the default, a prompt that ends in the assistant's answer loses that answer.
void encoder_set_continuing(encoder *self, bool continuing);
// Fails as a row of messages would without a tokenizer, or a chat template that can be parsed.
bool encoder_check_chat(encoder *self, osp_error *error);
// How the model marks the parts of a reply. It lasts as long as the encoder, and is found by one
// thread at a time.
const reply_format *encoder_reply_format(encoder *self, osp_error *error);
// Whether the model has a chat template, and `text` holds none of the marks that the template puts
// between turns.
bool encoder_wants_template(encoder *self, const char *text, bool *wants, osp_error *error);
// The tokens that closed the trained turns of the rows so far, in ascending order; returns their
// number. Listing them as EOS ids changes no row's tokens or labels.
int encoder_turn_ends(encoder *self, int32_t ids[EOS_ID_LIMIT]);

encoder_worker *encoder_worker_open(encoder *shared, osp_error *error);
void encoder_worker_close(encoder_worker *worker); // NULL is allowed

// Zero it first; each call replaces what it holds.
typedef struct {
    buffer ids;            // int32_t
    buffer labels;         // int32_t, one for each id and not shifted; empty for a prompt
    bool cut;              // the row went on past max_length
    bool empty_completion; // which is not trained on
    bool dropped_answer;   // the prompt ended in the assistant's answer, which is left out
    bool is_reply;         // it went through the chat template, so what follows is a reply
    // An upper bound on what encoding took, the result and the chat template included. It depends
    // on the row alone. Passing `limit_bytes` is an OSP_ERROR_BUDGET, and this is then the least
    // that the row is known to need.
    int64_t memory_bytes;
} encoded_row;

void encoded_row_free(encoded_row *row);

// What a prompt gets unless it has its own. Either may be NULL.
typedef struct {
    json_object *system;
    json_object *variables; // the row's chat_template_kwargs are laid over these
} prompt_defaults;

// For generation: prompt, messages or input_ids. Gives at least one id. `defaults` may be NULL.
bool encode_prompt(encoder_worker *worker, json_object *fields, const prompt_defaults *defaults,
                   int64_t limit_bytes, encoded_row *row, osp_error *error);
// For training and evaluation: every kind of row, cut to `max_length` ids.
bool encode_example(encoder_worker *worker, json_object *fields, int64_t max_length,
                    int64_t limit_bytes, encoded_row *row, osp_error *error);
// One {"text": PIECE} of running text. BOS precedes the first piece and EOS follows the last.
bool encode_piece(encoder_worker *worker, json_object *fields, bool first, bool last,
                  int64_t limit_bytes, encoded_row *row, osp_error *error);
