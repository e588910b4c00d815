#include "generate/output.h"

#include "base/decimal.h"
#include "base/sizes.h"
#include "base/utf8.h"

#include <string.h>

#define ANSWER_GAP "\n\n" // in a chat, after the reasoning

// Generous guesses for one token: its text, and what it takes of the line.
enum { TEXT_BYTES = 12, LINE_BYTES = 48, TOP_LINE_BYTES = 80 };

// A control token, and the part of the text that it wrote.
typedef struct {
    int32_t id;
    byte_range text;
} waiting_control;

// ---- Lifetime

completion_sizes completion_measure(const request_rules *rules, completion_form form,
                                    int64_t new_tokens) {
    const int64_t parsed = form != AS_TEXT, top = rules->top_logprobs;
    return (completion_sizes){
        .running = (request_rules_constrain(rules) ? CONSTRAINT_BYTES : 0) +
                   parsed * (REPLY_PARSER_BYTES + REPLY_COPIES * TEXT_BYTES * new_tokens),
        .held = new_tokens * ((1 + parsed) * TEXT_BYTES + 2 * top * (int64_t)sizeof(sampled_token)),
        .line = 2 * new_tokens * (LINE_BYTES + parsed * TEXT_BYTES + top * TOP_LINE_BYTES)};
}

int64_t completion_held_bytes(const completion *self) {
    const reply *parsed = &self->reply;
    return (int64_t)(self->token_room.capacity + self->text.capacity + self->top.capacity +
                     self->waiting.capacity + parsed->content.capacity +
                     parsed->reasoning.capacity + parsed->calls.capacity +
                     parsed->call_starts.capacity) +
           (self->parser ? reply_parser_bytes(self->parser) : 0) +
           (self->constraint ? CONSTRAINT_BYTES : 0);
}

// In place of any that it has. With `marks`, the value may follow reasoning.
static bool open_constraint(completion *self, const json_schema *schema, const reply_facts *marks,
                            osp_error *error) {
    const request_rules *rules = self->rules;
    request_defaults *shared = rules->defaults;
    if (!shared->index && !(shared->index = token_index_open(shared->words, error)))
        return false;
    const constraint_setting setting = {
        .schema = schema,
        .index = shared->index,
        .end_ids = rules->sampling.eos_ids,
        .end_count = rules->sampling.ignore_eos ? 0 : rules->sampling.eos_count,
        .format = marks,
        .stage = marks ? reply_first_stage(self->parser) : REPLY_AT_START,
        .may_call = self->form == AS_REPLY && rules->calls == CALLS_ALLOWED};
    constraint_close(self->constraint);
    return (self->constraint = constraint_open(&setting, error));
}

bool completion_begin(completion *self, const request_rules *rules, completion_form form,
                      const int32_t *prompt, int64_t prompt_tokens, osp_error *error) {
    const reply_setting setting = {prompt, prompt_tokens, rules->tools,
                                   form == AS_CHAT ? CALLS_NONE : rules->calls, rules->schema};
    self->form = form;
    self->rules = rules;
    self->words = rules->defaults->words;
    self->top_count = min64(rules->top_logprobs, rules->defaults->vocabulary);
    return request_rules_check_text(rules, error) &&
           (form == AS_TEXT ||
            ((self->format = encoder_reply_format(rules->defaults->encoder, error)) &&
             (self->parser = reply_parser_open(self->format, &setting, &self->reply, error)))) &&
           (!rules->schema ||
            open_constraint(self, rules->schema,
                            self->parser ? reply_format_describe(self->format) : NULL, error));
}

static void drop_constraint(completion *self) {
    constraint_close(self->constraint);
    self->constraint = NULL;
}

static void stop_running(completion *self) {
    reply_parser_close(self->parser);
    self->parser = NULL;
    drop_constraint(self);
}

void completion_free(completion *self) {
    sampled_token *given = self->token_room.data ? NULL : self->tokens;
    stop_running(self);
    reply_free(&self->reply);
    buffer_free(&self->token_room);
    buffer_free(&self->text);
    buffer_free(&self->top);
    buffer_free(&self->waiting);
    *self = (completion){.tokens = given};
}

bool completion_check(const completion *self, osp_error *error) {
    return !(self->token_room.failed || self->text.failed || self->top.failed ||
             self->waiting.failed || self->reply.failed) ||
           FAIL_MEMORY(error);
}

// ---- Calls of strict tools. The model chooses to make one, and the schema then takes over.

static bool constrain_call(completion *self, const buffer *start) {
    self->reply.failed |=
        start->failed || !open_constraint(self, self->rules->strict_calls, NULL, &(osp_error){0});
    return !self->reply.failed && constraint_take_text(self->constraint, start->data, start->size);
}

static void begin_strict_call(completion *self) {
    const request_rules *rules = self->rules;
    open_call call;
    if (!self->parser || !rules->strict_calls || self->parsed_bytes < self->text.size ||
        !reply_open_call(self->parser, &call) ||
        (call.name && !schema_is_strict(rules->tools, call.name)))
        return;
    buffer start = {0};
    if (call.name) {
        buffer_append_text(&start, "{\"name\":");
        append_json_string(&start, call.name, strlen(call.name));
        buffer_append_text(&start, ",\"arguments\":");
    }
    const size_t named_bytes = start.size;
    buffer_append(&start, call.body, call.body_bytes);
    // What the model has begun in another syntax is left out.
    if (!(self->is_in_strict_call = constrain_call(self, &start))) {
        buffer_truncate(&start, named_bytes);
        self->is_in_strict_call = constrain_call(self, &start);
    }
    if (self->is_in_strict_call)
        reply_take_over_call(self->parser, &start);
    else
        drop_constraint(self);
    buffer_free(&start);
}

// Returns whether the reply can go on.
static bool end_strict_call(completion *self) {
    self->is_in_strict_call = false;
    drop_constraint(self);
    return reply_hand_back_call(self->parser);
}

// ---- Tokens

// The parser gets only what no stop string can take back.
static void parse_clear_text(completion *self) {
    const char *text = buffer_text(&self->text);
    const waiting_control *next = BUFFER_ITEMS(&self->waiting, waiting_control);
    size_t clear = self->clear_bytes;
    while (clear && utf8_is_continuation(text[clear]))
        clear--;
    int64_t left = BUFFER_COUNT(&self->waiting, waiting_control);
    for (; left && next->text.end <= clear; left--, next++) {
        reply_add_text(self->parser, text + self->parsed_bytes,
                       next->text.begin - self->parsed_bytes);
        reply_add_control(self->parser, next->id);
        self->parsed_bytes = next->text.end;
    }
    clear = left && !self->finish && next->text.begin < clear ? next->text.begin : clear;
    reply_add_text(self->parser, text + self->parsed_bytes, clear - self->parsed_bytes);
    self->parsed_bytes = clear;
    if (left)
        memmove(self->waiting.data, next, (size_t)left * sizeof *next);
    buffer_truncate(&self->waiting, (size_t)left * sizeof *next);
}

static void parse(completion *self) {
    if (!self->parser || self->text.failed)
        return;
    const bool had_answer = self->reply.content.size;
    parse_clear_text(self);
    if (self->finish)
        reply_finish(self->parser, self->finish != FINISH_STOP || self->met_stop_string);
    if (!had_answer)
        self->leading_reasoning_bytes = self->reply.reasoning.size;
}

// False if a value under a schema has ended the reply.
static bool parse_and_go_on(completion *self) {
    parse(self);
    begin_strict_call(self);
    if (!self->constraint || !constraint_is_done(self->constraint))
        return true;
    self->clear_bytes = self->text.size;
    parse(self);
    return self->is_in_strict_call && end_strict_call(self);
}

static void spell(completion *self, int32_t id, const tokenizer *words) {
    const bool is_control = self->parser && reply_format_is_control(self->format, id);
    if (is_control && !tokenizer_is_special(words, id))
        token_decoder_finish(words, &self->decoder, &self->text);
    const size_t before = self->text.size;
    token_decoder_push(words, &self->decoder, id, &self->text);
    if (is_control)
        BUFFER_PUSH(&self->waiting, waiting_control, {id, {before, self->text.size}});
}

void completion_rank(completion *self, const float *logits, int64_t vocabulary) {
    sampled_token *top =
        self->top_count ? buffer_extend(&self->top, (size_t)self->top_count * sizeof *top) : NULL;
    if (top)
        sampling_rate(logits, vocabulary, 0, top, self->top_count);
}

void completion_add(completion *self, sampled_token token, const tokenizer *words,
                    const stop_strings *stops) {
    if (!self->tokens || self->token_room.data) {
        if (!buffer_extend(&self->token_room, sizeof token))
            return;
        self->tokens = BUFFER_ITEMS(&self->token_room, sampled_token);
    }
    self->tokens[self->count++] = token;
    if (!words)
        return;
    spell(self, token.token, words);
    stop_scan scan = stop_text_scan(stops, buffer_text(&self->text) + self->clear_bytes,
                                    self->text.size - self->clear_bytes);
    self->clear_bytes += scan.clear_bytes;
    if (self->constraint)
        constraint_advance(self->constraint, token.token);
    if ((self->met_stop_string = scan.stopped))
        buffer_truncate(&self->text, self->clear_bytes);
    if (scan.stopped || !parse_and_go_on(self))
        completion_finish(self, FINISH_STOP, NULL);
}

void completion_finish(completion *self, finish_reason reason, const tokenizer *words) {
    if (self->finish)
        return;
    self->finish = reason;
    if (words)
        token_decoder_finish(words, &self->decoder, &self->text);
    self->clear_bytes = self->text.size;
    parse(self);
    stop_running(self);
}

// ---- Text

// Marks that are special tokens leave no text, so a chat shows the parts that lie between them.
static bool shows_parts(const completion *self) {
    return self->form == AS_CHAT && reply_format_describe(self->format)->hides_marks;
}

static size_t answer_start(const completion *self) {
    const bool has_both =
        shows_parts(self) && self->leading_reasoning_bytes && self->reply.content.size;
    return has_both ? self->leading_reasoning_bytes + strlen(ANSWER_GAP) : 0;
}

const char *completion_take_text(completion *self, size_t *bytes) {
    const reply *parsed = &self->reply;
    const bool apart = shows_parts(self);
    const struct {
        const char *text;
        size_t bytes;
    } parts[] = {{parsed->reasoning.data, apart ? self->leading_reasoning_bytes : 0},
                 {ANSWER_GAP, answer_start(self) ? strlen(ANSWER_GAP) : 0},
                 {apart ? parsed->content.data : self->text.data,
                  apart ? parsed->content.size : self->clear_bytes}};
    for (size_t i = 0, skipped = self->shown_bytes; i < COUNT_OF(parts);
         skipped -= parts[i++].bytes) {
        if (skipped < parts[i].bytes) {
            self->shown_bytes += *bytes = parts[i].bytes - skipped;
            return parts[i].text + skipped;
        }
    }
    return NULL;
}

// ---- The line

static void append_top(const completion *self, buffer *line) {
    const sampled_token *top = BUFFER_ITEMS(&self->top, sampled_token);
    buffer spelling = {0};
    buffer_append_text(line, ",\"top_logprobs\":[");
    for (int64_t i = 0; i < BUFFER_COUNT(&self->top, sampled_token); i++) {
        token_decoder alone = {.started = true, .wrote = true};
        buffer_truncate(&spelling, 0);
        if (self->words) {
            token_decoder_push(self->words, &alone, top[i].token, &spelling);
            token_decoder_finish(self->words, &alone, &spelling);
        }
        buffer_format(line, "%s{\"token_id\":%d,\"token\":",
                      !i                    ? "["
                      : i % self->top_count ? ","
                                            : "],[",
                      top[i].token);
        append_json_string(line, buffer_text(&spelling), spelling.size);
        buffer_format(line, ",\"logprob\":%s}", decimal_round(top[i].logprob, 9).text);
    }
    buffer_append_text(line, self->top.size ? "]]" : "]");
    line->failed |= spelling.failed;
    buffer_free(&spelling);
}

bool completion_format(const completion *self, const char *problem, buffer *line,
                       osp_error *error) {
    static const char *const reasons[] = {
        [FINISH_STOP] = "stop", [FINISH_LENGTH] = "length", [FINISH_ERROR] = "error"};
    buffer_truncate(line, line->size - 1); // its closing brace; it has a field, the prompt
    buffer_append_text(line, ",\"generated_text\":");
    append_json_string(line, buffer_text(&self->text), self->text.size);
    if (self->form == AS_REPLY && self->reply.is_marked) {
        buffer_append_text(line, ",\"generated_message\":");
        reply_append_json(&self->reply, line);
    }
    buffer_append_text(line, ",\"token_ids\":[");
    for (int64_t i = 0; i < self->count; i++)
        buffer_format(line, "%s%d", i ? "," : "", self->tokens[i].token);
    buffer_append_text(line, "],\"logprobs\":[");
    for (int64_t i = 0; i < self->count; i++)
        buffer_format(line, "%s%s", i ? "," : "", decimal_round(self->tokens[i].logprob, 9).text);
    buffer_append_text(line, "]");
    if (self->top_count)
        append_top(self, line);
    buffer_format(line, ",\"finish_reason\":\"%s\"", reasons[self->finish]);
    if (answer_start(self))
        buffer_format(line, ",\"answer_start\":%zu", answer_start(self));
    if (problem) {
        buffer_append_text(line, ",\"error\":");
        append_json_string(line, problem, strlen(problem));
    }
    buffer_append_text(line, "}");
    return completion_check(self, error) && buffer_check(line, error);
}
