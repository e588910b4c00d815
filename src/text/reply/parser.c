// As transformers' ResponseParser: outside of a field, the earliest opening mark wins, and within
// one, only its closing mark counts. Text that could still become a mark waits. Unlike there, a
// field that comes again adds to its text, since a stream cannot take any back.
#include "text/reply/format.h"

#include "base/utf8.h"
#include "text/reply/values.h"
#include "text/row/fields.h"

#include <stdlib.h>
#include <string.h>

#define BREAK "\xef\xb7\x92" // U+FDD2, a noncharacter; within a mark, it keeps that from matching

enum { PROMPT_END_BYTES = 32 * 1024 }; // in which the start of the reply is looked for
enum { MARK_HEAP_KIB = 32, VALUE_HEAP_KIB = 128, VALUE_TREE_BYTES = 512 * 1024 };

// What a byte of the text is part of.
enum { OF_TEXT, OF_CONTROL, OF_SPECIAL, OF_BREAK, OF_PROMPT = 4 /* beside those */ };

// Where the content or the reasoning goes. White space at either end may be left out.
typedef struct {
    buffer *text;
    buffer blanks; // that wait for more text
    bool has_begun, skips_blanks;
} outlet;

struct reply_parser {
    const reply_format *format;
    reply_setting setting;
    reply *result;
    searcher searcher;
    buffer text, origins;  // with a uint8_t for each byte
    uint8_t now_adding;    // OF_PROMPT, or 0
    size_t ordinary_bytes; // at the end of the text
    size_t done;           // of the text, that has been given to a field

    const reply_field *field; // that is open, or NULL
    byte_range opening;       // its mark
    json_object *groups;      // that its marks captured, if it is of calls
    outlet outlets[2];        // by field_role
    buffer demanded_call;     // as plain JSON
    enum { CALL_IS_OWN, CALL_IS_TAKEN_OVER, CALL_IS_HANDED_BACK } call_state; // of the open one
    reply_stage first_stage;
};

// ---- Content and reasoning

static void write_character(outlet *self, const char *text, size_t bytes, bool strips, bool shown) {
    if (strips && jinja_space_bytes(text, bytes)) {
        if (self->has_begun && !self->skips_blanks && shown)
            buffer_append(&self->blanks, text, bytes);
        return;
    }
    self->has_begun = true;
    self->skips_blanks = false;
    if (shown) {
        buffer_append(self->text, self->blanks.data, self->blanks.size);
        buffer_append(self->text, text, bytes);
    }
    buffer_truncate(&self->blanks, 0);
}

static void write_text(reply_parser *self, field_role role, byte_range part, bool strips,
                       int last_shown) {
    for (size_t at = part.begin, end; at < part.end; at = end) {
        for (end = at + 1; end < part.end && utf8_is_continuation(self->text.data[end]);)
            end++;
        const int origin = (uint8_t)self->origins.data[at];
        if ((origin & ~OF_PROMPT) <= last_shown)
            write_character(&self->outlets[role], self->text.data + at, end - at, strips,
                            !(origin & OF_PROMPT));
    }
}

static const reply_field *present_field(const reply_parser *self) {
    return self->field ? self->field : self->format->implicit;
}

// Gives the text up to `end` to the field that is open.
static void advance(reply_parser *self, size_t end) {
    const reply_field *field = present_field(self);
    json_object *strip = field ? row_field(row_field(field->spec, "content_args"), "strip") : NULL;
    if (field && field->role <= ROLE_REASONING)
        write_text(self, field->role, (byte_range){self->done, end},
                   !strip || json_object_get_boolean(strip) || self->setting.answer_is_json,
                   OF_CONTROL);
    self->done = end;
}

// ---- Calls

static bool parse_calls(reply_parser *self, const buffer *body, json_object *spec) {
    searcher tags;
    value_reader reader = {&tags, VALUE_TREE_BYTES,
                           .failed = !searcher_open(&tags, VALUE_HEAP_KIB)};
    const bool valid =
        !reader.failed && calls_parse(&reader, (text_span){buffer_text(body), body->size}, spec,
                                      self->groups, self->setting.tools, self->result);
    self->result->failed |= reader.failed || tags.failed || body->failed;
    searcher_close(&tags);
    return valid;
}

static void append_unbroken(const reply_parser *self, byte_range part, buffer *body) {
    for (size_t at = part.begin; at < part.end; at++)
        if ((self->origins.data[at] & ~OF_PROMPT) != OF_BREAK)
            buffer_append_byte(body, self->text.data[at]);
}

static void keep_call_as_content(reply_parser *self, size_t end) {
    write_text(self, ROLE_CONTENT, (byte_range){self->opening.begin, end}, true, OF_SPECIAL);
}

// The text from the opening mark to `done` is the body, and its closing mark ends at `end`.
static void close_call(reply_parser *self, size_t end, bool may_be_whole) {
    if (self->call_state == CALL_IS_HANDED_BACK)
        return;
    buffer body = {0};
    append_unbroken(self, (byte_range){self->opening.end, self->done}, &body);
    if (!may_be_whole || !parse_calls(self, &body, self->field->spec))
        keep_call_as_content(self, end);
    buffer_free(&body);
}

// Searches again, since others may have come between.
static void note_groups(reply_parser *self, const pcre2_code *mark, size_t from) {
    value_reader reader = {&self->searcher, .room_bytes = VALUE_TREE_BYTES};
    if (search(&self->searcher, mark, self->text.data, self->text.size, from, false,
               &(byte_range){0}) == MARK_FOUND)
        value_put_groups(&reader, mark, self->text.data, self->groups);
    self->result->failed |= reader.failed;
}

// ---- Fields

static void open_field(reply_parser *self, const reply_field *field, byte_range mark) {
    json_object *join = row_field(field->spec, "join");
    self->field = field;
    self->opening = mark;
    self->call_state = CALL_IS_OWN;
    self->result->is_marked = true;
    if (field->role == ROLE_CALLS) {
        json_object_put(self->groups);
        self->result->failed |= !(self->groups = json_object_new_object());
        note_groups(self, field->open, mark.begin);
    } else if (field->role != ROLE_OTHER && is_text(join) &&
               self->outlets[field->role].text->size) {
        outlet *to = &self->outlets[field->role];
        buffer_truncate(&to->blanks, 0);
        buffer_append(&to->blanks, json_object_get_string(join), text_bytes(join));
        to->skips_blanks = true;
    }
}

static void close_field(reply_parser *self, byte_range mark) {
    if (self->field && self->field->role == ROLE_CALLS) {
        note_groups(self, self->field->close, mark.begin);
        close_call(self, mark.end, true);
    }
    self->field = NULL;
}

static bool may_open(const reply_parser *self, const reply_field *field) {
    return !self->field && (field->role != ROLE_CALLS ||
                            (self->setting.calls == CALLS_ALLOWED &&
                             (self->setting.tools || !row_field(field->spec, "needs_tools"))));
}

typedef struct {
    const reply_field *field; // NULL if there is no mark
    bool opens;
    byte_range mark;
    size_t held; // from here on, the text could still become a mark
} next_mark;

static void consider(reply_parser *self, const reply_field *field, bool opens, bool may_grow,
                     next_mark *best) {
    const pcre2_code *mark = opens ? field->open : field->close;
    byte_range found;
    const finding outcome = mark ? search(&self->searcher, mark, self->text.data, self->text.size,
                                          self->done, may_grow, &found)
                                 : MARK_ABSENT;
    if (outcome == MARK_PENDING && found.begin < best->held)
        best->held = found.begin;
    // An empty mark that would lead nowhere does not count.
    const bool is_idle = outcome == MARK_FOUND && found.end == self->done &&
                         (opens ? self->opening.begin == self->done : !self->field);
    if (outcome == MARK_FOUND && !is_idle &&
        (!best->field || found.begin < best->mark.begin ||
         (found.begin == best->mark.begin && found.end > best->mark.end)))
        *best = (next_mark){field, opens, found, best->held};
}

static next_mark find_next_mark(reply_parser *self, bool may_grow) {
    const reply_format *format = self->format;
    next_mark best = {.held = self->text.size};
    for (const reply_field *each = format->fields; each < format->fields + format->field_count;
         each++)
        if (may_open(self, each))
            consider(self, each, true, may_grow, &best);
    if (present_field(self))
        consider(self, present_field(self), false, may_grow, &best);
    if (may_grow && best.mark.begin >= best.held)
        best.field = NULL;
    return best;
}

static bool is_within_json(const reply_parser *self) {
    return self->setting.answer_is_json && self->outlets[ROLE_CONTENT].text->size;
}

static bool has_failed(const reply_parser *self) {
    return self->text.failed || self->origins.failed || self->result->failed;
}

static void parse(reply_parser *self, bool may_grow) {
    while (self->text.size && !has_failed(self) && self->call_state != CALL_IS_TAKEN_OVER) {
        const next_mark next = is_within_json(self) ? (next_mark){.held = self->text.size}
                                                    : find_next_mark(self, may_grow);
        advance(self, next.field ? next.mark.begin : next.held);
        if (is_within_json(self))
            advance(self, self->text.size);
        if (!next.field || is_within_json(self))
            return;
        if (next.opens)
            open_field(self, next.field, next.mark);
        else
            close_field(self, next.mark);
        self->done = next.mark.end;
    }
}

// ---- Adding text

// Of what the text has grown by.
static void note_origin(reply_parser *self, int origin) {
    const size_t bytes = self->text.size - self->origins.size;
    char *fresh = self->text.failed ? NULL : buffer_extend(&self->origins, bytes);
    if (fresh)
        memset(fresh, origin | self->now_adding, bytes);
}

// Whether the ordinary text so far, and then `last`, would spell a control token.
static bool would_spell_control(const reply_parser *self, const char *last, size_t bytes) {
    const reply_facts *facts = &self->format->facts;
    for (const control_token *each = facts->controls; each < facts->controls + facts->control_count;
         each++) {
        const size_t before = each->bytes - bytes;
        if (each->bytes > bytes && before <= self->ordinary_bytes &&
            !memcmp(each->text + before, last, bytes) &&
            !memcmp(each->text, self->text.data + self->text.size - before, before))
            return true;
    }
    return false;
}

static void append_ordinary(reply_parser *self, const char *text, size_t bytes) {
    for (size_t at = 0, end; at < bytes && !has_failed(self); at = end) {
        for (end = at + 1; end < bytes && utf8_is_continuation(text[end]);)
            end++;
        if (would_spell_control(self, text + at, end - at)) {
            buffer_append_text(&self->text, BREAK);
            note_origin(self, OF_BREAK);
        }
        buffer_append(&self->text, text + at, end - at);
        note_origin(self, OF_TEXT);
        self->ordinary_bytes += end - at;
    }
}

static void append_control(reply_parser *self, int32_t id) {
    const tokenizer *words = self->format->words;
    token_decoder alone = {.started = true, .wrote = true};
    token_decoder_push(words, &alone, id, &self->text);
    token_decoder_finish(words, &alone, &self->text);
    note_origin(self, tokenizer_is_special(words, id) ? OF_SPECIAL : OF_CONTROL);
    self->ordinary_bytes = 0;
}

static void note_failures(reply_parser *self) {
    reply *result = self->result;
    result->failed = has_failed(self) || self->searcher.failed || result->content.failed ||
                     result->reasoning.failed || result->calls.failed ||
                     result->call_starts.failed || self->outlets[0].blanks.failed ||
                     self->outlets[1].blanks.failed;
}

void reply_add_text(reply_parser *self, const char *text, size_t bytes) {
    append_ordinary(self, text, bytes);
    if (bytes)
        parse(self, true);
    note_failures(self);
}

void reply_add_control(reply_parser *self, int32_t id) {
    append_control(self, id);
    parse(self, true);
    note_failures(self);
}

void reply_finish(reply_parser *self, bool cut_short) {
    if (self->call_state == CALL_IS_TAKEN_OVER)
        reply_hand_back_call(self);
    parse(self, false);
    if (self->field && self->field->role == ROLE_CALLS && !has_failed(self)) {
        while (self->done > self->opening.end && self->origins.data[self->done - 1] == OF_SPECIAL)
            self->done--; // the end token
        // Only JSON shows by itself whether it is whole.
        close_call(self, self->done,
                   !cut_short || row_field_is(self->field->spec, "content", "json"));
    }
    if (self->demanded_call.size && !parse_calls(self, &self->demanded_call, NULL))
        buffer_append(&self->result->content, self->demanded_call.data, self->demanded_call.size);
    note_failures(self);
}

// ---- Taking a call over. `done` stays where that happened, and no mark is looked for.

bool reply_open_call(const reply_parser *self, open_call *call) {
    if (!self->field || self->field->role != ROLE_CALLS || self->call_state != CALL_IS_OWN)
        return false;
    *call = (open_call){json_object_get_string(json_object_object_get(self->groups, "name")),
                        self->text.data + self->opening.end, self->text.size - self->opening.end};
    return true;
}

void reply_take_over_call(reply_parser *self, const buffer *start) {
    buffer_append(&self->demanded_call, start->data, start->size);
    self->call_state = CALL_IS_TAKEN_OVER;
    self->done = self->text.size;
}

bool reply_hand_back_call(reply_parser *self) {
    const bool is_own_way = row_field_is(self->field->spec, "content", "json") &&
                            self->field->close && !json_object_object_get(self->groups, "name");
    if (self->groups)
        json_object_object_del(self->groups, "name");
    if (!has_failed(self)) {
        append_unbroken(self, (byte_range){self->done, self->text.size}, &self->demanded_call);
        if (!parse_calls(self, &self->demanded_call, NULL))
            keep_call_as_content(self, self->text.size);
    }
    buffer_truncate(&self->demanded_call, 0);
    self->call_state = CALL_IS_HANDED_BACK;
    self->done = self->text.size;
    note_failures(self);
    return is_own_way;
}

// ---- The prompt

static void append_prompt_end(reply_parser *self) {
    const tokenizer *words = self->format->words;
    const int32_t *ids = self->setting.prompt;
    buffer piece = {0};
    int64_t first = self->setting.prompt_tokens;
    while (first && piece.size < PROMPT_END_BYTES && !piece.failed)
        tokenizer_append_bytes(words, ids[--first], &piece);
    token_decoder decoder = {0};
    for (int64_t i = first; i < self->setting.prompt_tokens; i++) {
        const bool is_control = reply_format_is_control(self->format, ids[i]);
        buffer_truncate(&piece, 0);
        token_decoder_push(words, &decoder, ids[i], &piece);
        if (is_control)
            append_control(self, ids[i]);
        else
            append_ordinary(self, piece.data, piece.size);
    }
    self->result->failed |= piece.failed;
    buffer_free(&piece);
}

static bool ends_with(const buffer *whole, const char *mark) {
    const text_span text = span_strip((text_span){buffer_text(whole), whole->size});
    const text_span end = span_strip((text_span){mark, mark ? strlen(mark) : 0});
    return end.bytes && end.bytes <= text.bytes &&
           !memcmp(text.text + text.bytes - end.bytes, end.text, end.bytes);
}

static void drop_start(buffer *text, size_t bytes) {
    buffer rest = {0};
    buffer_append(&rest, buffer_text(text) + bytes, text->size - bytes);
    buffer_free(text);
    *text = rest;
}

static void take_prompt(reply_parser *self) {
    const reply_framing *framing = &self->format->facts.framing;
    self->now_adding = OF_PROMPT;
    append_prompt_end(self);
    self->now_adding = 0;
    self->ordinary_bytes = 0;
    if (has_failed(self))
        return;
    self->first_stage = ends_with(&self->text, framing->reasoning_open)    ? REPLY_IN_REASONING
                        : ends_with(&self->text, framing->reasoning_close) ? REPLY_PAST_REASONING
                                                                           : REPLY_AT_START;
    size_t start = self->text.size;
    for (byte_range found = {1, 0};
         found.begin != found.end &&
         search(&self->searcher, self->format->anchor, buffer_text(&self->text), self->text.size,
                found.end, false, &found) == MARK_FOUND;)
        start = found.end;
    drop_start(&self->text, start);
    drop_start(&self->origins, start);
    parse(self, true);
    if (self->field && self->field->role == ROLE_REASONING)
        self->first_stage = REPLY_IN_REASONING;
}

// ---- Lifetime

reply_parser *reply_parser_open(const reply_format *format, const reply_setting *setting,
                                reply *result, osp_error *error) {
    reply_parser *self = calloc(1, sizeof *self);
    if (self && searcher_open(&self->searcher, MARK_HEAP_KIB)) {
        self->format = format;
        self->setting = *setting;
        self->result = result;
        self->opening.begin = SIZE_MAX;
        self->outlets[ROLE_CONTENT].text =
            setting->calls == CALLS_REQUIRED ? &self->demanded_call : &result->content;
        self->outlets[ROLE_REASONING].text = &result->reasoning;
        result->is_marked = format->facts.is_known || setting->calls == CALLS_REQUIRED;
        take_prompt(self);
        note_failures(self);
        if (!result->failed)
            return self;
    }
    reply_parser_close(self);
    (void)FAIL_MEMORY(error);
    return NULL;
}

void reply_parser_close(reply_parser *self) {
    if (!self)
        return;
    searcher_close(&self->searcher);
    buffer_free(&self->text);
    buffer_free(&self->origins);
    buffer_free(&self->outlets[ROLE_CONTENT].blanks);
    buffer_free(&self->outlets[ROLE_REASONING].blanks);
    buffer_free(&self->demanded_call);
    json_object_put(self->groups);
    free(self);
}

int64_t reply_parser_bytes(const reply_parser *self) {
    return REPLY_PARSER_BYTES +
           (int64_t)(self->text.capacity + self->origins.capacity + self->demanded_call.capacity);
}

reply_stage reply_first_stage(const reply_parser *self) {
    return self->first_stage;
}
