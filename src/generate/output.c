#include "generate/output.h"

#include "base/decimal.h"
#include "base/json.h"
#include "base/sizes.h"

#include <string.h>

static bool is_mark(completion *self, const tokenizer *words, int32_t id, const char *mark) {
    const size_t before = self->text.size;
    token_decoder_push(words, &(token_decoder){0}, id, &self->text);
    const bool same = !strcmp(buffer_text(&self->text) + before, mark);
    buffer_truncate(&self->text, before);
    return same;
}

// Some models end their reasoning with a special token, which leaves no text. gpt-oss writes
// several messages, each under a header that names its channel, and the last is the answer.
static void follow_mark(completion *self, const tokenizer *words, int32_t id) {
    static const struct {
        const char *mark;
        unsigned from, to;
        bool begins_answer;
    } marks[] = {
        {"<|channel|>", OUTSIDE_CHANNELS, IN_CHANNEL_HEADER, false},
        {"<|message|>", IN_CHANNEL_HEADER, IN_CHANNEL, true},
        {"<|end|>", IN_CHANNEL, IN_CHANNEL_HEADER, false},
        {"<channel|>", OUTSIDE_CHANNELS, OUTSIDE_CHANNELS, true}, // Gemma 4
        {"[/THINK]", OUTSIDE_CHANNELS, OUTSIDE_CHANNELS, true},   // Mistral
    };
    for (int i = 0; i < COUNT_OF(marks); i++) {
        if (marks[i].from != self->channel || !is_mark(self, words, id, marks[i].mark))
            continue;
        self->channel = marks[i].to;
        if (marks[i].begins_answer && self->text.size) {
            token_decoder_finish(words, &self->decoder, &self->text);
            buffer_append_text(&self->text, "\n\n");
            self->answer_start = self->text.size;
        }
        return;
    }
}

void completion_add(completion *self, sampled_token token, const tokenizer *words,
                    const stop_strings *stops) {
    self->tokens[self->count++] = token;
    if (!words)
        return;
    if (self->is_reply && tokenizer_is_special(words, token.token))
        follow_mark(self, words, token.token);
    if (self->channel != IN_CHANNEL_HEADER)
        token_decoder_push(words, &self->decoder, token.token, &self->text);
    stop_scan scan = stop_text_scan(stops, buffer_text(&self->text) + self->clear_bytes,
                                    self->text.size - self->clear_bytes);
    self->clear_bytes += scan.clear_bytes;
    if (scan.stopped) {
        buffer_truncate(&self->text, self->clear_bytes);
        self->finish = FINISH_STOP;
    }
}

void completion_finish(completion *self, finish_reason reason, const tokenizer *words) {
    if (self->finish)
        return;
    self->finish = reason;
    if (words)
        token_decoder_finish(words, &self->decoder, &self->text);
    self->clear_bytes = self->text.size;
}

static void append_string(buffer *line, const char *key, const char *text, size_t bytes) {
    json_object *string = json_object_new_string_len(text, (int)bytes);
    buffer_format(line, ",\"%s\":", key);
    json_append(line, string, JSON_C_TO_STRING_NOSLASHESCAPE);
    json_object_put(string);
}

bool completion_format(const completion *self, const char *problem, buffer *line,
                       osp_error *error) {
    static const char *const reasons[] = {
        [FINISH_STOP] = "stop", [FINISH_LENGTH] = "length", [FINISH_ERROR] = "error"};
    buffer_truncate(line, line->size - 1); // its closing brace; it has a field, the prompt
    append_string(line, "generated_text", buffer_text(&self->text), self->text.size);
    buffer_append_text(line, ",\"token_ids\":[");
    for (int64_t i = 0; i < self->count; i++)
        buffer_format(line, "%s%d", i ? "," : "", self->tokens[i].token);
    buffer_append_text(line, "],\"logprobs\":[");
    for (int64_t i = 0; i < self->count; i++)
        buffer_format(line, "%s%s", i ? "," : "", decimal_round(self->tokens[i].logprob, 9).text);
    buffer_format(line, "],\"finish_reason\":\"%s\"", reasons[self->finish]);
    if (self->answer_start && self->answer_start <= self->text.size)
        buffer_format(line, ",\"answer_start\":%zu", self->answer_start);
    if (problem)
        append_string(line, "error", problem, strlen(problem));
    buffer_append_text(line, "}");
    return buffer_check(&self->text, error) && buffer_check(line, error);
}
