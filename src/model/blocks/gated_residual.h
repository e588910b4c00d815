// What stands between two blocks of a model with several streams (streams.h). The result x of the
// one joins the streams, and the other gets a learnt mix of them. With n = norm(streams):
//
//   f(x) = the mean over the streams of n * sigmoid(up(silu(down(n) / count)))
//   weights = 2 * sigmoid(inject(n) / count)
#pragma once

#include "model/blocks/streams.h"

typedef struct {
    const char *norm, *down, *up;
    const char *inject; // NULL before the head, after which nothing joins
} gated_residual_names;

typedef struct {
    gated_residual_names names;
    stream_set streams;
    int rank; // the outputs of `down`
} gated_residual_design;

extern const block_kind gated_residual_kind;
