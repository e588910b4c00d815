// What a component looks for: a literal, or a regular expression in Oniguruma's syntax, run by
// PCRE2.
#pragma once

#include "text/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

typedef struct {
    pcre2_code *regex;   // or NULL for a literal
    const char *literal; // borrowed
    size_t literal_bytes;
} pattern;

bool pattern_compile(pattern *self, const char *expression, osp_error *error);
void pattern_free(pattern *self);
int64_t pattern_resident_bytes(const pattern *self);

// One thread's state for all its searches.
typedef struct {
    pcre2_match_data *data;
    pcre2_match_context *context;
    int64_t steps_left;
    bool fault; // a search has been given up
} matcher;

bool matcher_create(matcher *self, osp_error *error);
void matcher_free(matcher *self);
// Clears the fault, and allows all searches together steps in proportion to the text.
void matcher_begin(matcher *self, size_t text_bytes);

static inline bool matcher_spend(matcher *self, int64_t steps) {
    self->steps_left -= steps;
    self->fault |= self->steps_left < 0;
    return !self->fault;
}

// Moves `match` to the next match. To begin, pass PATTERN_START.
#define PATTERN_START ((byte_range){SIZE_MAX, 0})
bool pattern_next(const pattern *self, matcher *state, const char *text, size_t bytes,
                  byte_range *match);
