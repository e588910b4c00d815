// A gated delta net: linear attention, whose state has one size however long a row grows.
//
//   queries, keys, values = activation(convolve(inputs(x)))
//   f(x) = output(norm(delta_rule(queries, keys, values, gates(x))) * gate(output_gate(x)))
#pragma once

#include "model/blocks/block.h"

enum { DELTA_TAP_LIMIT = 16 };

typedef struct {
    // The output gate; queries, keys and values; and the two gates of the rule.
    const char *inputs[4];
    const char *convolution, *log_rates, *biases; // the parameters' own names
    const char *norm, *output;
} delta_net_names;

typedef struct {
    delta_net_names names;
    delta_form rule; // without its pointers
    int taps;
    activation function, gate;
} delta_net_design;

extern const block_kind delta_net_kind;
