#include "text/reply/search.h"

#include <string.h>

enum { GROUP_LIMIT = 32, BASE_STEPS = 100000, STEPS_PER_BYTE = 64 };

pcre2_code *search_compile(const char *expression, osp_error *error) {
    buffer translated = {0};
    buffer_append_text(&translated, expression);
    for (char *at = translated.data; at && (at = strchr(at, '\\')) && at[1]; at += 2)
        at[1] = at[1] == 'Z' ? 'z' : at[1];
    int fault = PCRE2_ERROR_HEAP_FAILED;
    size_t offset;
    const uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_DOTALL | PCRE2_DUPNAMES |
                             PCRE2_ALT_BSUX | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT;
    pcre2_code *code = translated.failed
                           ? NULL
                           : pcre2_compile((PCRE2_SPTR)translated.data, translated.size, options,
                                           &fault, &offset, NULL);
    buffer_free(&translated);
    if (code)
        return code;
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(fault, cause, sizeof cause);
    if (fault == PCRE2_ERROR_HEAP_FAILED)
        (void)FAIL_MEMORY(error);
    else
        error_set(error, OSP_ERROR_INPUT, "the pattern %.80s: %s", expression, (char *)cause);
    return NULL;
}

// PCRE2's own limit starts anew at every place in the text.
static int take_step(pcre2_callout_block *block, void *context) {
    searcher *self = context;
    (void)block;
    return --self->steps_left < 0 ? PCRE2_ERROR_CALLOUT : 0;
}

bool searcher_open(searcher *self, uint32_t heap_limit_kib) {
    *self = (searcher){.data = pcre2_match_data_create(GROUP_LIMIT, NULL),
                       .context = pcre2_match_context_create(NULL)};
    return self->data && self->context && !pcre2_set_heap_limit(self->context, heap_limit_kib) &&
           !pcre2_set_callout(self->context, take_step, self);
}

void searcher_close(searcher *self) {
    pcre2_match_data_free(self->data);
    pcre2_match_context_free(self->context);
}

finding search(searcher *self, const pcre2_code *mark, const char *text, size_t bytes, size_t from,
               bool may_grow, byte_range *found) {
    self->steps_left = BASE_STEPS + STEPS_PER_BYTE * (int64_t)(bytes - from);
    const int outcome = pcre2_match(mark, (PCRE2_SPTR)text, bytes, from,
                                    PCRE2_NO_UTF_CHECK | (may_grow ? PCRE2_PARTIAL_HARD : 0),
                                    self->data, self->context);
    self->failed |= outcome == PCRE2_ERROR_NOMEMORY;
    if (outcome <= 0 && outcome != PCRE2_ERROR_PARTIAL)
        return MARK_ABSENT;
    const size_t *ends = pcre2_get_ovector_pointer(self->data);
    *found = (byte_range){ends[0], ends[1]};
    return found->begin < from || found->end < found->begin     ? MARK_ABSENT // \K can do that
           : outcome < 0 || (may_grow && found->begin == bytes) ? MARK_PENDING
                                                                : MARK_FOUND;
}

bool search_group(const searcher *self, const pcre2_code *mark, uint32_t index, const char **name,
                  byte_range *group) {
    uint32_t count, entry_bytes;
    PCRE2_SPTR entry;
    pcre2_pattern_info(mark, PCRE2_INFO_NAMECOUNT, &count);
    if (index >= count)
        return false;
    pcre2_pattern_info(mark, PCRE2_INFO_NAMEENTRYSIZE, &entry_bytes);
    pcre2_pattern_info(mark, PCRE2_INFO_NAMETABLE, &entry);
    entry += (size_t)index * entry_bytes;
    const size_t number = (size_t)entry[0] << 8 | entry[1];
    const size_t *ends = pcre2_get_ovector_pointer(self->data);
    *name = (const char *)entry + 2;
    *group = number < GROUP_LIMIT ? (byte_range){ends[2 * number], ends[2 * number + 1]}
                                  : (byte_range){SIZE_MAX, SIZE_MAX};
    return true;
}
