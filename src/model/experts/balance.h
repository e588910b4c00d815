// The routers' balancing loss, as in transformers, with a whole step as its batch:
//
//   coefficient * experts * sum over the experts of (share of choices) * (mean probability)
//
// Both means are over all tokens of all blocks.
#pragma once

#include "model/experts/router.h"
#include "model/pass.h"

router_balance balance_carve(const model *owner, arena *host_memory);
void balance_begin(model *self);
// In the forward pass, for each token of each block.
void balance_count(router_balance *self, const router_form *form, const float *logits,
                   route chosen);
// Between the two passes. Fills in the gradient of `scale` times the loss, and returns this
// process's part of the loss.
double balance_settle(pass *p, double scale);
