// DeepSpeed's loss scale for fp16: as large as it can be without overflowing the gradients.
#pragma once

#include "base/error.h"

typedef struct {
    bool dynamic;
    double initial; // 1, and not dynamic, unless the compute type is f16
    double minimum;
    int64_t window;              // clean steps between doublings
    int64_t hysteresis;          // overflows that it takes to start halving
    bool consecutive_hysteresis; // a clean step forgives earlier overflows
    bool fatal_at_minimum;
} loss_scale_settings;

// All that a checkpoint has to keep.
typedef struct {
    double scale; // multiplies the loss of the next step
    int64_t hysteresis_left, clean_steps;
} loss_scale;

loss_scale loss_scale_begin(const loss_scale_settings *settings);
// Once after every step. False: it overflowed at the minimum scale, and the run has to end.
bool loss_scale_update(loss_scale *self, const loss_scale_settings *settings, bool overflowed);
// loss_scale_update, which also counts skipped steps and fails once training has diverged.
bool loss_scale_judge(loss_scale *self, const loss_scale_settings *settings, bool skipped,
                      int64_t *skipped_in_a_row, osp_error *error);
