// Adds what a token's n-grams have looked up to each of several streams (streams.h). Its input
// joins them first, and its own result is zero. With e those rows, in the passed columns:
//
//   gated = root_sigmoid(norm(key(e)) . norm(stream) / sqrt(width)) * value(e)
//   stream += gated + silu(convolve(norm(gated)))
#pragma once

#include "model/blocks/streams.h"

typedef struct {
    const char *inputs[2];                                  // key and value
    const char *key_norm, *query_norm, *norm, *convolution; // the parameters' own names
} ngram_layer_names;

typedef struct {
    ngram_layer_names names;
    stream_set streams;
    int64_t column, columns; // of e
    int taps, dilation;      // the taps are so many tokens apart
} ngram_layer_design;

extern const block_kind ngram_layer_kind;
