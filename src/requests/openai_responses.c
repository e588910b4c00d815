// From a request's events to a response, to the chunks of a stream, or to an error.
#include "requests/openai.h"

#include "base/random.h"

#include <inttypes.h>
#include <string.h>

static void append_text(buffer *json, const char *before, const char *text) {
    buffer_append_text(json, before);
    if (text)
        openai_append_string(json, text, strlen(text));
    else
        buffer_append_text(json, "null");
}

void openai_append_error(buffer *body, int status, const char *code, const char *field,
                         const char *message) {
    append_text(body, "{\"error\":{\"message\":", message);
    append_text(body, ",\"type\":",
                status >= HTTP_SERVER_ERROR        ? "server_error"
                : status == HTTP_TOO_MANY_REQUESTS ? "rate_limit_error"
                                                   : "invalid_request_error");
    append_text(body, ",\"param\":", field);
    append_text(body, ",\"code\":", code);
    buffer_append_text(body, "}}");
}

// Of a refusal, or else of what ended it while it ran.
static int failure_status(const osp_request *self) {
    const osp_status cause = self->failure.status;
    if (self->openai.status)
        return self->openai.status;
    if (cause == OSP_ERROR_BUDGET || cause == OSP_ERROR_STOPPED)
        return HTTP_UNAVAILABLE;
    return cause == OSP_ERROR_USAGE ? HTTP_BAD_REQUEST : HTTP_SERVER_ERROR;
}

static void append_failure(osp_request *self) {
    const openai_form *form = &self->openai;
    openai_append_error(&self->response, failure_status(self), form->code,
                        *form->parameter ? form->parameter : NULL, self->failure.message);
}

// ---- Parts of both

// Up to the opening of the list of choices.
static void append_opening(osp_request *self) {
    const openai_form *form = &self->openai;
    buffer_format(&self->response,
                  "{\"id\":\"%s-%016" PRIx64 "\",\"object\":\"%s\",\"created\":%" PRId64,
                  form->is_chat ? "chatcmpl" : "cmpl", form->id,
                  !form->is_chat  ? "text_completion"
                  : form->streams ? "chat.completion.chunk"
                                  : "chat.completion",
                  form->created);
    append_text(&self->response, ",\"model\":", self->reader->model_name);
    buffer_append_text(&self->response, ",\"choices\":[");
}

// From the end of that list on.
static void append_usage(osp_request *self) {
    const osp_usage used = self->usage;
    buffer_format(&self->response,
                  "],\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                  ",\"total_tokens\":%" PRId64
                  ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}}}",
                  used.prompt_tokens, used.new_tokens, used.prompt_tokens + used.new_tokens,
                  self->openai.is_in_batch ? 0 : used.cached_tokens);
}

// Its id has nine letters, since Mistral's templates refuse any other when it comes back.
static void append_call(osp_request *self, const osp_event *event) {
    buffer *json = &self->response;
    const int64_t number = self->choices[event->sequence].taken.calls - 1;
    const uint64_t key =
        random_derive(random_derive(self->openai.id, (uint64_t)event->sequence), (uint64_t)number);
    buffer_append_byte(json, '{');
    if (self->openai.streams)
        buffer_format(json, "\"index\":%" PRId64 ",", number);
    buffer_append_text(json, "\"id\":\"");
    for (uint64_t i = 0, rest = key; i < 9; i++, rest /= 52)
        buffer_append_byte(json, (char)((rest & 1 ? 'a' : 'A') + rest / 2 % 26));
    append_text(json, "\",\"type\":\"function\",\"function\":{\"name\":", event->tool_name);
    append_text(json, ",\"arguments\":", event->tool_arguments);
    buffer_append_text(json, "}}");
}

// A response has all of its calls in one message. `event` gets the reason that it finished.
static void append_calls(osp_request *self, osp_event *event) {
    buffer_append_text(&self->response, "\"tool_calls\":[");
    append_call(self, event);
    for (osp_event next;
         !self->openai.streams && request_choice_event(self, event->sequence, &next);) {
        buffer_append_byte(&self->response, ',');
        append_call(self, &next);
        event->finish_reason = next.finish_reason;
    }
    buffer_append_text(&self->response, "],");
}

static void append_message(osp_request *self, osp_event *event, bool opens) {
    buffer *json = &self->response;
    const bool streams = self->openai.streams;
    buffer_append_text(json, streams ? "\"delta\":{" : "\"message\":{\"refusal\":null,");
    const size_t start = json->size;
    if (opens)
        buffer_append_text(json, "\"role\":\"assistant\",");
    if (event->reasoning_bytes) {
        buffer_append_text(json, "\"reasoning_content\":");
        openai_append_string(json, event->reasoning, event->reasoning_bytes);
        buffer_append_byte(json, ',');
    }
    if (event->text_bytes || (opens && !event->tool_name)) {
        buffer_append_text(json, "\"content\":");
        openai_append_string(json, event->text, event->text_bytes);
        buffer_append_byte(json, ',');
    } else if (opens) {
        buffer_append_text(json, "\"content\":null,");
    }
    if (event->tool_name)
        append_calls(self, event);
    buffer_truncate(json, json->size - (json->size > start)); // the last comma
    buffer_append_byte(json, '}');
}

static void append_plain_text(osp_request *self, const osp_event *event, bool echoes) {
    buffer text = {0};
    if (echoes)
        openai_append_prompt(self, event->sequence, &text);
    buffer_append(&text, event->text, event->text_bytes);
    buffer_append_text(&self->response, "\"text\":");
    openai_append_string(&self->response, buffer_text(&text), text.size);
    self->response.failed |= text.failed;
    buffer_free(&text);
}

static void append_choice(osp_request *self, osp_event event) {
    choice *own = &self->choices[event.sequence];
    buffer *json = &self->response;
    const bool echoes = self->echoes && !own->is_opened;
    buffer_format(json, "{\"index\":%" PRId64 ",", event.sequence);
    if (self->openai.is_chat)
        append_message(self, &event, !own->is_opened);
    else
        append_plain_text(self, &event, echoes);
    buffer_append_text(json, ",\"logprobs\":");
    if (self->openai.has_logprobs && (event.token_count || echoes || !self->openai.streams))
        openai_append_logprobs(self, &event, echoes, json);
    else
        buffer_append_text(json, "null");
    append_text(json, ",\"finish_reason\":", event.finish_reason);
    buffer_append_byte(json, '}');
    own->is_opened = true;
}

// ---- A whole response

static int write_whole(osp_request *self) {
    osp_event event;
    self->gave_last_event = true;
    if (request_has_failed(self)) {
        append_failure(self);
        return failure_status(self);
    }
    append_opening(self);
    for (int64_t i = 0; i < self->choice_count && request_choice_event(self, i, &event); i++) {
        buffer_append_text(&self->response, i ? "," : "");
        append_choice(self, event);
    }
    append_usage(self);
    return HTTP_OK;
}

// ---- A stream

static void write_chunk(osp_request *self, osp_event event) {
    buffer_append_text(&self->response, "data: ");
    append_opening(self);
    append_choice(self, event);
    buffer_append_text(&self->response,
                       self->openai.streams_usage ? "],\"usage\":null}\n\n" : "]}\n\n");
}

// As at OpenAI, a chat's role comes before all else, and its reason to finish after.
static void write_chunks(osp_request *self, osp_event event) {
    const osp_event bare = {.sequence = event.sequence, .text = ""};
    osp_event ending = bare;
    if (self->openai.is_chat && !self->choices[event.sequence].is_opened)
        write_chunk(self, bare);
    if (self->openai.is_chat) {
        ending.finish_reason = event.finish_reason;
        event.finish_reason = NULL;
    }
    if (event.text_bytes || event.reasoning_bytes || event.tool_name || event.finish_reason ||
        (event.token_count && self->openai.has_logprobs))
        write_chunk(self, event);
    if (ending.finish_reason)
        write_chunk(self, ending);
}

static void write_stream_end(osp_request *self) {
    const bool failed = request_has_failed(self);
    if (failed || self->openai.streams_usage) {
        buffer_append_text(&self->response, "data: ");
        if (!failed)
            append_opening(self);
        (failed ? append_failure : append_usage)(self);
        buffer_append_text(&self->response, "\n\n");
    }
    buffer_append_text(&self->response, "data: [DONE]\n\n");
}

static int write_stream(osp_request *self) {
    for (osp_event event; request_next_event(self, &event);)
        if (event.is_last)
            write_stream_end(self);
        else
            write_chunks(self, event);
    return HTTP_OK;
}

bool openai_next_response(osp_request *self, osp_response *part) {
    static const char no_memory[] = "{\"error\":{\"message\":\"out of memory\",\"type\":"
                                    "\"server_error\",\"param\":null,\"code\":null}}";
    openai_form *form = &self->openai;
    if (self->gave_last_event || (!form->streams && !request_has_ended(self)))
        return false;
    buffer_free(&self->response);
    const int status = form->streams ? write_stream(self) : write_whole(self);
    *part = (osp_response){status, form->streams, self->gave_last_event,
                           buffer_text(&self->response), self->response.size};
    if (self->response.failed) {
        self->gave_last_event = true;
        queue_cancel(self);
        *part =
            (osp_response){HTTP_SERVER_ERROR, form->streams, true, no_memory, sizeof no_memory - 1};
    }
    const bool is_first = !form->has_begun;
    form->has_begun = true;
    return is_first || part->bytes;
}
