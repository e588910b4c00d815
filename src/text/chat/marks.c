#include "text/chat/marks.h"

#include "base/bytes.h"
#include "text/chat/fitting.h"

#include <ctype.h>
#include <string.h>

enum { SAMPLE_LIMIT_BYTES = 1 << 20 };

// A mark is a <tag>, a [tag], or what stands beside them on a line.
static size_t mark_end(const jinja_output *sample, size_t begin) {
    const char *text = sample->text.data;
    size_t end = begin + 1;
    while (end < sample->text.size && sample->origins.data[end] == ORIGIN_TEMPLATE &&
           !strchr(">]\n", text[end - 1]) && !strchr("<[\n", text[end]))
        end++;
    return end;
}

// A bare word, such as a role's name, is no mark. Nor is <think>, which says nothing of who speaks.
static bool is_mark(const char *text, size_t bytes) {
    bool letters = false, signs = false;
    for (size_t i = 0; i < bytes; i++) {
        bool letter = isalpha((unsigned char)text[i]) || text[i] & 0x80;
        letters |= letter;
        signs |= !letter && text[i] != ' ';
    }
    return letters && signs && !bytes_find(text, bytes, "think", 5);
}

static bool holds_mark(const jinja_output *sample, const char *bos, const char *text) {
    const char *origins = buffer_text(&sample->origins), *written = sample->text.data;
    // What precedes the first turn may be a default system prompt, which is no mark.
    const char *first = memchr(origins, ORIGIN_OUTSIDE, sample->origins.size);
    for (size_t at = first ? (size_t)(first - origins) : 0, end; at < sample->text.size; at = end) {
        end = at + 1;
        if (origins[at] != ORIGIN_TEMPLATE || isspace((unsigned char)written[at]))
            continue;
        end = mark_end(sample, at);
        // Where BOS opens each turn, it is a mark together with the role's name.
        if (bos && end - at == strlen(bos) && !memcmp(written + at, bos, end - at)) {
            if (!isalpha((unsigned char)written[end]) || origins[end] != ORIGIN_TEMPLATE)
                continue;
            end = mark_end(sample, end);
        }
        while (isspace((unsigned char)written[end - 1]))
            end--;
        if (is_mark(written + at, end - at) &&
            bytes_find(text, strlen(text), written + at, end - at))
            return true;
    }
    return false;
}

static bool search_sample(const chat_template *template, int turns, const char *text, time_t now,
                          bool *holds, osp_error *error) {
    allowance memory = {.limit_bytes = SAMPLE_LIMIT_BYTES};
    conversation talk = {.memory = &memory};
    rendered_chat chat = {.template = template, .now = now};
    json_object *greeting = json_object_new_string("Hi");
    bool ok = (greeting || FAIL_MEMORY(error)) &&
              (chat.variant = chat_template_choose(template, false, error));
    for (int i = 0; ok && i < turns; i++)
        ok = conversation_add_text(&talk, i % 2 ? "assistant" : "user", greeting, "prompt", error);
    json_object_put(greeting);
    ok = ok && fit_prompt(&chat, &talk, error);
    const char *bos = json_object_get_string(row_field(template->constants, "bos_token"));
    *holds = ok && holds_mark(&chat.whole, bos, text);
    rendered_chat_free(&chat);
    conversation_free(&talk);
    return ok;
}

bool text_holds_marks(const chat_template *template, const char *text, time_t now, bool *holds,
                      osp_error *error) {
    osp_error ignored; // some templates take one turn only
    return search_sample(template, 3, text, now, holds, &ignored) ||
           search_sample(template, 1, text, now, holds, error);
}
