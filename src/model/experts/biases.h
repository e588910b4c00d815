// The biases of experts' first products: a matrix with a row for each expert.
#pragma once

#include "model/pass.h"

// The rows of `all` are sorted by expert, and `first_rows` is as in bank_walk.

// Fills each row with its expert's bias.
void biases_spread(pass *p, parameter *bias, const int32_t *first_rows, matrix all);
// Adds each row to the gradient of its expert's bias. `room` has a row of floats.
void biases_backward(pass *p, parameter *bias, const int32_t *first_rows, matrix all, float *room);
