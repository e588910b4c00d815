// Chooses the groups of keys that each query of the next block's attention sees, and passes them
// on. It adds nothing to the stream, and a choice has no gradient.
//
//   a group's key = rotate(norm(the mean of its tokens' keys)), at the position of its first
//   its score = the sum over the heads of relu(rotate(norm(query)) . key)
#pragma once

#include "model/blocks/attention.h"

typedef struct {
    const char *projection, *query_norm, *key_norm;
} indexer_names;

typedef struct {
    indexer_names names;
    int heads, head_size; // of the queries, which share one key
    rotary_embedding rotary;
    key_selection selection; // its group size divides PAGE_TOKENS
    bool split;              // the files hold the projection in two parts
} indexer_design;

extern const block_kind indexer_kind;
