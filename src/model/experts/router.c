#include "model/experts/router.h"

#include <assert.h>
#include <math.h>
#include <stddef.h>

// The indices of the `count` highest of some values, highest first.
static void find_highest(const float *values, int total, int count, int32_t *best) {
    assert(count > 0 && count <= total);
    for (int32_t next = 0, found = 0; next < total; next++) {
        if (found == count && !(values[next] > values[best[count - 1]]))
            continue;
        int at = found < count ? found++ : count - 1;
        for (; at > 0 && values[next] > values[best[at - 1]]; at--)
            best[at] = best[at - 1];
        best[at] = next;
    }
}

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

void router_softmax(const router_form *form, const float *logits, float *probabilities) {
    float highest = logits[0], sum = 0;
    for (int i = 1; i < form->experts; i++)
        highest = fmaxf(highest, logits[i]);
    for (int i = 0; i < form->experts; i++)
        sum += probabilities[i] = expf(logits[i] - highest);
    for (int i = 0; i < form->experts; i++)
        probabilities[i] /= sum;
}

static void keep_best_groups(const router_form *form, float *scores) {
    const int size = form->experts / form->groups;
    assert(size >= 2);
    float sums[EXPERT_LIMIT / 2];
    int32_t best[EXPERT_LIMIT / 2] = {0}, two[2] = {0};
    bool kept[EXPERT_LIMIT / 2] = {0};
    for (int group = 0; group < form->groups; group++) {
        const float *own = scores + (ptrdiff_t)group * size;
        find_highest(own, size, 2, two);
        sums[group] = own[two[0]] + own[two[1]];
    }
    find_highest(sums, form->groups, form->groups_per_token, best);
    for (int i = 0; i < form->groups_per_token; i++)
        kept[best[i]] = true;
    for (int i = 0; i < form->experts; i++)
        scores[i] = kept[i / size] ? scores[i] : -INFINITY;
}

// The chosen experts' scores, and what those are divided by.
static float score_chosen(const router_form *form, const float *logits, const int32_t *experts,
                          float *scores) {
    const float highest = logits[experts[0]];
    float sum = 0;
    for (int j = 0; j < form->per_token; j++)
        sum += scores[j] =
            form->sigmoid ? sigmoid(logits[experts[j]]) : expf(logits[experts[j]] - highest);
    if (form->sigmoid)
        return form->renormalized ? sum + 1e-20f : 1;
    if (form->renormalized)
        return sum;
    sum = 0;
    for (int i = 0; i < form->experts; i++)
        sum += expf(logits[i] - highest);
    return sum;
}

static void choose_by_sigmoid(const router_form *form, const float *logits, const float *bias,
                              int32_t *experts) {
    float scores[EXPERT_LIMIT] = {0};
    for (int i = 0; i < form->experts; i++)
        scores[i] = sigmoid(logits[i]) + (bias ? bias[i] : 0);
    if (form->groups > form->groups_per_token)
        keep_best_groups(form, scores);
    find_highest(scores, form->experts, form->per_token, experts);
}

void router_choose(const router_form *form, const float *logits, const float *bias, route to) {
    if (form->sigmoid)
        choose_by_sigmoid(form, logits, bias, to.experts);
    else
        find_highest(logits, form->experts, form->per_token, to.experts);
    const float divisor = score_chosen(form, logits, to.experts, to.weights);
    for (int j = 0; j < form->per_token; j++)
        to.weights[j] = to.weights[j] / divisor * form->scale;
}

void router_backward(const router_form *form, float *logits, route chosen, const float *d_weights,
                     const double *d_probabilities) {
    // Raising one score lowers all weights that share its divisor, which costs this on average.
    float shared = 0, own[EXPERTS_PER_TOKEN_LIMIT], probabilities[EXPERT_LIMIT];
    for (int j = 0; j < form->per_token && (form->renormalized || !form->sigmoid); j++)
        shared += chosen.weights[j] * d_weights[j] / form->scale;
    for (int j = 0; j < form->per_token; j++)
        own[j] = chosen.weights[j] * (d_weights[j] - (form->renormalized ? shared : 0)) *
                 (form->sigmoid ? sigmoid(-logits[chosen.experts[j]]) : 1);

    const bool over_all = !form->sigmoid && !form->renormalized;
    if (over_all || d_probabilities)
        router_softmax(form, logits, probabilities);
    double mean = 0;
    for (int i = 0; d_probabilities && i < form->experts; i++)
        mean += probabilities[i] * d_probabilities[i];
    for (int i = 0; i < form->experts; i++)
        logits[i] = (over_all ? -probabilities[i] * shared * form->scale : 0) +
                    (d_probabilities ? probabilities[i] * (float)(d_probabilities[i] - mean) : 0);
    for (int j = 0; j < form->per_token; j++)
        logits[chosen.experts[j]] += own[j];
}
