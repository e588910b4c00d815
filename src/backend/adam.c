#include "backend/adam.h"

#include <math.h>

adam_step adam_step_at(const adam_settings *adam, int64_t update, double rate,
                       double gradient_scale, bool vector) {
    double decay = vector && adam->exempt_vectors ? 0 : adam->weight_decay;
    double first_bias = adam->bias_correction ? 1 - pow(adam->beta1, (double)update) : 1;
    double second_bias = adam->bias_correction ? 1 - pow(adam->beta2, (double)update) : 1;
    return (adam_step){
        .gradient_scale = (float)gradient_scale,
        .coupled_decay = adam->coupled_decay ? (float)decay : 0,
        .beta1 = (float)adam->beta1,
        .beta1_complement = (float)(1 - adam->beta1),
        .beta2 = (float)adam->beta2,
        .beta2_complement = (float)(1 - adam->beta2),
        .shrink = adam->coupled_decay ? 1 : (float)(1 - rate * decay),
        .step_size = (float)(rate / first_bias),
        .correction = (float)(1 / sqrt(second_bias)),
        .epsilon = (float)adam->epsilon,
    };
}
