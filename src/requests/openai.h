// OpenAI's shapes of chat and text completions. docs/server.md lists the fields.
#pragma once

#include "requests/queue.h"

enum {
    HTTP_OK = 200,
    HTTP_BAD_REQUEST = 400,
    HTTP_NOT_FOUND = 404,
    HTTP_TOO_LARGE = 413,
    HTTP_TOO_MANY_REQUESTS = 429,
    HTTP_SERVER_ERROR = 500,
    HTTP_UNAVAILABLE = 503,
};

enum { MOST_TOP_LOGPROBS = 20 };

// A generous guess at one token's entry among a response's log-probabilities, in a growing buffer.
enum { CHAT_LOGPROB_BYTES = 256, TEXT_LOGPROB_BYTES = 96 };

// ---- openai_requests.c

// Fills in a new request whose `openai` has its id, its time and is_in_batch. A failure is the
// request's own, and becomes its response.
void openai_read(osp_request *request, const char *url, const char *body, size_t bytes);
// Makes it fail, before it has joined a queue.
void openai_refuse(osp_request *self, const osp_error *cause);

// ---- openai_responses.c

bool openai_next_response(osp_request *self, osp_response *part);
// `code` and `field` may be NULL.
void openai_append_error(buffer *body, int status, const char *code, const char *field,
                         const char *message);

// ---- openai_text.c

// As a JSON string, in which U+FFFD stands for each byte that is not UTF-8.
void openai_append_string(buffer *json, const char *text, size_t bytes);
// The prompt of a choice as text: as it was given, or as its ids spell it.
void openai_append_prompt(const osp_request *self, int64_t index, buffer *text);
// The value of "logprobs" for an event's tokens, which the prompt's precede if `echoes`.
void openai_append_logprobs(osp_request *request, const osp_event *event, bool echoes,
                            buffer *json);
