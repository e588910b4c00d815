// From the stream to logits, or to a loss and its gradient.
#pragma once

#include "model/pass.h"

// How many logits of a token a loss works on at once.
int64_t head_logit_columns(const model *owner);
// How many of the sequence's tokens go through the head.
int64_t head_scored_tokens(const sequence *row);

head_buffers head_carve(const model *owner, arena *memory, arena *host_memory);
void head_logits(pass *p);
// The loss of chunks [first, end), which is added to *sums. In training each chunk's stream then
// becomes its gradient.
void head_loss(pass *p, int64_t first, int64_t end, float scale, target_sums *sums);
