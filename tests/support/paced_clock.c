// Linked into a copy of the command, whose speculation then goes by counted passes and not by time.
// A pass of the model takes a second, and one of a draft model half of one.
#include "generate/scheduler.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap gives these names
__typeof__(scheduler_open) __real_scheduler_open, __wrap_scheduler_open;
__typeof__(model_extend) __real_model_extend, __wrap_model_extend;

static const model *target;
static double now;

static double read_clock(void) {
    return now;
}

scheduler *__wrap_scheduler_open(const scheduler_setup *setup, int64_t slots,
                                 generation_counts *counts, osp_error *error) {
    scheduler_setup paced = *setup;
    paced.clock = read_clock;
    target = setup->target.model;
    return __real_scheduler_open(&paced, slots, counts, error);
}

bool __wrap_model_extend(model *self, const sequence *rows, int64_t count,
                         const osp_observer *observer, osp_error *error) {
    now += self == target ? 1 : 0.5;
    return __real_model_extend(self, rows, count, observer, error);
}
// NOLINTEND(bugprone-reserved-identifier)
