// Templates rewrite earlier turns: they drop reasoning, and move system prompts and tools. So a
// shorter conversation is not a prefix of a longer one, and only *tails* are compared: what the
// template itself writes after the last byte that came from a message.
#include "text/chat/turns.h"

#include "base/bytes.h"

#include <stdlib.h>
#include <string.h>

// ---- Rendering

static bool render(rendered_chat *self, int64_t count, const buffer *origins, bool prompt,
                   jinja_output *output, osp_error *error) {
    allowance *memory = self->talk.memory;
    jinja_input input = {
        .constants = self->template->constants,
        .messages = self->talk.messages,
        .message_count = count,
        .origins = BUFFER_ITEMS(origins, uint8_t),
        .tools = self->talk.tools,
        .documents = self->talk.documents,
        .variables = self->talk.variables,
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
    const char *found =
        bytes_find_last(buffer_text(&output->origins) + begin, (int)origin, end - begin);
    return found ? (size_t)(found - output->origins.data) + 1 : begin;
}

bool chat_find_outside(rendered_chat *self, osp_error *error) {
    const jinja_output *whole = &self->whole;
    size_t size = whole->text.size;
    for (size_t begin, end = 0; (begin = first_of(whole, ORIGIN_OUTSIDE, end, size)) < size;) {
        for (end = begin; whole->origins.data[end] == ORIGIN_OUTSIDE;)
            end++;
        if (!allow(self->talk.memory, 3 * sizeof(byte_range), error))
            return false;
        BUFFER_PUSH(&self->outside, byte_range, {begin, end});
    }
    return buffer_check(&self->outside, error);
}

bool chat_render(rendered_chat *self, bool add_generation_prompt, osp_error *error) {
    self->prompted = add_generation_prompt;
    return render(self, self->talk.count, &self->talk.origins, self->prompted, &self->whole,
                  error) &&
           allow(self->talk.memory, self->whole.held_bytes, error);
}

bool chat_must_stop(const rendered_chat *self, const osp_error *fault) {
    return fault->status == OSP_ERROR_BUDGET || fault->status == OSP_ERROR_SYSTEM ||
           self->spent_steps == JINJA_BASE_STEPS;
}

// ---- Tails

size_t tail_start(const jinja_output *output, size_t end) {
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
    *known = count && render(self, count, &self->talk.origins, prompt, &part, &fault);
    size_t start = *known ? tail_start(&part, part.text.size) : part.text.size;
    buffer_truncate(tail, 0);
    buffer_append(tail, buffer_text(&part.text) + start, part.text.size - start);
    jinja_output_free(&part);
    if (fault.status && chat_must_stop(self, &fault)) {
        *error = fault;
        return false;
    }
    return buffer_check(tail, error) && allow(self->talk.memory, 2 * (int64_t)tail->size, error);
}

// How many bytes of `tail` the template wrote again at `at`. Half of a <tag> does not count.
static size_t repeated_bytes(const jinja_output *whole, size_t at, const char *tail, size_t bytes) {
    size_t same = 0;
    while (same < bytes && at + same < whole->text.size &&
           whole->text.data[at + same] == tail[same] &&
           whole->origins.data[at + same] == ORIGIN_TEMPLATE)
        same++;
    const char *tag = same < bytes ? bytes_find_last(tail, '<', same) : NULL;
    return tag && !memchr(tag, '>', (size_t)(tail + same - tag)) ? (size_t)(tag - tail) : same;
}

// ---- Turns

// The template's text before a turn. It depends on who spoke before, so it is cached by speaker.
typedef struct {
    bool sought, known;
    buffer tail;
    size_t gap_bytes; // of the turn for which it was sought
} header;

typedef struct {
    rendered_chat *chat;
    const jinja_span **iterations; // for each message, that of the loop which wrote it, or NULL
    header headers[SPEAKER_COUNT + 1];
    bool skips_some; // not every message of the assistant is trained on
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
    if (!allow(self->talk.memory, 3 * sizeof(turn), error))
        return false;
    const conversation *talk = &self->talk;
    bool is_reply = message < 0 || (message == talk->count - 1
                                        ? !self->prompted
                                        : facts_at(talk, message + 1)->speaker == SPEAKER_TOOL);
    BUFFER_PUSH(&self->turns, turn, {begin, answer, content_end, is_reply});
    // And it goes on after the last such answer.
    size_t resumed =
        first_of(whole, ORIGIN_ASSISTANT, after_last_of(whole, ORIGIN_OUTSIDE, answer, end), end);
    return buffer_check(&self->turns, error) && add_turn(self, message, resumed, end, error);
}

static bool has_content(const rendered_chat *self, const jinja_span *span) {
    return span && first_of(&self->whole, ORIGIN_ASSISTANT, span->begin, span->end) < span->end;
}

// The gap is what the template wrote between the last message's text and this iteration. The tail
// must agree with it; what is left of the tail is then the header.
static bool agrees(const header *before, const char *gap, size_t gap_bytes) {
    size_t shared = gap_bytes < before->tail.size ? gap_bytes : before->tail.size;
    return before->known && !memcmp(gap, before->tail.data, shared);
}

// Moves *begin past the header with which the iteration begins. Leaves it if that cannot be told.
static bool skip_header(finder *self, const jinja_span *iteration, size_t *begin,
                        osp_error *error) {
    const jinja_output *whole = &self->chat->whole;
    header *before =
        &self->headers[iteration->message
                           ? facts_at(&self->chat->talk, iteration->message - 1)->speaker
                           : SPEAKER_COUNT];
    size_t anchor = tail_start(whole, iteration->begin), gap_bytes = iteration->begin - anchor;
    const char *gap = whole->text.data + anchor;
    if (!before->sought || (gap_bytes != before->gap_bytes && !agrees(before, gap, gap_bytes))) {
        before->sought = true;
        before->gap_bytes = gap_bytes;
        if (!find_tail(self->chat, iteration->message, true, &before->tail, &before->known, error))
            return false;
    }
    if (!agrees(before, gap, gap_bytes))
        return true;
    *begin = iteration->begin;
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
    for (int64_t i = 0; i < self->talk.count; i++)
        BUFFER_PUSH(&origins, uint8_t, i == message ? ORIGIN_ASSISTANT : ORIGIN_CONTEXT);
    bool ok = buffer_check(&origins, error) &&
              render(self, self->talk.count, &origins, self->prompted, &marked, error);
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

static bool add_message_turn(finder *self, int64_t message, bool tagged, osp_error *error) {
    rendered_chat *chat = self->chat;
    const jinja_span *iteration = self->iterations[message];
    if (!has_content(chat, iteration) && (iteration || !tagged)) {
        byte_range content;
        if (!find_content(chat, message, &content, error))
            return false;
        if (content.begin < content.end)
            return tagged || add_unlooped_turn(chat, message, content, error);
    }
    if (tagged || !iteration)
        return true;
    size_t begin = first_of(&chat->whole, ORIGIN_ASSISTANT, iteration->begin, iteration->end);
    return skip_header(self, iteration, &begin, error) &&
           add_turn(chat, message, begin, iteration->end, error);
}

// Some templates' generation tags take in the header, or a last EOS that belongs to no turn.
static bool add_tagged_turn(finder *self, const jinja_span *tag, osp_error *error) {
    const conversation *talk = &self->chat->talk;
    if (tag->message < 0 ? self->skips_some || !has_content(self->chat, tag)
                         : facts_at(talk, tag->message)->untrained)
        return true;
    const jinja_span *iteration = tag->message < 0 ? NULL : self->iterations[tag->message];
    size_t begin = tag->begin;
    if (iteration && iteration->begin <= begin && begin < iteration->end &&
        is_assistant(talk, tag->message) && !skip_header(self, iteration, &begin, error))
        return false;
    return add_turn(self->chat, tag->message, begin > tag->begin ? begin : tag->begin, tag->end,
                    error);
}

static bool find_trained_turns(finder *self, osp_error *error) {
    const rendered_chat *chat = self->chat;
    const conversation *talk = &chat->talk;
    for (int64_t i = 0; i < talk->count; i++)
        self->skips_some |= facts_at(talk, i)->untrained;
    for (int64_t i = 0; i < BUFFER_COUNT(&chat->whole.spans, jinja_span); i++) {
        const jinja_span *span = BUFFER_ITEMS(&chat->whole.spans, jinja_span) + i;
        if (span->generation && !add_tagged_turn(self, span, error))
            return false;
    }
    bool tagged = chat->turns.size;
    for (int64_t i = 0; i < talk->count; i++)
        if (is_assistant(talk, i) && !facts_at(talk, i)->untrained &&
            !add_message_turn(self, i, tagged, error))
            return false;
    return true;
}

static bool finder_begin(finder *self, rendered_chat *chat, osp_error *error) {
    *self = (finder){.chat = chat};
    buffer_truncate(&chat->turns, 0);
    if (!allow(chat->talk.memory, chat->talk.count * 2 * (int64_t)sizeof(jinja_span *), error))
        return false;
    if (!(self->iterations = calloc((size_t)chat->talk.count, sizeof(jinja_span *))))
        return FAIL_MEMORY(error);
    // Of several loops over the messages, the one that wrote their text counts.
    const jinja_span *spans = BUFFER_ITEMS(&chat->whole.spans, jinja_span);
    for (int64_t i = 0; i < BUFFER_COUNT(&chat->whole.spans, jinja_span); i++)
        if (!spans[i].generation && !has_content(chat, self->iterations[spans[i].message]))
            self->iterations[spans[i].message] = &spans[i];
    return true;
}

static bool finder_end(finder *self, bool ok) {
    for (int i = 0; i < COUNT_OF(self->headers); i++)
        buffer_free(&self->headers[i].tail);
    free(self->iterations);
    return ok;
}

bool chat_find_turns(rendered_chat *self, osp_error *error) {
    finder search;
    return finder_end(&search,
                      finder_begin(&search, self, error) && find_trained_turns(&search, error));
}

bool chat_find_turn(rendered_chat *self, int64_t message, osp_error *error) {
    finder search;
    return finder_end(&search, finder_begin(&search, self, error) &&
                                   add_message_turn(&search, message, false, error));
}

void rendered_chat_free(rendered_chat *self) {
    json_object_put(self->talk.messages);
    json_object_put(self->talk.tools);
    self->talk = (conversation){0};
    jinja_output_free(&self->whole);
    buffer_free(&self->outside);
    buffer_free(&self->turns);
}
