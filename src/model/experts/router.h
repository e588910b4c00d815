// From a router's logits to a token's experts and their weights, and back. This is little work, so
// the host does it, to the same bits under any back end.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { EXPERT_LIMIT = 2048, EXPERTS_PER_TOKEN_LIMIT = 64 };

typedef struct {
    int experts, per_token;
    bool sigmoid;      // gives each expert its score; otherwise a softmax over all of them does
    bool renormalized; // a token's weights are divided by their sum
    float scale;       // and then multiplied by this
    // If there are groups of neighbouring experts, a token keeps to so many of them: those whose
    // two best scores add up highest.
    int groups, groups_per_token;
} router_form;

// One token's. Each array has per_token items, the best first.
typedef struct {
    int32_t *experts;
    float *weights;
} route;

// `bias`, if not NULL, is added to the scores only to choose. Of equal scores the lower expert
// wins. Whatever the logits hold, the experts are distinct.
void router_choose(const router_form *form, const float *logits, const float *bias, route to);

// Writes the gradient of the logits over them. `d_probabilities`, if not NULL, is a further
// gradient of their softmax.
void router_backward(const router_form *form, float *logits, route chosen, const float *d_weights,
                     const double *d_probabilities);

void router_softmax(const router_form *form, const float *logits, float *probabilities);
