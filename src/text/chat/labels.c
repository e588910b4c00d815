#include "text/chat/labels.h"

#include <string.h>

static bool is_blank(char c) {
    return c == ' ' || c == '\n' || c == '\t' || c == '\r';
}

static size_t skip_blanks(const rendered_chat *chat, size_t at, size_t end) {
    while (at < end && is_blank(chat->whole.text.data[at]))
        at++;
    return at;
}

static size_t trim_blanks(const rendered_chat *chat, size_t begin, size_t end) {
    while (end > begin && is_blank(chat->whole.text.data[end - 1]))
        end--;
    return end;
}

// The bytes of the chat that a token covers. Never empty, since several tokens may share a
// character. White space that a special token strips is left out.
static byte_range token_bytes(const rendered_chat *chat, const chat_tokens *tokens, int64_t i) {
    size_t begin = (size_t)tokens->offsets[i];
    size_t end = i + 1 < tokens->count ? (size_t)tokens->offsets[i + 1] : tokens->text_bytes;
    if (tokenizer_is_special(tokens->words, tokens->ids[i])) {
        end = trim_blanks(chat, begin, end);
        begin = skip_blanks(chat, begin, end);
    }
    return (byte_range){begin, end > begin ? end : begin + 1};
}

static int64_t first_token_past(const rendered_chat *chat, const chat_tokens *tokens, size_t at) {
    int64_t low = 0, high = tokens->count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (token_bytes(chat, tokens, middle).end > at)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

// The turn ends at the first stop token after its text, even one that the template counts to the
// next message, as GLM's does. Failing that, it ends with what the template closes it with.
static size_t find_end(const rendered_chat *chat, const chat_tokens *tokens, turn span,
                       bool *stops) {
    size_t reach = skip_blanks(chat, span.end, chat->whole.text.size);
    size_t last = span.content_end > span.begin ? span.content_end - 1 : span.begin;
    size_t closed = trim_blanks(chat, span.content_end, span.end);
    *stops = true;
    for (int64_t i = first_token_past(chat, tokens, last); i < tokens->count; i++) {
        byte_range token = token_bytes(chat, tokens, i);
        if (token.begin > reach)
            break;
        if (chat_template_stops_at(chat->template, tokens->ids[i]))
            return token.end;
        if (token.begin >= span.content_end && token.end >= closed && token.begin < span.end &&
            tokenizer_is_special(tokens->words, tokens->ids[i]))
            return token.end;
    }
    *stops = false;
    return closed;
}

bool label_turns(const rendered_chat *chat, const chat_tokens *tokens) {
    const char *origins = chat->whole.origins.data;
    size_t size = chat->whole.text.size;
    bool left_open = false;
    for (int64_t n = 0; n < BUFFER_COUNT(&chat->turns, turn); n++) {
        turn span = BUFFER_ITEMS(&chat->turns, turn)[n];
        bool stops;
        size_t end = find_end(chat, tokens, span, &stops);
        if (!stops && skip_blanks(chat, end, size) == size && end == span.content_end) {
            left_open = true;
            end = size;
        }
        for (int64_t i = first_token_past(chat, tokens, span.begin); i < tokens->count; i++) {
            byte_range token = token_bytes(chat, tokens, i);
            if (token.begin >= end)
                break;
            if (origins[token.begin] == ORIGIN_TEMPLATE &&
                tokenizer_is_special(tokens->words, tokens->ids[i]))
                turn_ends_note(tokens->ends, tokens->ids[i],
                               !stops || token.end < end ? WITHIN_TURN
                               : span.is_reply           ? ENDS_REPLY
                                                         : ENDS_HISTORY);
            // Some templates put a tool's answer inside the turn that called it.
            if (!memchr(origins + token.begin, ORIGIN_OUTSIDE, token.end - token.begin))
                tokens->labels[i] = tokens->ids[i];
        }
    }
    return left_open;
}
