// f(x) = down(activation(gate(x)) * up(x)), or without a gate, down(activation(up(x)))
#pragma once

#include "model/blocks/block.h"

typedef struct {
    const char *inputs[2]; // gate and up; or one that gives both, or only up
    const char *down;
} mlp_names;

typedef struct {
    mlp_names names;
    int64_t inner_width;
    activation function;
    bool gated, biased;
} mlp_design;

extern const block_kind mlp_kind;
