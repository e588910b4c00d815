// DeepSeek's multi-head latent attention. The keys and values of all heads are expanded from one
// narrow latent, and every head's key ends in the same few rotary columns:
//
//   [latent | shared key] = compress(x)        each head's [key | value] = expand(norm(latent))
//   f(x) = output(attend([query | rotate(its last columns)], [key | rotate(shared key)], value))
#pragma once

#include "model/blocks/attention.h"

enum { LATENT_PAGE_LIMIT = 1024 }; // columns of the latent and the shared key

typedef struct {
    const char *query_down, *query_norm; // of the queries' own latent, if they have one
    const char *queries;
    const char *compress, *latent_norm, *expand, *output;
} latent_names;

typedef struct {
    latent_names names;
    int heads;
    int query_rank, latent_rank;             // the first is 0 without such a latent
    int plain_size, turned_size, value_size; // a head's query and key have the first two
    float scale, dropout;
    rotary_embedding rotary;
    bool interleaved; // the rotary pairs are neighbors
    bool biased;      // the projections from and to the stream are, but for `queries`
    bool split; // `expand` is in two parts: each head's key rows, transposed, and its value rows
} latent_design;

typedef struct {
    block base;
    latent_design design;
    projection query_down, queries, compress, expand, output;
    normalizer query_norm, latent_norm;
} latent_attention;

extern const block_kind latent_attention_kind;
