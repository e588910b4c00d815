// A job's prompts, tokenized before any is run and kept on disk until their turn.
#pragma once

#include "formats/rows.h"
#include "generate/output.h"
#include "io/spool.h"
#include "text/encoder.h"

typedef struct {
    int64_t tokens, line;
    int64_t max_length;  // by its rules
    int64_t asked_bytes; // of its own settings, as JSON
    bool is_refused;     // it is too long for the context, or for max_length
    completion_form form;
    // Of the seed, of its tokens, and of how many equal prompts came before it. So a prompt's
    // sample does not depend on its neighbours, and a repeated prompt still gets a new one.
    uint64_t random_key;
} prompt_head;

enum { PROMPT_DIGESTS = 48 };

// The most that the rules of any prompt need.
typedef struct {
    int64_t new_tokens;     // 0 until some rules are added
    int64_t row_tokens;     // under max_length
    completion_sizes sizes; // `running` has the rules too
    bool parses, constrains;
} prompt_needs;

void prompt_needs_add(prompt_needs *self, const request_rules *rules, completion_form form,
                      int64_t context);

typedef struct {
    spool *records;
    int64_t first, skipped; // of a rank's share: where it starts, and how many lie between two
    int64_t count, tokens;
    int64_t longest;              // of those that fit the context
    int64_t longest_bytes;        // of a row's own fields, as JSON
    int64_t minimum_memory_bytes; // for reading them
    int64_t too_long;             // that are refused; a rank's share still counts those of all
    prompt_needs needs;
    prompt_head first_too_long;
    int64_t dropped_answers; // of rows that ended in the assistant's
    // Of one of OpenAI's batch files only the lines are kept, each as one prompt without tokens.
    bool is_batch_file;
    int64_t batch_sequences;          // that its lines probably ask for
    uint64_t digests[PROMPT_DIGESTS]; // of the tokens of the first 1, 2, 4, ... prompts
} prompts;

typedef struct {
    const osp_rows *rows;
    encoder *encoder;
    int64_t context, memory_bytes;
    const osp_observer *observer;
    request_defaults *defaults;
    bool in_chat;
    row_options options;
} prompt_source;

// A row that asks for several sequences is so many prompts. Close it even after a failure.
bool prompts_build(prompts *self, const prompt_source *source, io_queue *queue,
                   const char *spill_folder, osp_error *error);
void prompts_close(prompts *self);
// How many of the digests cover no more than `count` prompts.
int prompts_digest_count(int64_t count);
// Leaves out the first `count`.
void prompts_skip(prompts *self, int64_t count);

bool prompts_read_head(prompts *self, int64_t index, prompt_head *head, osp_error *error);
bool prompts_read_ids(prompts *self, int64_t index, int32_t *ids, int64_t tokens, osp_error *error);
// Free the rules whatever the outcome.
bool prompts_read_rules(prompts *self, int64_t index, const prompt_head *head,
                        request_defaults *defaults, request_rules *rules, osp_error *error);
// The row's fields as a JSON object, less those that generation sets.
bool prompts_read_fields(prompts *self, int64_t index, buffer *json, osp_error *error);
