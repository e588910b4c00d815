// Linked into a copy of the command, paced_overspill, which then goes by its passes and not by
// time.
//
// For speculation, a pass of the model takes a second, and one of a draft model half of one. The
// date is always in July 2017. With BEFORE_PASS="3 COMMAND" in the environment, the third pass
// waits for that shell command, so that a test disturbs a job at a known point.
#include "generate/scheduler.h"

#include <stdlib.h>
#include <time.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap gives these names
__typeof__(scheduler_open) __real_scheduler_open, __wrap_scheduler_open;
__typeof__(model_extend) __real_model_extend, __wrap_model_extend;
__typeof__(model_differentiate) __real_model_differentiate, __wrap_model_differentiate;
__typeof__(time) __wrap_time;

static const model *target;
static double now;

static double read_clock(void) {
    return now;
}

static void begin_pass(void) {
    static long passes;
    char *command = getenv("BEFORE_PASS");
    if (command && strtol(command, &command, 10) == ++passes && system(command))
        abort();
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
    begin_pass();
    now += self == target ? 1 : 0.5;
    return __real_model_extend(self, rows, count, observer, error);
}

bool __wrap_model_differentiate(model *self, const sequence *rows, int64_t count, double scale,
                                double targets, gradient_totals *totals, osp_error *error) {
    begin_pass();
    return __real_model_differentiate(self, rows, count, scale, targets, totals, error);
}

time_t __wrap_time(time_t *copy) {
    const time_t date = 1500000000;
    return copy ? (*copy = date) : date;
}
// NOLINTEND(bugprone-reserved-identifier)
