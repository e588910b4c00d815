// A choice's results only ever grow, so an event is what lies past the part that has been taken.
#include "requests/request.h"

#include <assert.h>

static_assert(sizeof(osp_token) == sizeof(sampled_token) &&
                  offsetof(osp_token, logprob) == offsetof(sampled_token, logprob),
              "events point into a completion's tokens");

static const char *take_text(const buffer *text, size_t end, size_t *taken, size_t *bytes) {
    *bytes = end - *taken;
    *taken = end;
    return buffer_text(text) + end - *bytes;
}

static void take_tokens(choice *self, osp_event *event) {
    const completion *result = &self->result;
    event->token_count = (size_t)(result->count - self->taken.tokens);
    event->likeliest_count = (size_t)result->top_count;
    if (event->token_count)
        event->tokens = (const osp_token *)result->tokens + self->taken.tokens;
    if (event->token_count && result->top_count)
        event->likeliest =
            BUFFER_ITEMS(&result->top, osp_token) + self->taken.tokens * result->top_count;
    self->taken.tokens = result->count;
}

bool request_choice_event(osp_request *self, int64_t index, osp_event *event) {
    choice *own = &self->choices[index];
    const completion *result = &own->result;
    const reply *parsed = &result->reply;
    const bool is_reply = request_prompt_of(self, index)->form != AS_TEXT;
    const int64_t calls = min64(parsed->call_count, self->ends_at_first_call ? 1 : INT64_MAX);
    *event = (osp_event){.sequence = index};
    if (own->taken.finish)
        return false;
    event->text = take_text(is_reply ? &parsed->content : &result->text,
                            is_reply ? parsed->content.size : result->clear_bytes,
                            &own->taken.text_bytes, &event->text_bytes);
    event->reasoning = take_text(&parsed->reasoning, parsed->reasoning.size,
                                 &own->taken.reasoning_bytes, &event->reasoning_bytes);
    take_tokens(own, event);
    if (own->taken.calls < calls) {
        const tool_call call = reply_call(parsed, own->taken.calls++);
        event->tool_name = call.name;
        event->tool_arguments = call.arguments;
    }
    own->taken.finish = result->finish && own->taken.calls == calls;
    if (own->taken.finish)
        event->finish_reason = result->finish == FINISH_LENGTH ? "length"
                               : calls                         ? "tool_calls"
                                                               : "stop";
    return event->token_count || event->text_bytes || event->reasoning_bytes || event->tool_name ||
           event->finish_reason;
}

bool request_next_event(osp_request *self, osp_event *event) {
    const bool failed = request_has_failed(self);
    for (int64_t i = 0; i < self->started && !failed; i++) {
        if (request_choice_event(self, self->event_choice, event))
            return true;
        self->event_choice = (self->event_choice + 1) % self->started;
    }
    if (self->gave_last_event || !request_has_ended(self))
        return false;
    self->gave_last_event = true;
    *event = (osp_event){.text = "",
                         .reasoning = "",
                         .is_last = true,
                         .usage = self->usage,
                         .error = failed ? &self->failure : NULL};
    return true;
}
