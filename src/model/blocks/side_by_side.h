// Gemma 4's mixture: a dense MLP beside the experts. Each of them has norms of its own, and so has
// the router, which leaves the block itself without an input norm.
//
//   f(x) = norm(mlp(norm(x))) + norm(experts(norm(x), router(norm(x)) / sqrt(width)))
#pragma once

#include "model/blocks/mlp.h"
#include "model/experts/experts.h"

typedef struct {
    const char *router, *router_scale; // the parameters' own names; the second is its norm's weight
    const char *before_mlp, *after_mlp, *before_experts, *after_experts;
} side_by_side_names;

typedef struct {
    side_by_side_names names;
    mlp_design mlp;
    experts_design experts;
} side_by_side_design;

extern const block_kind side_by_side_kind;
