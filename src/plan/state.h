// The kinds of state that a job holds. Each kind has its own spill file, its own slots and its own
// share of the budget. What else sets kinds apart is in one table.
#pragma once

#include <stdbool.h>

typedef enum {
    STATE_FROZEN,  // weights that are only read
    STATE_WEIGHTS, // weights being trained
    STATE_MASTER,  // the low halves of their fp32 values
    STATE_MOMENTS,
    STATE_GRADIENTS,
    STATE_ACCUMULATORS, // fp32 gradient sums, carried from chunk to chunk
    STATE_GATHERED,     // whole copies of weights that ranks share
    STATE_STREAM,       // the residual stream between blocks, and then its gradient
    STATE_ACTIVATIONS,  // kept for the backward pass
    STATE_LOGITS,       // kept from the loss for its gradient
    STATE_KV,
    STATE_RECURRENT,    // what recurrent blocks keep of each row in its place
    STATE_ROW_CACHE,    // the rows of embedding tables that tokens have looked up
    STATE_EXPERT_CACHE, // in generation: the experts that routers have picked
    STATE_FACTOR_CACHE, // and their LoRA factors, which are too small for the same slots
    STATE_KINDS
} state_kind;

// DeepSpeed's offload_param is about the first of these, and its offload_optimizer the second.
typedef enum {
    ROLE_WEIGHTS,
    ROLE_OPTIMIZER,
    ROLE_WORKING, // of use only while a job runs
    ROLE_CACHE,   // has no tensors of its own: its slots hold the tiles that data chooses
} state_role;

typedef struct {
    const char *name; // in plans and reports
    state_role role;
    bool lasting;     // its value outlives a placement
    bool model_state; // as ZeRO counts it: the weights, their gradients and the optimizer
    int tiles_in_use; // the most that a pass holds at once
} state_traits;

extern const state_traits state_kinds[STATE_KINDS];
