#include "text/tokenizer/added.h"

#include "base/utf8.h"
#include "text/tokenizer/characters.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

static int compare_tokens(const void *a, const void *b) {
    const added_token *left = a, *right = b;
    int order = memcmp(left->text, right->text, (size_t)min64(left->bytes, right->bytes));
    return order                         ? order
           : left->bytes != right->bytes ? left->bytes - right->bytes
                                         : left->id - right->id;
}

bool added_set_finish(added_set *self, osp_error *error) {
    added_token *tokens = BUFFER_ITEMS(&self->tokens, added_token);
    size_t count = self->tokens.size / sizeof *tokens;
    if (count)
        qsort(tokens, count, sizeof *tokens, compare_tokens);
    for (size_t i = 0; i < count; i++)
        self->first_bytes[(uint8_t)tokens[i].text[0]] = true;
    return buffer_check(&self->tokens, error);
}

// Among tokens that agree up to `depth`, the first whose next byte is at least `byte`.
static const added_token *first_from(const added_token *low, const added_token *high, size_t depth,
                                     int byte) {
    while (low < high) {
        const added_token *middle = low + (high - low) / 2;
        if (middle->bytes <= depth || (uint8_t)middle->text[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

// The sorted list serves as a trie: each byte narrows the range of tokens that still fit.
static const added_token *longest_prefix(const added_search *self, const char *text, size_t bytes) {
    const added_set *set = self->set;
    const added_token *low = BUFFER_ITEMS(&set->tokens, added_token), *longest = NULL;
    const added_token *high = low + BUFFER_COUNT(&set->tokens, added_token);
    for (size_t depth = 0; depth < bytes && low < high && matcher_spend(self->matching, 1);
         depth++) {
        low = first_from(low, high, depth, (uint8_t)text[depth]);
        high = first_from(low, high, depth, (uint8_t)text[depth] + 1);
        if (low < high && low->bytes == depth + 1)
            longest = low;
    }
    return longest;
}

// The token at `at` that is longer than `least_bytes`, and inside which no longer one is found.
static const added_token *find_longest_first(const added_search *self, size_t at,
                                             size_t least_bytes) {
    const char *text = self->text->text;
    for (size_t end = self->text->bytes; self->set->first_bytes[(uint8_t)text[at]];) {
        const added_token *token = longest_prefix(self, text + at, end - at);
        if (!token || token->bytes <= least_bytes)
            break;
        end = at + 1;
        while (end < at + token->bytes && !find_longest_first(self, end, token->bytes))
            end++;
        if (end == at + token->bytes)
            return token;
    }
    return NULL;
}

static bool is_white_space(const added_search *self, const char *text) {
    int32_t code = character_at(text);
    if (self->set->as_llama_cpp && code >= 0x80)
        return false;
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// Letters, marks, digits, letter-like numbers, connectors and the two joiners.
static bool is_word_character(const char *text) {
    int32_t code = character_at(text);
    utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || code == 0x200c || code == 0x200d;
}

static size_t previous_character(const char *text, size_t at) {
    while (utf8_is_continuation(text[--at]))
        continue;
    return at;
}

static bool touches_word(const piece *text, byte_range found) {
    return (found.begin > 0 &&
            is_word_character(text->text + previous_character(text->text, found.begin))) ||
           (found.end < text->bytes && is_word_character(text->text + found.end));
}

static bool overlaps_plain(const added_search *self, byte_range found) {
    size_t first = (size_t)piece_origin(self->text, found.begin);
    size_t last = (size_t)piece_origin(self->text, found.end - 1);
    const byte_range *ranges = self->input->plain;
    int64_t low = 0, high = self->input->plain_count;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (ranges[middle].end <= first)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < self->input->plain_count && ranges[low].begin <= last; low++)
        if (ranges[low].begin < ranges[low].end)
            return true;
    return false;
}

// Widens a match by the white space that the token strips, without scanning again what the previous
// token took.
static byte_range with_stripped_space(const added_search *self, byte_range found, int flags) {
    const char *text = self->text->text;
    while (flags & TOKEN_STRIP_LEFT && found.begin > self->taken.end &&
           is_white_space(self, text + previous_character(text, found.begin)))
        found.begin = previous_character(text, found.begin);
    if (flags & TOKEN_STRIP_RIGHT && found.end < self->taken.end)
        found.end = self->taken.end;
    while (flags & TOKEN_STRIP_RIGHT && found.end < self->text->bytes &&
           is_white_space(self, text + found.end))
        found.end += character_bytes(text[found.end]);
    return found;
}

bool added_search_next(added_search *self) {
    const char *text = self->text->text;
    size_t bytes = self->set->tokens.size ? self->text->bytes : 0;
    for (size_t at = self->position; at < bytes;) {
        const added_token *token = !self->set->first_bytes[(uint8_t)text[at]] ? NULL
                                   : self->set->as_llama_cpp
                                       ? find_longest_first(self, at, 0)
                                       : longest_prefix(self, text + at, bytes - at);
        if (!token) {
            at++;
            continue;
        }
        byte_range found = {at, at + token->bytes};
        at = found.end;
        if ((token->flags & TOKEN_SINGLE_WORD && touches_word(self->text, found)) ||
            (token->flags & TOKEN_SPECIAL && overlaps_plain(self, found)))
            continue;
        self->position = at;
        self->id = token->id;
        self->taken = with_stripped_space(self, found, token->flags);
        return true;
    }
    return false;
}
