// A table with a row for each hash of a token and the few before it. A token looks up one row for
// each head, and every length of n-gram from 2 on has the same number of heads.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { NGRAM_TABLE_LIMIT = 4, NGRAM_LIMIT = 8, NGRAM_HEAD_LIMIT = 64, NGRAM_ROW_LIMIT = 1 << 30 };

typedef struct {
    int heads;      // 0: there is no such table
    int longest;    // tokens in an n-gram
    int32_t end_id; // stands for all tokens before it, and before the row
    int table;      // the parameter
    int64_t column; // among the passed columns, where a token's rows lie side by side
    // The model's files have these. A head uses so many rows, from its offset on.
    int64_t multipliers[NGRAM_LIMIT], sizes[NGRAM_HEAD_LIMIT], offsets[NGRAM_HEAD_LIMIT];
} ngram_hash;

// Gives the heads the next primes from *least on as their sizes, and returns the sum of those.
int64_t ngram_lay_out(ngram_hash *self, int64_t *least);
// `id` points at a token, which `position` others precede.
int32_t ngram_row(const ngram_hash *self, int head, const int32_t *id, int32_t position);
