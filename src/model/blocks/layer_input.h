// Gemma 4's per-layer embeddings. A token has an input for each layer, and these lie side by side
// at the start of the stream's passed columns, where the embedding puts a row of its third table.
//
// One block comes before all layers. It adds nothing to the stream, and completes those inputs:
//
//   inputs = (inputs + norm(projection(x) / sqrt(width))) / sqrt(2)
//
// Then each layer has a block that takes its own:
//
//   f(x) = output(activation(gate(x)) * input)
#pragma once

#include "model/blocks/block.h"

typedef struct {
    const char *projection, *norm;
    int layers, columns; // the second of one layer's input
} input_mixer_design;

typedef struct {
    const char *gate, *output;
    int layer, columns;
    activation function;
} layer_input_design;

extern const block_kind input_mixer_kind, layer_input_kind;
