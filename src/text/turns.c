// Templates rewrite earlier turns: they drop reasoning, and move system prompts and tools. So a
// shorter conversation is not a prefix of a longer one, and only *tails* are compared: what the
// template itself writes after the last byte that came from a message.
#include "text/turns.h"

#include "text/row_fields.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

// ---- Rendering

static bool render(rendered_chat *self, int64_t count, const buffer *origins, bool prompt,
                   jinja_output *output, osp_error *error) {
    allowance *memory = self->memory;
    jinja_input input = {
        .constants = self->template->constants,
        .messages = self->talk->messages,
        .message_count = count,
        .origins = BUFFER_ITEMS(origins, uint8_t),
        .tools = self->talk->tools,
        .add_generation_prompt = prompt,
        .now = self->now,
        .limit_bytes = memory->limit_bytes - memory->held_bytes,
        .spent_steps = self->spent_steps,
    };
    bool ok = jinja_render(self->variant->parsed, &input, output, error);
    self->spent_steps = output->spent_steps;
    return allow_briefly(memory, output->peak_bytes, error) &&
           (ok || FAIL_WITHIN(error, "the chat template in %s", self->variant->file));
}

// The first byte in [begin, end) that has this origin, or `end`.
static size_t first_of(const jinja_output *output, text_origin origin, size_t begin, size_t end) {
    const char *found = memchr(buffer_text(&output->origins) + begin, (int)origin, end - begin);
    return found ? (size_t)(found - output->origins.data) : end;
}

// Just after the last such byte, or `begin`.
static size_t after_last_of(const jinja_output *output, text_origin origin, size_t begin,
                            size_t end) {
    const char *found = memrchr(buffer_text(&output->origins) + begin, (int)origin, end - begin);
    return found ? (size_t)(found - output->origins.data) + 1 : begin;
}

static bool keep_whole(rendered_chat *self, osp_error *error) {
    jinja_output *whole = &self->whole;
    if (!allow(self->memory, whole->held_bytes, error))
        return false;
    size_t size = whole->text.size;
    for (size_t begin, end = 0; (begin = first_of(whole, ORIGIN_OUTSIDE, end, size)) < size;) {
        for (end = begin; whole->origins.data[end] == ORIGIN_OUTSIDE;)
            end++;
        if (!allow(self->memory, 3 * sizeof(byte_range), error))
            return false;
        BUFFER_PUSH(&self->outside, byte_range, {begin, end});
    }
    return buffer_check(&self->outside, error);
}

bool chat_render(rendered_chat *self, bool add_generation_prompt, osp_error *error) {
    return render(self, self->talk->count, &self->talk->origins, add_generation_prompt,
                  &self->whole, error) &&
           keep_whole(self, error);
}

// As in transformers, a tag after the text shows where it ends, and whether the template trims it.
bool chat_render_unfinished(rendered_chat *self, osp_error *error) {
    static const char tag[] = "CONTINUE_FINAL_MESSAGE_TAG ";
    const conversation *talk = self->talk;
    json_object *last = json_object_array_get_idx(talk->messages, (size_t)talk->count - 1);
    json_object *content = row_field(last, "content");
    if (!json_object_is_type(content, json_type_string))
        return FAIL(error, OSP_ERROR_INPUT, "the last message has no text to continue");
    buffer tagged = {0};
    buffer_append(&tagged, json_object_get_string(content),
                  (size_t)json_object_get_string_len(content));
    buffer_append_text(&tagged, tag);
    bool ok = buffer_check(&tagged, error) &&
              allow(self->memory, 3 * (int64_t)tagged.size, error) &&
              (json_put_text(last, "content", tagged.data, tagged.size) || FAIL_MEMORY(error));
    buffer_free(&tagged);
    jinja_output *whole = &self->whole;
    if (!ok || !render(self, talk->count, &talk->origins, false, whole, error))
        return false;
    const char *text = buffer_text(&whole->text);
    size_t end = whole->text.size;
    while (end && strncmp(text + end - 1, tag, sizeof tag - 2))
        end--;
    if (!end--)
        return FAIL(
            error, OSP_ERROR_INPUT,
            "the chat template in %s leaves out the last message, so it cannot be continued",
            self->variant->file);
    if (text[end + sizeof tag - 2] != ' ')
        while (end && isspace((unsigned char)text[end - 1]))
            end--;
    buffer_truncate(&whole->text, end);
    buffer_truncate(&whole->origins, end);
    return keep_whole(self, error);
}

// ---- Tails

static size_t tail_start(const jinja_output *output, size_t end) {
    while (end && output->origins.data[end - 1] == ORIGIN_TEMPLATE)
        end--;
    return end;
}

// The tail of the first `count` messages. A template may well reject part of a conversation that
// it accepts whole; *known is then false.
static bool find_tail(rendered_chat *self, int64_t count, bool prompt, buffer *tail, bool *known,
                      osp_error *error) {
    jinja_output part = {0};
    osp_error fault = {0};
    *known = count && render(self, count, &self->talk->origins, prompt, &part, &fault);
    size_t start = *known ? tail_start(&part, part.text.size) : part.text.size;
    buffer_truncate(tail, 0);
    buffer_append(tail, buffer_text(&part.text) + start, part.text.size - start);
    jinja_output_free(&part);
    if (fault.status == OSP_ERROR_BUDGET || fault.status == OSP_ERROR_SYSTEM ||
        (fault.status && self->spent_steps == JINJA_BASE_STEPS)) {
        *error = fault;
        return false;
    }
    return buffer_check(tail, error) && allow(self->memory, 2 * (int64_t)tail->size, error);
}

// How many bytes of `tail` the template wrote again at `at`. Half of a <tag> does not count.
static size_t repeated_bytes(const jinja_output *whole, size_t at, const char *tail, size_t bytes) {
    size_t same = 0;
    while (same < bytes && at + same < whole->text.size &&
           whole->text.data[at + same] == tail[same] &&
           whole->origins.data[at + same] == ORIGIN_TEMPLATE)
        same++;
    const char *tag = same < bytes ? memrchr(tail, '<', same) : NULL;
    return tag && !memchr(tag, '>', (size_t)(tail + same - tag)) ? (size_t)(tag - tail) : same;
}

// ---- Turns

// What precedes a turn depends on who spoke before, so one look for each speaker is mostly enough.
typedef struct {
    bool sought, known;
    buffer tail;
    size_t gap_bytes; // of the turn for which it was sought
} header;

typedef struct {
    rendered_chat *chat;
    const jinja_span **passes; // for each message, the pass of a loop that wrote it, or NULL
    header headers[SPEAKER_COUNT + 1];
} finder;

static bool add_turn(rendered_chat *self, int64_t message, size_t begin, size_t end,
                     osp_error *error) {
    const jinja_output *whole = &self->whole;
    if (begin >= end)
        return true;
    // Some templates put a tool's answer inside the turn that called it. The assistant stops
    // somewhere before, and only a stop token tells where.
    size_t answer =
        first_of(whole, ORIGIN_OUTSIDE, first_of(whole, ORIGIN_ASSISTANT, begin, end), end);
    size_t content_end = answer < end ? begin : after_last_of(whole, ORIGIN_ASSISTANT, begin, end);
    if (!allow(self->memory, 3 * sizeof(turn), error))
        return false;
    const conversation *talk = self->talk;
    bool is_reply = message < 0 || message == talk->count - 1 ||
                    talk->speakers.data[message + 1] == SPEAKER_TOOL;
    BUFFER_PUSH(&self->turns, turn, {begin, answer, content_end, is_reply});
    return buffer_check(&self->turns, error);
}

static bool has_content(const rendered_chat *self, const jinja_span *span) {
    return span && first_of(&self->whole, ORIGIN_ASSISTANT, span->begin, span->end) < span->end;
}

// The gap is what the template wrote between the last message's text and this pass. The tail must
// agree with it; what is left of the tail is then the header.
static bool agrees(const header *before, const char *gap, size_t gap_bytes) {
    size_t shared = gap_bytes < before->tail.size ? gap_bytes : before->tail.size;
    return before->known && !memcmp(gap, before->tail.data, shared);
}

// Moves *begin past the header with which the pass begins. Leaves it if that cannot be told.
static bool skip_header(finder *self, const jinja_span *pass, size_t *begin, osp_error *error) {
    const jinja_output *whole = &self->chat->whole;
    const uint8_t *speakers = BUFFER_ITEMS(&self->chat->talk->speakers, uint8_t);
    header *before = &self->headers[pass->message ? speakers[pass->message - 1] : SPEAKER_COUNT];
    size_t anchor = tail_start(whole, pass->begin), gap_bytes = pass->begin - anchor;
    const char *gap = whole->text.data + anchor;
    if (!before->sought || (gap_bytes != before->gap_bytes && !agrees(before, gap, gap_bytes))) {
        before->sought = true;
        before->gap_bytes = gap_bytes;
        if (!find_tail(self->chat, pass->message, true, &before->tail, &before->known, error))
            return false;
    }
    if (!agrees(before, gap, gap_bytes))
        return true;
    *begin = pass->begin;
    if (gap_bytes < before->tail.size)
        *begin += repeated_bytes(whole, *begin, before->tail.data + gap_bytes,
                                 before->tail.size - gap_bytes);
    return true;
}

// Renders again with one message alone marked as the assistant's. Empty if it left no text.
static bool find_content(rendered_chat *self, int64_t message, byte_range *content,
                         osp_error *error) {
    buffer origins = {0};
    jinja_output marked = {0};
    for (int64_t i = 0; i < self->talk->count; i++)
        BUFFER_PUSH(&origins, uint8_t, i == message ? ORIGIN_ASSISTANT : ORIGIN_CONTEXT);
    bool ok = buffer_check(&origins, error) &&
              render(self, self->talk->count, &origins, false, &marked, error);
    content->begin = first_of(&marked, ORIGIN_ASSISTANT, 0, marked.text.size);
    content->end = after_last_of(&marked, ORIGIN_ASSISTANT, content->begin, marked.text.size);
    jinja_output_free(&marked);
    buffer_free(&origins);
    return ok;
}

// For templates that loop over indices or over messages of their own making. It takes three
// renderings for each turn.
static bool add_unlooped_turn(rendered_chat *self, int64_t message, byte_range content,
                              osp_error *error) {
    const jinja_output *whole = &self->whole;
    buffer tail = {0};
    bool known, ok = find_tail(self, message, true, &tail, &known, error);
    size_t anchor = tail_start(whole, content.begin);
    size_t begin = known ? anchor + repeated_bytes(whole, anchor, buffer_text(&tail), tail.size)
                         : content.begin;
    ok = ok && find_tail(self, message + 1, false, &tail, &known, error) &&
         add_turn(self, message, begin,
                  content.end + repeated_bytes(whole, content.end, buffer_text(&tail), tail.size),
                  error);
    buffer_free(&tail);
    return ok;
}

// Training on what is left of such a message would teach the model to say nothing.
static bool may_leave_no_text(const rendered_chat *self, int64_t index, osp_error *error) {
    json_object *message = json_object_array_get_idx(self->talk->messages, (size_t)index);
    json_object *calls = row_field(message, "tool_calls"),
                *content = row_filled_field(message, "content");
    bool has_calls = json_object_is_type(calls, json_type_array) && json_object_array_length(calls);
    bool has_text = json_object_is_type(content, json_type_string) &&
                    !strstr(json_object_get_string(content), "</think>");
    return (!has_calls && !has_text) ||
           FAIL(error, OSP_ERROR_INPUT,
                "the chat template in %s leaves out the %s of message %" PRId64 " (counted from 0)",
                self->variant->file, has_calls ? "tool calls" : "text", index);
}

static bool add_message_turn(finder *self, int64_t message, bool tagged, osp_error *error) {
    rendered_chat *chat = self->chat;
    const jinja_span *pass = self->passes[message];
    if (!has_content(chat, pass) && (pass || !tagged)) {
        byte_range content;
        if (!find_content(chat, message, &content, error))
            return false;
        if (content.begin < content.end)
            return tagged || add_unlooped_turn(chat, message, content, error);
        if (!may_leave_no_text(chat, message, error))
            return false;
    }
    if (tagged || !pass)
        return true;
    size_t begin = first_of(&chat->whole, ORIGIN_ASSISTANT, pass->begin, pass->end);
    return skip_header(self, pass, &begin, error) &&
           add_turn(chat, message, begin, pass->end, error);
}

// Some templates' generation tags take in the header, or a last EOS that belongs to no turn.
static bool add_tagged_turn(finder *self, const jinja_span *tag, osp_error *error) {
    const conversation *talk = self->chat->talk;
    if (tag->message < 0 ? talk->first_target || !has_content(self->chat, tag)
                         : tag->message < talk->first_target)
        return true;
    const jinja_span *pass = tag->message < 0 ? NULL : self->passes[tag->message];
    size_t begin = tag->begin;
    if (pass && pass->begin <= begin && begin < pass->end &&
        talk->speakers.data[tag->message] == SPEAKER_ASSISTANT &&
        !skip_header(self, pass, &begin, error))
        return false;
    return add_turn(self->chat, tag->message, begin > tag->begin ? begin : tag->begin, tag->end,
                    error);
}

static bool find_turns(finder *self, osp_error *error) {
    const rendered_chat *chat = self->chat;
    const jinja_span *spans = BUFFER_ITEMS(&chat->whole.spans, jinja_span);
    int64_t count = BUFFER_COUNT(&chat->whole.spans, jinja_span);
    // Of several loops over the messages, the one that wrote their text counts.
    for (int64_t i = 0; i < count; i++)
        if (!spans[i].generation && !has_content(chat, self->passes[spans[i].message]))
            self->passes[spans[i].message] = &spans[i];
    for (int64_t i = 0; i < count; i++)
        if (spans[i].generation && !add_tagged_turn(self, &spans[i], error))
            return false;
    bool tagged = chat->turns.size;
    for (int64_t i = chat->talk->first_target; i < chat->talk->count; i++)
        if (chat->talk->speakers.data[i] == SPEAKER_ASSISTANT &&
            !add_message_turn(self, i, tagged, error))
            return false;
    return true;
}

bool chat_find_turns(rendered_chat *self, osp_error *error) {
    if (!allow(self->memory, self->talk->count * 2 * (int64_t)sizeof(jinja_span *), error))
        return false;
    finder search = {.chat = self,
                     .passes = calloc((size_t)self->talk->count, sizeof(jinja_span *))};
    bool ok = search.passes ? find_turns(&search, error) : FAIL_MEMORY(error);
    for (int i = 0; i < COUNT_OF(search.headers); i++)
        buffer_free(&search.headers[i].tail);
    free(search.passes);
    return ok;
}

void rendered_chat_free(rendered_chat *self) {
    jinja_output_free(&self->whole);
    buffer_free(&self->outside);
    buffer_free(&self->turns);
}
