// What would make a job write less. Each remedy is planned, and named only if it does.
#include "base/sizes.h"
#include "placing/internal.h"

#include <math.h>

#define HEAVY_WRITING_BYTES 1e12
#define WORTH_SAYING 0.75           // of the writes, at most, are left by a remedy that is named
#define LARGEST_BUDGET (4096 * GIB) // worth doubling

enum { MOST_DOUBLINGS = 6 };

static bool helps(const placed_model *self, double written_bytes) {
    return written_bytes <= WORTH_SAYING * plan_all_written_bytes(&self->plan);
}

static void advise(placed_model *self, const char *change, double written_bytes) {
    buffer *advice = &self->wear_advice;
    if (helps(self, written_bytes))
        buffer_format(advice, "%s%s: %s", advice->size ? "; " : "", change,
                      written_bytes > 0 ? format_amount(written_bytes).text : "nothing");
}

// Infinite if the job does not fit.
static bool find_writes(placed_model *self, const workload *job, int64_t budget_bytes,
                        double *written_bytes, osp_error *error) {
    plan other;
    if (!placed_plan_other(self, job, budget_bytes, &other, error))
        return false;
    *written_bytes = plan_fits(&other) ? plan_all_written_bytes(&other) : INFINITY;
    return true;
}

static bool advise_on(placed_model *self, const char *change, const workload *job,
                      osp_error *error) {
    double written;
    if (!find_writes(self, job, self->budget_bytes, &written, error))
        return false;
    advise(self, change, written);
    return true;
}

static bool advise_on_memory(placed_model *self, osp_error *error) {
    double written = INFINITY;
    int64_t budget_bytes = self->budget_bytes;
    for (int i = 0; i < MOST_DOUBLINGS && budget_bytes < LARGEST_BUDGET && !helps(self, written);
         i++)
        if (!find_writes(self, &self->planned, budget_bytes *= 2, &written, error))
            return false;
    advise(self, placed_memory_flag(self, budget_bytes).text, written);
    return true;
}

static bool advise_on_batch(placed_model *self, osp_error *error) {
    workload smaller = self->planned;
    double written = INFINITY;
    for (smaller.most_batch = self->plan.demand.geometry.batch;
         smaller.most_batch > 1 && !helps(self, written);) {
        smaller.most_batch /= 2;
        if (!find_writes(self, &smaller, self->budget_bytes, &written, error))
            return false;
    }
    flag_text change;
    snprintf(change.text, sizeof change.text, "--batch-size %lld", (long long)smaller.most_batch);
    advise(self, change.text, written);
    return true;
}

// These two change the model, so they are reckoned from the present plan.
static void advise_on_optimizer(placed_model *self) {
    const plan *chosen = &self->plan;
    const double all = plan_all_written_bytes(chosen);
    double of_model = 0;
    for (state_kind kind = 0; kind < STATE_KINDS; kind++)
        of_model += state_kinds[kind].model_state ? plan_written_bytes(chosen, kind) : 0;
    if (loaded_has_adapter(self->loaded))
        return;
    const double moments = plan_written_bytes(chosen, STATE_MOMENTS);
    const double packed = (double)chosen->demand.states[STATE_MOMENTS].bytes / 4 -
                          (double)chosen->states[STATE_MOMENTS].resident_bytes;
    if (!self->loaded->model.packs_moments)
        advise(self, "--optim adamw_8bit",
               all - chosen->demand.passes * (moments - fmax(packed, 0)));
    if (helps(self, all - chosen->demand.passes * of_model))
        buffer_format(&self->wear_advice, "%s--lora-rank", self->wear_advice.size ? "; " : "");
}

static bool advise_on_training(placed_model *self, osp_error *error) {
    workload recomputing = self->planned, larger = workload_enlarged(self->planned);
    recomputing.recompute = true;
    larger.steps = divide_up(larger.steps, ENLARGEMENT);
    if (!advise_on(self, "--gradient-checkpointing", &recomputing, error) ||
        (self->planned.steps >= ENLARGEMENT &&
         !advise_on(self, "8 times the --gradient-accumulation-steps", &larger, error)))
        return false;
    advise_on_optimizer(self);
    return true;
}

bool placed_writes_heavily(const placed_model *self) {
    return plan_all_written_bytes(&self->plan) > HEAVY_WRITING_BYTES;
}

bool placed_advise_on_wear(placed_model *self, osp_error *error) {
    const job_kind kind = self->planned.kind;
    buffer_truncate(&self->wear_advice, 0);
    if (!placed_writes_heavily(self) || self->loaded->asked.is_draft)
        return true;
    return advise_on_memory(self, error) &&
           (kind != JOB_GENERATE || advise_on_batch(self, error)) &&
           (kind != JOB_TRAIN || advise_on_training(self, error));
}
