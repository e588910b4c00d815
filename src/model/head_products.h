// Products in which each head meets only its own rows of a weight. Latent attention decodes so.
#pragma once

#include "model/pass.h"

// The weight's rows are an equal run for each head. Of a run, `count` from `first` on are meant.
typedef struct {
    int weight, heads;
    int64_t first, count;
} head_rows;

// How many floats a token needs as `room`.
int64_t head_products_room(const model *owner, head_rows which);

// For every head, y = x W', or y = x W. Both have LoRA's term if the weight has factors, and no
// dropout. x and y are dense, and y is f32.
void project_heads(pass *p, head_rows which, matrix y, matrix x, float *room);
void project_heads_back(pass *p, head_rows which, matrix y, matrix x, float *room);

// project and project_backward, for a frozen weight in two parts, each with a run for every head.
void project_parts(pass *p, projection which, matrix y, matrix x);
void project_parts_backward(pass *p, projection which, matrix dx, matrix dy, matrix x);

// A dense matrix with a row for each token, as one with a row for each head of each token.
static inline matrix by_head(matrix dense, int64_t heads) {
    return matrix_dense(dense.data, dense.type, dense.rows * heads, dense.columns / heads);
}
