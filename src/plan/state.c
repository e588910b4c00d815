#include "plan/state.h"

// A norm holds a weight and a bias, or their gradients; an update holds both moments.
// clang-format off
const state_traits state_kinds[STATE_KINDS] = {
    //                       name                role            lasting model_state   tiles_in_use
    [STATE_FROZEN]       = {"weights",          ROLE_WEIGHTS,   true,   true,         2},
    [STATE_WEIGHTS]      = {"trained weights",  ROLE_WEIGHTS,   true,   true,         3},
    [STATE_MASTER]       = {"master weights",   ROLE_OPTIMIZER, true,   true,         1},
    [STATE_MOMENTS]      = {"moments",          ROLE_OPTIMIZER, true,   true,         2},
    [STATE_GRADIENTS]    = {"gradients",        ROLE_OPTIMIZER, false,  true,         2},
    [STATE_ACCUMULATORS] = {"gradient sums",    ROLE_WORKING,   false,  true,         1},
    [STATE_GATHERED]     = {"gathered weights", ROLE_WORKING,   false,  false,        1},
    [STATE_STREAM]       = {"hidden states",    ROLE_WORKING,   false,  false,        1},
    [STATE_ACTIVATIONS]  = {"activations",      ROLE_WORKING,   false,  false,        1},
    [STATE_LOGITS]       = {"logits",           ROLE_WORKING,   false,  false,        1},
    [STATE_KV]           = {"KV cache",         ROLE_WORKING,   false,  false,        1},
    [STATE_RECURRENT]    = {"recurrent states", ROLE_WORKING,   false,  false,        2},
    [STATE_ROW_CACHE]    = {"embedding rows",   ROLE_CACHE,     false,  false,        2},
    [STATE_EXPERT_CACHE] = {"experts",          ROLE_CACHE,     false,  false,        2},
    [STATE_FACTOR_CACHE] = {"experts' factors", ROLE_CACHE,     false,  false,        2},
};
// clang-format on
