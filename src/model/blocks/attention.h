// f(x) = output(attend(rotate(norm(queries(x))), rotate(norm(keys(x))), values(x)))
#pragma once

#include "model/blocks/block.h"

enum { HEAD_LIMIT = 1024, HEAD_SIZE_LIMIT = 512 };

typedef struct {
    const char *inputs[3];             // queries, keys and values; or one that gives all three
    const char *query_norm, *key_norm; // of each head; or NULL
    const char *output;
    const char *sinks; // the parameter's own name; or NULL
} attention_names;

typedef struct {
    int pairs;   // of a head's columns that turn; 0 without a rotary embedding
    float scale; // of the sines and cosines
    // In architecture.constants: a frequency for each pair, and then those for long rows.
    int64_t frequencies;
    bool adjacent; // as ROTATE_INTERLEAVED
} rotary_embedding;

// A block that borrows has no keys or values of its own. In generation it reads the lender's pages,
// and otherwise [keys | values] come through the stream's passed columns.
typedef struct {
    bool lends, borrows;
    int lender;     // among the blocks
    int64_t column; // the first of those columns
} key_sharing;

// As in key_choice. An indexer leaves each query's groups in the stream's passed columns.
typedef struct {
    int groups, group_size; // no groups: attention is not sparse
    int64_t column;         // the first of those columns
} key_selection;

// Queries before this position see every key.
static inline int64_t selection_limit(const key_selection *self) {
    return (int64_t)(self->groups + 1) * self->group_size - 1;
}

// Padding or draft tokens may follow the job's longest row.
static inline bool job_may_select(const model *owner, const key_selection *selection) {
    return selection->groups && owner->job.longest + 1 + DRAFT_LIMIT > selection_limit(selection);
}

typedef struct {
    attention_names names;
    int heads, key_heads, head_size;
    float scale, dropout;
    int window; // as in attention_form
    rotary_embedding rotary;
    bool alibi;
    bool norms_span_heads; // they are of all queries, and of all keys
    bool interleaved;      // the input projection gives query, key and value for each head in turn
    bool gated; // each head's query is followed by a gate, whose sigmoid scales the head's output
    bool input_bias, output_bias;
    float cap;              // as in attention_form
    bool keys_are_values;   // until their norms
    bool normalizes_values; // each head, without a weight
    key_sharing sharing;
    key_selection selection;
} attention_design;

typedef struct {
    block base;
    attention_design design;
    joined_projection inputs;
    normalizer query_norm, key_norm;
    projection output;
    int64_t slopes; // of ALiBi, in architecture.constants: one for each head
    int64_t ones;   // there too: the weight of the values' norm
    int sinks;
} attention;

extern const block_kind attention_kind;

// In place, in every head of x.
void rotate_at(pass *p, const rotary_embedding *rotary, matrix x, int head_size,
               const token_place *places, bool inverse);
