#include "train/loss_scale.h"

#include <math.h>

enum { SKIPPED_STEP_LIMIT = 10 };

loss_scale loss_scale_begin(const loss_scale_settings *settings) {
    return (loss_scale){.scale = settings->initial, .hysteresis_left = settings->hysteresis};
}

static bool lower(loss_scale *self, const loss_scale_settings *settings) {
    self->clean_steps = 0;
    if (self->hysteresis_left > 1) {
        self->hysteresis_left--;
        return true;
    }
    if (self->scale == settings->minimum && settings->fatal_at_minimum)
        return false;
    self->scale = fmax(self->scale / 2, settings->minimum);
    return true;
}

bool loss_scale_update(loss_scale *self, const loss_scale_settings *settings, bool overflowed) {
    if (!settings->dynamic)
        return true;
    if (overflowed)
        return lower(self, settings);
    bool grows = self->clean_steps > 0 && self->clean_steps % settings->window == 0;
    if (grows)
        self->scale *= 2;
    if (grows || settings->consecutive_hysteresis)
        self->hysteresis_left = settings->hysteresis;
    self->clean_steps++;
    return true;
}

bool loss_scale_judge(loss_scale *self, const loss_scale_settings *settings, bool skipped,
                      int64_t *skipped_in_a_row, osp_error *error) {
    // While a later step may yet succeed with a lower scale, a skip is no sign of divergence.
    bool excused = settings->dynamic && self->scale > settings->minimum;
    *skipped_in_a_row = skipped && !excused ? *skipped_in_a_row + 1 : 0;
    if (!loss_scale_update(self, settings, skipped))
        return FAIL(error, OSP_ERROR_DIVERGED,
                    "the gradients overflow even at the lowest loss scale; train in bf16, or "
                    "lower the learning rate");
    if (*skipped_in_a_row >= SKIPPED_STEP_LIMIT)
        return FAIL(error, OSP_ERROR_DIVERGED,
                    "the gradients were not finite in %d steps in a row; check the model's "
                    "weights, or lower the learning rate",
                    SKIPPED_STEP_LIMIT);
    return true;
}
