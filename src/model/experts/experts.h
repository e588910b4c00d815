// Routed experts, as a part of a block that has the router:
//
//   y = sum over a token's experts e of down[e](weight[e] * activation(gate[e](x)) * up[e](x))
//
// A token's terms are added in the order of the experts' numbers, whenever they were computed.
#pragma once

#include "model/blocks/block.h"
#include "model/experts/bank.h"
#include "model/experts/router.h"

typedef struct {
    const char *gate_up, *down;           // the banks' own names
    const char *choice_bias;              // as in router_choose; or NULL
    const char *gate_up_bias, *down_bias; // each with a row for each expert; or NULL
    const char *scales;                   // a factor of each expert's weight; or NULL
} expert_names;

typedef struct {
    expert_names names;
    router_form router;
    int64_t inner_width;
    activation function;
    bool transposed;    // an expert's weights are stored as [inputs, outputs]
    swiglu_form swiglu; // if it has a limit, it takes the place of `function`
} experts_design;

typedef struct {
    experts_design design;
    int gate_up, down, choice_bias, gate_up_bias, scales;
    projection down_bias; // of a token's weights for all experts
} experts;

// Each choice of an expert by a token is a row. Rows are sorted by expert, and then by token.
typedef struct {
    // Saved.
    matrix logits;    // f32, for each token: the router's, and in the end their gradient
    matrix projected; // [gate | up] for each row
    // For each row.
    int32_t *tokens;
    matrix weights, d_weights; // f32
    void *low;                 // what a bank's first LoRA factor gives
    // For a wave's rows.
    matrix gathered;            // of x or dy
    matrix activated, weighted; // the second only in training
    float *sums;
    matrix fetched; // f32: a vector on its way to the host
    // With biases or scales, a column for each expert and a row for each token.
    matrix all_weights, by_expert; // the second is f32

    // In host memory.
    float *host_logits, *host_choice_bias, *host_scales, *host_by_expert;
    route routes;    // token by token
    int32_t *row_of; // each of those
    int32_t *host_tokens;
    float *host_weights;
    bank_walk walk;
} expert_buffers;

experts add_experts(builder *parts, const experts_design *design);
expert_buffers experts_carve(const experts *self, block_room *room);
// How many of their weights a token is multiplied by.
double experts_token_weights(const experts *self, const model *owner);

// Whether guessing the experts can pay: some are on a disk that has nothing else to read.
bool experts_are_awaited(const pass *p);
// Starts to read the likeliest by own->logits, which are a guess for one token: as many as arrive
// while that is multiplied by `weights` others.
void experts_expect(pass *p, const experts *self, expert_buffers *own, double weights);

// Both passes begin with this, once own->logits is filled in. It starts to read the experts.
void experts_route(pass *p, const experts *self, expert_buffers *own, const block_room *room);
// y is f32. Without one, it only fills in what it saves.
void experts_forward(pass *p, const experts *self, expert_buffers *own, matrix y, matrix x);
// The backward pass has two halves, so that x can take the place of dy in between. The first leaves
// the gradient of the logits, and the second adds to the f32 dx.
void experts_backward_from(pass *p, const experts *self, expert_buffers *own, matrix dy);
void experts_backward_to(pass *p, const experts *self, expert_buffers *own, matrix dx, matrix x);
