// Strings, echoed prompts and log-probabilities, as OpenAI's responses spell them.
#include "requests/openai.h"

#include "base/decimal.h"
#include "base/utf8.h"

#include <math.h>
#include <xxhash.h>

// Some clients read a stream with Python's splitlines, which also breaks at U+0085, 2028 and 2029.
static size_t append_character(buffer *json, const char *text, size_t bytes) {
    int32_t code;
    const size_t length = (size_t)utf8proc_iterate((const uint8_t *)text, (ssize_t)bytes, &code);
    if (code == '"' || code == '\\' || code == '\n')
        buffer_format(json, "\\%c", code == '\n' ? 'n' : code);
    else if (code < ' ' || code == 0x85 || code == 0x2028 || code == 0x2029)
        buffer_format(json, "\\u%04x", (unsigned)code);
    else
        buffer_append(json, text, length);
    return length;
}

void openai_append_string(buffer *json, const char *text, size_t bytes) {
    buffer_append_byte(json, '"');
    for (size_t at = 0; at < bytes; at++) {
        for (const size_t end = at + utf8_valid_bytes(text + at, bytes - at); at < end;)
            at += append_character(json, text + at, end - at);
        if (at < bytes)
            buffer_append_text(json, "\\ufffd");
    }
    buffer_append_byte(json, '"');
}

void openai_append_prompt(const osp_request *self, int64_t index, buffer *text) {
    const request_prompt *prompt = request_prompt_of(self, index);
    const tokenizer *words = self->reader->defaults.words;
    token_decoder decoder = {0};
    if (prompt->text.data) {
        buffer_append(text, prompt->text.data, prompt->text.size);
        return;
    }
    for (int64_t i = 0; words && i < BUFFER_COUNT(&prompt->ids, int32_t); i++)
        token_decoder_push(words, &decoder, BUFFER_ITEMS(&prompt->ids, int32_t)[i], text);
}

// ---- Log-probabilities

typedef struct {
    osp_request *request;
    const osp_event *event;
    choice *choice;
    const tokenizer *words; // or NULL
    int64_t echoed;         // tokens of the prompt, which come before the event's
    buffer *json;
    buffer spelling; // of one token
} listing;

typedef struct {
    osp_token token;
    const osp_token *likeliest; // in its place; or NULL
    bool is_scored;             // all are but a prompt's first
} listed_token;

static listed_token token_at(const listing *self, int64_t index) {
    const int64_t top = (int64_t)self->event->likeliest_count;
    const completion *echo = &self->choice->echo;
    if (index >= self->echoed) {
        index -= self->echoed;
        return (listed_token){self->event->tokens[index],
                              top ? self->event->likeliest + index * top : NULL, true};
    }
    if (!index--) {
        const buffer *ids = &request_prompt_of(self->request, self->event->sequence)->ids;
        return (listed_token){.token.id = *BUFFER_ITEMS(ids, int32_t)};
    }
    return (listed_token){{echo->tokens[index].token, echo->tokens[index].logprob},
                          top ? BUFFER_ITEMS(&echo->top, osp_token) + index * top : NULL,
                          true};
}

static void spell(listing *self, int32_t id) {
    buffer_truncate(&self->spelling, 0);
    if (self->words)
        tokenizer_append_bytes(self->words, id, &self->spelling);
}

// Of the latest spelling. Tokens that are no text still get names of their own.
static void append_name(listing *self, int32_t id) {
    const buffer *spelling = &self->spelling;
    if (!spelling->size) {
        buffer_format(self->json, "\"token_id:%d\"", id);
    } else if (utf8_valid_bytes(spelling->data, spelling->size) == spelling->size) {
        openai_append_string(self->json, spelling->data, spelling->size);
    } else {
        buffer_append_text(self->json, "\"bytes:");
        for (size_t i = 0; i < spelling->size; i++)
            buffer_format(self->json, "\\\\x%02x", (unsigned char)spelling->data[i]);
        buffer_append_byte(self->json, '"');
    }
}

static void append_logprob(listing *self, float logprob) {
    buffer_append_text(self->json, isfinite(logprob) ? decimal_round(logprob, 9).text : "-9999");
}

// Leaves the object open.
static void append_chat_entry(listing *self, osp_token token) {
    spell(self, token.id);
    buffer_append_text(self->json, "{\"token\":");
    append_name(self, token.id);
    buffer_append_text(self->json, ",\"logprob\":");
    append_logprob(self, token.logprob);
    buffer_append_text(self->json, ",\"bytes\":[");
    for (size_t i = 0; i < self->spelling.size; i++)
        buffer_format(self->json, "%s%d", i ? "," : "", (unsigned char)self->spelling.data[i]);
    buffer_append_byte(self->json, ']');
}

static void write_chat_token(listing *self, int64_t index, listed_token each) {
    (void)index;
    append_chat_entry(self, each.token);
    buffer_append_text(self->json, ",\"top_logprobs\":[");
    for (size_t i = 0; each.likeliest && i < self->event->likeliest_count; i++) {
        buffer_append_text(self->json, i ? "," : "");
        append_chat_entry(self, each.likeliest[i]);
        buffer_append_byte(self->json, '}');
    }
    buffer_append_text(self->json, "]}");
}

static void write_name(listing *self, int64_t index, listed_token each) {
    (void)index;
    spell(self, each.token.id);
    append_name(self, each.token.id);
}

static void write_logprob(listing *self, int64_t index, listed_token each) {
    (void)index;
    if (each.is_scored)
        append_logprob(self, each.token.logprob);
    else
        buffer_append_text(self->json, "null");
}

// An object by name, with the token itself too. Of two with one spelling, the likelier stays.
static void write_likeliest(listing *self, int64_t index, listed_token each) {
    const size_t count = each.likeliest ? self->event->likeliest_count : 0;
    uint64_t names[MOST_TOP_LOGPROBS + 1];
    (void)index;
    buffer_append_text(self->json, each.is_scored ? "{" : "null");
    for (size_t i = 0; each.is_scored && i <= count; i++) {
        const osp_token token = i < count ? each.likeliest[i] : each.token;
        spell(self, token.id);
        names[i] = self->spelling.size ? XXH3_64bits(self->spelling.data, self->spelling.size)
                                       : (uint64_t)token.id;
        size_t first = 0;
        while (names[first] != names[i])
            first++;
        if (first < i)
            continue;
        buffer_append_text(self->json, i ? "," : "");
        append_name(self, token.id);
        buffer_append_byte(self->json, ':');
        append_logprob(self, token.logprob);
    }
    buffer_append_text(self->json, each.is_scored ? "}" : "");
}

// In characters of the choice's text. A special token is there only if the prompt was written so.
static void write_offset(listing *self, int64_t index, listed_token each) {
    choice *own = self->choice;
    const buffer *given = &request_prompt_of(self->request, self->event->sequence)->text;
    buffer_format(self->json, "%lld", (long long)own->characters);
    buffer_truncate(&self->spelling, 0);
    if (!self->words)
        return;
    own->speller.skip_special = index >= self->echoed;
    if (given->data && tokenizer_is_special(self->words, each.token.id)) {
        token_decoder_push(self->words, &(token_decoder){0}, each.token.id, &self->spelling);
        own->speller.skip_special |= !strstr(given->data, buffer_text(&self->spelling));
        buffer_truncate(&self->spelling, 0);
    }
    token_decoder_push(self->words, &own->speller, each.token.id, &self->spelling);
    for (size_t i = 0; i < self->spelling.size; i++)
        own->characters += !utf8_is_continuation(self->spelling.data[i]);
}

typedef void token_writer(listing *self, int64_t index, listed_token each);

static void append_list(listing *self, const char *opening, token_writer *write) {
    buffer_append_text(self->json, opening);
    for (int64_t i = 0; i < self->echoed + (int64_t)self->event->token_count; i++) {
        buffer_append_text(self->json, i ? "," : "");
        write(self, i, token_at(self, i));
    }
    buffer_append_byte(self->json, ']');
}

void openai_append_logprobs(osp_request *request, const osp_event *event, bool echoes,
                            buffer *json) {
    const buffer *prompt = &request_prompt_of(request, event->sequence)->ids;
    listing self = {.request = request,
                    .event = event,
                    .choice = &request->choices[event->sequence],
                    .words = request->reader->defaults.words,
                    .echoed = echoes ? BUFFER_COUNT(prompt, int32_t) : 0,
                    .json = json};
    if (self.words && !echoes && !self.choice->is_opened)
        self.choice->speller = token_decoder_begin(self.words, BUFFER_ITEMS(prompt, int32_t),
                                                   BUFFER_COUNT(prompt, int32_t), true);
    if (request->openai.is_chat) {
        append_list(&self, "{\"refusal\":null,\"content\":[", write_chat_token);
    } else {
        append_list(&self, "{\"tokens\":[", write_name);
        append_list(&self, ",\"token_logprobs\":[", write_logprob);
        append_list(&self, ",\"top_logprobs\":[", write_likeliest);
        append_list(&self, ",\"text_offset\":[", write_offset);
    }
    buffer_append_byte(json, '}');
    json->failed |= self.spelling.failed;
    buffer_free(&self.spelling);
}
