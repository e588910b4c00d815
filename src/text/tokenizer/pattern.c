#include "text/tokenizer/pattern.h"

#include "base/bytes.h"
#include "base/sizes.h"
#include "text/tokenizer/characters.h"
#include "text/tokenizer/properties.h"

#include <string.h>

// PCRE2's own \s also takes U+180E, which Unicode no longer counts as white space.
#define WHITE_SPACE "\\t-\\r\\x{85}\\p{Z}"

enum { STEPS_PER_BYTE = 256, BASE_STEPS = 1 << 20 };

// Each translate function returns how much it read, or 0 for syntax with no faithful translation.

static size_t translate_escape(const char *at, bool in_class, buffer *out) {
    if (!at[1] || strchr("wWbBhHvQE", at[1]))
        return 0;
    if (at[1] == 'p' || at[1] == 'P')
        return translate_property(at, in_class, out);
    if (at[1] == 'u' && strspn(at + 2, "0123456789abcdefABCDEF") >= 4) {
        buffer_format(out, "\\x{%.4s}", at + 2);
        return 6;
    }
    if (at[1] == 's')
        buffer_append_text(out, in_class ? WHITE_SPACE : "[" WHITE_SPACE "]");
    else if (at[1] == 'S')
        buffer_append_text(out, in_class ? "\\S\\x{180e}" : "[^" WHITE_SPACE "]");
    else
        buffer_append(out, at, 2);
    return 2;
}

// In Oniguruma a class inside a class adds to it; BLOOM's pattern has one.
static size_t translate_class(const char *begin, buffer *out) {
    const char *at = begin + (begin[1] == '^' ? 2 : 1);
    buffer_append(out, begin, (size_t)(at - begin));
    for (int depth = 1; depth;) {
        size_t length = 1;
        if (*at == '\\')
            length = translate_escape(at, true, out);
        else if (!*at || !strncmp(at, "&&", 2) || !strncmp(at, "[^", 2) || !strncmp(at, "[:", 2))
            length = 0;
        else if (*at == '[' || *at == ']')
            depth += *at == '[' ? 1 : -1;
        else if (*at == '-' && (strchr("[]", at[1]) || strchr("[]", at[-1])) &&
                 (at == begin + 1 || at[-2] != '\\'))
            buffer_append_text(out, "\\-"); // no range, although its bracket goes
        else
            buffer_append(out, at, 1);
        if (!length)
            return 0;
        at += length;
    }
    buffer_append_text(out, "]");
    return (size_t)(at - begin);
}

static size_t translate_item(const char *at, buffer *out) {
    if (*at == '\\')
        return translate_escape(at, false, out);
    if (*at == '[')
        return translate_class(at, out);
    // Oniguruma reads these as a repeated repeat, a count from zero and "dot matches all".
    if (!strncmp(at, "}+", 2) || !strncmp(at, "{,", 2) || !strncmp(at, "(?m", 3))
        return 0;
    buffer_append(out, at, 1);
    return 1;
}

static bool translate(const char *expression, buffer *out, osp_error *error) {
    size_t length;
    for (const char *at = expression; *at; at += length)
        if (!(length = translate_item(at, out)))
            return FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "a regular expression has unsupported syntax at: %s", at);
    return buffer_check(out, error);
}

static bool compile(pattern *self, const buffer *translated, osp_error *error) {
    int fault;
    size_t offset;
    uint32_t options =
        PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C | PCRE2_USE_OFFSET_LIMIT;
    self->regex = pcre2_compile((PCRE2_SPTR)buffer_text(translated), translated->size, options,
                                &fault, &offset, NULL);
    if (!self->regex && fault == PCRE2_ERROR_HEAP_FAILED)
        return FAIL_MEMORY(error);
    if (!self->regex) {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(fault, cause, sizeof cause);
        return FAIL(error, OSP_ERROR_INPUT, "a regular expression is invalid: %s", cause);
    }
    (void)pcre2_jit_compile(self->regex, PCRE2_JIT_COMPLETE); // without it, matching is only slower
    return true;
}

bool pattern_compile(pattern *self, const char *expression, osp_error *error) {
    buffer translated = {0};
    bool ok = translate(expression, &translated, error) && compile(self, &translated, error);
    buffer_free(&translated);
    return ok;
}

void pattern_free(pattern *self) {
    pcre2_code_free(self->regex);
}

// Estimated from the compiled size: the JIT's code is far larger, but its size varies with the CPU.
int64_t pattern_resident_bytes(const pattern *self) {
    size_t bytes = 0;
    if (self->regex)
        pcre2_pattern_info(self->regex, PCRE2_INFO_SIZE, &bytes);
    return 128 * (int64_t)bytes;
}

bool matcher_create(matcher *self, osp_error *error) {
    self->data = pcre2_match_data_create(1, NULL);
    self->context = pcre2_match_context_create(NULL);
    if (!self->data || !self->context)
        return FAIL_MEMORY(error);
    pcre2_set_heap_limit(self->context, 64); // KiB, where there is no JIT
    return true;
}

void matcher_free(matcher *self) {
    pcre2_match_data_free(self->data);
    pcre2_match_context_free(self->context);
}

void matcher_begin(matcher *self, size_t text_bytes) {
    self->fault = false;
    self->steps_left = BASE_STEPS + STEPS_PER_BYTE * (int64_t)text_bytes;
}

// Seeks a match that begins within `starts`, both ends included, with `steps` for each such place.
static int try_regex(const pattern *self, const matcher *state, const char *text, size_t bytes,
                     byte_range starts, int64_t steps) {
    pcre2_set_match_limit(state->context, (uint32_t)min64(steps, UINT32_MAX));
    pcre2_set_offset_limit(state->context, starts.end);
    return pcre2_match(self->regex, (PCRE2_SPTR)text, bytes, starts.begin, PCRE2_NO_UTF_CHECK,
                       state->data, state->context);
}

// PCRE2's step limit starts afresh at each position, and it does not report how many steps it took.
// So a search first gets a small limit. If that is too little, each position is tried alone with a
// growing limit, which is charged to the matcher.
static int run_regex(const pattern *self, matcher *state, const char *text, size_t bytes,
                     size_t from) {
    int outcome =
        try_regex(self, state, text, bytes, (byte_range){from, PCRE2_UNSET}, STEPS_PER_BYTE);
    if (outcome != PCRE2_ERROR_MATCHLIMIT)
        return outcome;
    for (size_t at = from;; at += character_bytes(text[at])) {
        int64_t steps = STEPS_PER_BYTE;
        do
            outcome = try_regex(self, state, text, bytes, (byte_range){at, at}, steps);
        while (outcome == PCRE2_ERROR_MATCHLIMIT && matcher_spend(state, steps *= 4));
        if (outcome != PCRE2_ERROR_NOMATCH || at == bytes)
            return outcome;
    }
}

static bool search(const pattern *self, matcher *state, const char *text, size_t bytes, size_t from,
                   byte_range *match) {
    if (!self->regex) {
        const char *found =
            bytes_find(text + from, bytes - from, self->literal, self->literal_bytes);
        if (found)
            *match = (byte_range){found - text, found - text + self->literal_bytes};
        return found;
    }
    int outcome = run_regex(self, state, text, bytes, from);
    state->fault |= outcome < PCRE2_ERROR_NOMATCH;
    if (outcome < 0)
        return false;
    const size_t *found = pcre2_get_ovector_pointer(state->data);
    *match = (byte_range){found[0], found[1]};
    return true;
}

bool pattern_next(const pattern *self, matcher *state, const char *text, size_t bytes,
                  byte_range *match) {
    size_t from = match->end;
    bool first = match->begin == SIZE_MAX;
    if (state->fault || from == bytes || !search(self, state, text, bytes, from, match))
        return false;
    // An empty match does not count where the last one ended.
    return first || match->end > from ||
           search(self, state, text, bytes, from + character_bytes(text[from]), match);
}
