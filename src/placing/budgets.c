// What a plan may spend, and the plans that other budgets would get.
#include "base/sizes.h"
#include "placing/internal.h"

int64_t placed_gpu_budget_bytes(const placed_model *self) {
    int64_t whole_bytes = self->runtime->gpu_budget_bytes;
    return self->gpu_limit_bytes ? min64(self->gpu_limit_bytes, whole_bytes) : whole_bytes;
}

plan placed_empty_plan(const placed_model *self, int64_t budget_bytes, int64_t free_disk_bytes) {
    plan empty = {.budget_bytes = budget_bytes, .free_disk_bytes = free_disk_bytes};
    if (self->runtime->device->gpu)
        empty.gpu.budget_bytes = max64(placed_gpu_budget_bytes(self) - self->draft_gpu_bytes, 1);
    return empty;
}

int64_t placed_most_spare_bytes(const placed_model *self) {
    const bool writes_files = self->planned.kind == JOB_TRAIN || self->planned.kind == JOB_ACCESS;
    return self->loaded->asked.is_draft ? 0 : writes_files ? 24 * MIB : 8 * MIB;
}

bool placed_plan_other(placed_model *self, const workload *job, int64_t budget_bytes, plan *other,
                       osp_error *error) {
    workload beside_draft = *job;
    beside_draft.other_bytes += placed_uses_draft(self) ? self->draft->placed.plan.memory_bytes : 0;
    *other = placed_empty_plan(self, budget_bytes - self->spare_bytes, self->plan.free_disk_bytes);
    return model_plan(&self->loaded->model, &beside_draft, other, error);
}

flag_text placed_memory_flag(const placed_model *self, int64_t budget_bytes) {
    const int64_t more_spare_bytes =
        min64(budget_bytes / 31, placed_most_spare_bytes(self) - self->spare_bytes);
    const int64_t bytes = runtime_budget_for(self->runtime, budget_bytes + more_spare_bytes);
    const bool is_large = bytes > 8 * GIB;
    flag_text flag;
    snprintf(flag.text, sizeof flag.text, "--memory %lld%s",
             (long long)divide_up(bytes, is_large ? GIB : MIB), is_large ? "GiB" : "MiB");
    return flag;
}
