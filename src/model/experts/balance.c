#include "model/experts/balance.h"

#include "model/parallelism.h"

static int64_t counted_experts(const model *owner) {
    return owner->job.kind == JOB_TRAIN && owner->shape.balance_coefficient != 0
               ? owner->shape.experts
               : 0;
}

router_balance balance_carve(const model *owner, arena *host_memory) {
    const int64_t experts = counted_experts(owner);
    router_balance own = {.experts = experts};
    own.choices = ARENA_ARRAY(host_memory, double, experts + 1);
    own.probabilities = ARENA_ARRAY(host_memory, double, experts + 1);
    own.d_probabilities = ARENA_ARRAY(host_memory, double, experts + 1);
    own.spare = ARENA_ARRAY(host_memory, double, experts + 1);
    return own;
}

void balance_begin(model *self) {
    router_balance *own = &self->workspace->balance;
    for (int64_t i = 0; i <= own->experts; i++)
        own->choices[i] = own->probabilities[i] = 0;
}

void balance_count(router_balance *self, const router_form *form, const float *logits,
                   route chosen) {
    float probabilities[EXPERT_LIMIT];
    router_softmax(form, logits, probabilities);
    for (int i = 0; i < form->experts; i++)
        self->probabilities[i] += probabilities[i];
    for (int j = 0; j < form->per_token; j++)
        self->choices[chosen.experts[j]]++;
    self->choices[self->experts]++;
}

double balance_settle(pass *p, double scale) {
    router_balance *self = &p->space->balance;
    double *all = self->d_probabilities, loss = 0;
    memcpy(all, self->choices, (size_t)(self->experts + 1) * sizeof *all);
    if (p->space->parallelism->add_up_counts)
        p->space->parallelism->add_up_counts(p, all, self->choices, self->spare, self->experts + 1);
    const double tokens = all[self->experts];
    const double factor =
        p->model->shape.balance_coefficient * (double)self->experts / (tokens * tokens);
    for (int64_t i = 0; i < self->experts; i++) {
        loss += factor * all[i] * self->probabilities[i];
        all[i] *= factor * scale;
    }
    return loss;
}
