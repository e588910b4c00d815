// Passes over a row of logits in host memory. They give the same bits on every CPU.
#pragma once

#include <stdint.h>

// NaN if any is.
float logits_highest(const float *logits, int64_t count);
// Copies them, with minus infinity where `allowed` is 0, and returns the highest. None is NaN.
float logits_mask(const float *logits, const uint8_t *allowed, int64_t count, float *masked);
// Where the result of logits_highest first occurs.
int64_t logits_find(const float *logits, float highest);
// The sum of exp((logit - highest) / temperature). Unless NULL, `weights` gets each term.
double logits_weigh(const float *logits, int64_t count, float highest, float temperature,
                    float *weights);
