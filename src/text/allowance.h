// Counts the memory that encoding one row takes, against its limit.
#pragma once

#include "base/error.h"
#include "base/sizes.h"

typedef struct {
    int64_t held_bytes, peak_bytes, limit_bytes;
} allowance;

// Checks that the bytes fit, for memory that is freed before anything more is taken.
static inline bool allow_briefly(allowance *self, int64_t bytes, osp_error *error) {
    self->peak_bytes = max64(self->peak_bytes, self->held_bytes + bytes);
    return self->peak_bytes <= self->limit_bytes ||
           FAIL(error, OSP_ERROR_BUDGET,
                "tokenizing this row takes at least %s, and the budget leaves %s for it; split it, "
                "or raise --memory",
                size_format(self->peak_bytes).text, size_format(max64(self->limit_bytes, 0)).text);
}

static inline bool allow(allowance *self, int64_t bytes, osp_error *error) {
    self->held_bytes += bytes;
    return allow_briefly(self, 0, error);
}
