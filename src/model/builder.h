// Putting an architecture together, in the order of its forward pass. Running out of memory is
// reported once, at the end.
#pragma once

#include "base/buffer.h"
#include "model/architecture.h"

typedef struct {
    architecture *shape;
    char prefix[64];    // of the modules being added, such as "model.layers.3."
    bool transposed;    // projections are stored as [inputs, outputs]
    float branch_scale; // of the blocks being added; 0 for none
    buffer parameters, blocks, constants;
} builder;

// A NULL name is that of a part which this model lacks, and adds nothing. The first takes all of
// the shape as it is, and the others name a module.
int add_parameter(builder *self, const char *name, parameter_shape shape);
int add_matrix(builder *self, const char *module, int64_t rows, int64_t columns);
projection add_projection(builder *self, const char *module, int64_t inputs, int64_t outputs,
                          bool biased);
// Makes two parameters of the latest one, as in stored_form: the first has so many outputs of each
// of its `runs` matrices. Returns the second.
int split_parameter(builder *self, int runs, int64_t leading_outputs);
// Spares a projection from being quantized.
void keep_exact(builder *self, projection which);
// For a parameter that gets no gradient.
void keep_constant(builder *self, int index);
// It has a bias if the architecture's norms are centered.
normalizer add_norm(builder *self, const char *module, int64_t width);
// Returns where they start in architecture.constants.
int64_t add_constants(builder *self, const float *values, int64_t count);

// The norms and the scale around a block, as in `block`; NULL for those that it lacks.
typedef struct {
    const char *input_norm, *branch_norm, *sum_norm, *sum_scale;
    bool skipless;
} residual_names;

// `design` is of the type that the kind's header gives.
void add_block(builder *self, const struct block_kind *kind, const void *design,
               residual_names around, float dropout);

// Hands everything to the architecture, which is then to be freed even after a failure.
bool builder_finish(builder *self, osp_error *error);
