// Adam's settings, and the constants that the ops take from them.
#pragma once

#include "backend/backend.h"

typedef enum { MOMENTS_F32, MOMENTS_8BIT } moment_format;

typedef struct {
    double beta1, beta2, epsilon, weight_decay;
    bool coupled_decay; // added to the gradient, as in Adam; otherwise as in AdamW
    bool bias_correction;
    bool exempt_vectors; // Trainer's rule: biases and the weights of norms do not decay
    moment_format moments;
} adam_settings;

// For update number `update` (from 1) of a matrix or of a vector. The salt is zero.
adam_step adam_step_at(const adam_settings *adam, int64_t update, double rate,
                       double gradient_scale, bool vector);
