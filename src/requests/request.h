// One request: its rules, its prompts, and a choice for each sample of each prompt.
#pragma once

#include "generate/scheduler.h"

// What reading a request needs. It must not be moved.
typedef struct {
    request_defaults defaults;
    encoder_worker *worker;
    int64_t context_tokens, reading_bytes;
    bool draws_seeds;        // for requests that have none
    bool may_start_sampling; // no option says whether to sample
    const char *model_name;  // borrowed
} request_reader;

typedef struct {
    buffer ids;  // int32_t
    buffer text; // as it was given, if it was and is to be echoed
    completion_form form;
    int32_t cached_tokens;
} request_prompt;

typedef struct {
    completion result, echo;
    bool is_running;
    struct {
        size_t text_bytes, reasoning_bytes;
        int64_t tokens, calls;
        bool finish;
    } taken; // by events

    // Of a response in OpenAI's shape.
    bool is_opened;
    token_decoder speller;
    int64_t characters; // that its tokens so far have spelled
} choice;

// How a request in OpenAI's shape wants its response.
typedef struct {
    bool is_chat, streams, streams_usage, has_logprobs;
    bool is_in_batch; // whose output is the same in every run
    uint64_t id;
    int64_t created;
    bool has_begun;
    // Of a refusal.
    int status;
    const char *code; // or NULL
    char parameter[64];
} openai_form;

struct osp_request {
    request_reader *reader;
    request_rules rules;
    buffer prompts; // request_prompt
    choice *choices;
    int64_t choice_count;
    bool echoes, ends_at_first_call;
    bool is_too_long; // and so it was refused

    int64_t started, running;  // choices; they start in order
    int64_t event_choice;      // where the search for an event begins
    int64_t read_bytes;        // the most that reading it took
    int64_t bytes_per_logprob; // that its response takes
    osp_usage usage;
    osp_error failure; // once its status is not OSP_OK, the request has ended
    bool gave_last_event;

    openai_form openai;
    buffer response; // the latest part

    struct request_queue *queue;
    osp_request *next;
    int64_t held_bytes, promised_bytes; // as last measured; the latter has room to grow
    bool is_abandoned;                  // to be freed once the pass in hand is over
};

// ---- request.c

osp_request *request_new(request_reader *reader, osp_error *error);
// No choice may be running.
void request_free(osp_request *self);

// These four come in this order. The JSON is the caller's to free.
bool request_parse(osp_request *self, const char *json, size_t bytes, json_object **object,
                   osp_error *error);
bool request_read_rules(osp_request *self, json_object *row, osp_error *error);
// A `plain` prompt gets no default system message.
bool request_add_prompt(osp_request *self, json_object *row, bool plain, osp_error *error);
bool request_make_choices(osp_request *self, osp_error *error);

static inline request_prompt *request_prompt_of(const osp_request *self, int64_t index) {
    return &BUFFER_ITEMS(&self->prompts, request_prompt)[index / self->rules.sequences];
}

static inline bool request_has_failed(const osp_request *self) {
    return self->failure.status != OSP_OK;
}

static inline bool request_has_ended(const osp_request *self) {
    return request_has_failed(self) || (self->started == self->choice_count && !self->running);
}

// Hands the next choice to a scheduler that has a free slot. A failure ends the request.
void request_start_choice(osp_request *self, scheduler *to);
// After each pass.
void request_note_progress(osp_request *self);
// Takes its choices out of the scheduler, and frees all but its response.
void request_drop_choices(osp_request *self, scheduler *from);

// Updates held_bytes and promised_bytes.
void request_measure(osp_request *self);
// What the next choice would add to the latter.
int64_t request_next_promise(const osp_request *self);
// What its choices take before they have any new token, as for an echo.
int64_t request_least_bytes(const osp_request *self);

// ---- events.c

// False if nothing is new in that choice.
bool request_choice_event(osp_request *self, int64_t index, osp_event *event);
bool request_next_event(osp_request *self, osp_event *event);
