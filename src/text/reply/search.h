// The regular expressions of a response template, which are Python's, run by PCRE2.
#pragma once

#include "text/tokenizer/pattern.h"

pcre2_code *search_compile(const char *expression, osp_error *error);

typedef struct {
    pcre2_match_data *data;
    pcre2_match_context *context;
    int64_t steps_left;
    bool failed; // memory ran out
} searcher;

// It must not move. Close it even after a failure.
bool searcher_open(searcher *self, uint32_t heap_limit_kib);
void searcher_close(searcher *self);

typedef enum { MARK_ABSENT, MARK_PENDING, MARK_FOUND } finding;

// Looks from text[from] on. If the text `may_grow`, a mark that its end could change is pending
// from found->begin. A search that takes far longer than reading the text finds nothing.
finding search(searcher *self, const pcre2_code *mark, const char *text, size_t bytes, size_t from,
               bool may_grow, byte_range *found);

// The groups of the latest mark found, by rising index; false past the last. A group that took no
// part begins at SIZE_MAX.
bool search_group(const searcher *self, const pcre2_code *mark, uint32_t index, const char **name,
                  byte_range *group);
