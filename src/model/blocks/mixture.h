// A mixture of experts, where the shared expert and its gate are optional:
//
//   f(x) = experts(x, router(x)) + sigmoid(shared_gate(x)) * shared(x)
#pragma once

#include "model/blocks/mlp.h"
#include "model/experts/experts.h"

typedef struct {
    const char *router, *router_bias; // the parameters' own names; the second may be NULL
    expert_names experts;
    mlp_names shared;
    const char *shared_gate;
} mixture_names;

typedef struct {
    mixture_names names;
    router_form router;
    int64_t expert_width, shared_width; // the second is 0 without a shared expert
    activation function;
    // As in experts_design.
    bool transposed;
    swiglu_form swiglu;
} mixture_design;

extern const block_kind mixture_kind;
