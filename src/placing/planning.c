// Dividing the budget between a model, its draft and the buffers of files, and planning each.
#include "backend/gpu.h"
#include "base/sizes.h"
#include "loading/quantize.h"
#include "placing/internal.h"

// With more rows than this, a pass has no time to spare for draft tokens.
enum { DRAFTED_ROWS = 16 };

static bool check_gpu_budget(const placed_model *self, osp_error *error) {
    int64_t least_bytes = self->plan.gpu.minimum_bytes;
    if (least_bytes <= placed_gpu_budget_bytes(self))
        return true;
    if (least_bytes > self->runtime->device->gpu->free_bytes)
        return FAIL(error, OSP_ERROR_BUDGET,
                    "this job needs %s of GPU memory, and the card has %s free; end the other "
                    "programs that use it, lower --max-length, or use --device cpu",
                    size_format(least_bytes).text,
                    size_format(self->runtime->device->gpu->free_bytes).text);
    if (!self->gpu_limit_bytes)
        return FAIL(error, OSP_ERROR_BUDGET,
                    "each rank needs %s of GPU memory, and one has only %s; start one rank for "
                    "each card, and end the other programs that use them",
                    size_format(least_bytes).text, size_format(placed_gpu_budget_bytes(self)).text);
    return FAIL(error, OSP_ERROR_BUDGET,
                "this job needs %lld bytes of GPU memory, and the budget is %lld; --gpu-memory "
                "%lldMiB would do",
                (long long)least_bytes, (long long)placed_gpu_budget_bytes(self),
                (long long)divide_up(least_bytes, MIB));
}

static bool check_spill_folder(placed_model *self, osp_error *error) {
    if (!self->plan.disk_bytes || self->runtime->options.dry_run)
        return true;
    if (!disk_allows_spills(self->runtime->spill_folder.text, error))
        return false;
    return disk_require(
        self->runtime->spill_folder.text,
        self->disk_sharers * (self->plan.disk_bytes - store_disk_bytes(self->loaded->store)),
        self->planned.kind == JOB_GENERATE ? "the KV cache (see --offload-dir and --max-new-tokens)"
                                           : "the spill files (see --offload-dir)",
        error);
}

static bool plan_within(placed_model *self, const workload *job, int64_t budget_bytes,
                        const spill_room *disk, osp_error *error) {
    self->plan = placed_empty_plan(self, budget_bytes, disk->free_bytes);
    if (!model_plan(&self->loaded->model, job, &self->plan, error))
        return false;
    self->plan.gpu.budget_bytes = placed_gpu_budget_bytes(self);
    self->plan.gpu.minimum_bytes += self->least_draft_gpu_bytes;
    self->plan.budget_bytes = self->budget_bytes;
    self->plan.minimum_bytes = max64(self->plan.minimum_bytes, placed_least_to_start(self));
    self->plan.minimum_bytes = max64(self->plan.minimum_bytes,
                                     job->other_bytes + quantize_least_bytes(&self->loaded->model));
    // No rank has more rows of a tile than rank 0, so its plan serves all.
    return comm_share(self->runtime->comm, "the plan", &self->plan, sizeof self->plan, error) &&
           check_gpu_budget(self, error);
}

// Plans the draft's part of a job within `budget_bytes`, or else within the least that it needs.
static bool plan_draft(placed_model *self, const workload *job, int64_t budget_bytes,
                       osp_error *error) {
    placed_model *draft = &self->draft->placed;
    int64_t longest = min64(job->longest, draft->loaded->model.shape.context);
    int64_t rows =
        min64(job->most_batch ? min64(job->most_batch, job->rows) : job->rows, DRAFTED_ROWS);
    workload part =
        placed_workload(draft, (workload){.kind = JOB_GENERATE,
                                          .rows = rows,
                                          .tokens = min64(job->tokens, rows * longest),
                                          .longest = longest,
                                          .pool_tokens = job->pool_tokens,
                                          .steps = job->steps,
                                          .other_bytes_per_prompt = kv_cache_bytes(1, longest)});
    draft->budget_bytes = budget_bytes;
    if (placed_plan(draft, &part, error))
        return true;
    draft->budget_bytes = draft->plan.minimum_bytes;
    return budget_bytes < draft->budget_bytes && placed_plan(draft, &part, error);
}

// A draft runs several times for each pass, so it gets what it can use of the GPU's slack. Both
// plans count the GPU's own context, which is there only once.
static bool share_gpu(placed_model *self, const workload *job, const spill_room *disk,
                      osp_error *error) {
    self->draft_gpu_bytes = self->least_draft_gpu_bytes = 0;
    if (!self->runtime->device->gpu || !placed_uses_draft(self))
        return true;
    const gpu_plan *drafted = &self->draft->placed.plan.gpu;
    int64_t *draft_budget = &self->draft->placed.gpu_limit_bytes;
    int64_t shared_bytes = self->runtime->device->gpu->own_bytes;
    *draft_budget = 0;
    if (!plan_draft(self, job, self->budget_bytes, error))
        return false;
    self->draft_gpu_bytes = self->least_draft_gpu_bytes = drafted->minimum_bytes - shared_bytes;
    if (!plan_within(self, job, self->budget_bytes, disk, error))
        return false;
    int64_t slack = placed_gpu_budget_bytes(self) - self->plan.gpu.minimum_bytes;
    *draft_budget = drafted->minimum_bytes + slack - min64(slack / 4, 512 * MIB);
    if (!plan_draft(self, job, self->budget_bytes, error))
        return false;
    *draft_budget = drafted->memory_bytes;
    self->draft_gpu_bytes = drafted->memory_bytes - shared_bytes;
    return true;
}

// Plans with the least for everything else, which finds the minimum. Then takes a little of the
// slack for files and rows, lets a draft model take what it can use, and plans with the rest.
bool placed_plan(placed_model *self, const workload *job, osp_error *error) {
    spill_room disk;
    if (!placed_release(self, error)) // a placement that stays must keep its plan
        return false;
    self->planned = *job;
    if (!runtime_find_spill_room(self->runtime, store_disk_bytes(self->loaded->store), &disk,
                                 error))
        return false;
    self->disk_sharers = disk.sharers;
    if (!share_gpu(self, job, &disk, error) ||
        (placed_uses_draft(self) && !plan_draft(self, job, 0, error)))
        return false;
    workload beside_draft = *job;
    int64_t least_draft_bytes =
        placed_uses_draft(self) ? self->draft->placed.plan.minimum_bytes : 0;
    beside_draft.other_bytes += least_draft_bytes;
    if (!plan_within(self, &beside_draft, self->budget_bytes, &disk, error))
        return false;
    int64_t minimum_bytes = self->plan.minimum_bytes, slack = self->budget_bytes - minimum_bytes;
    if (slack < 0)
        return placed_refuse_budget(self, minimum_bytes, true, error);

    self->spare_bytes = round_down(min64(slack / 32, placed_most_spare_bytes(self)), MIB);
    if (placed_uses_draft(self)) {
        int64_t for_reading_ahead = min64(slack / 8, 64 * MIB);
        if (!plan_draft(self, job,
                        least_draft_bytes + slack - self->spare_bytes - for_reading_ahead, error))
            return false;
        beside_draft.other_bytes = job->other_bytes + self->draft->placed.plan.memory_bytes;
    }
    if ((placed_uses_draft(self) ||
         self->plan.memory_bytes > self->budget_bytes - self->spare_bytes) &&
        !plan_within(self, &beside_draft, self->budget_bytes - self->spare_bytes, &disk, error))
        return false;
    self->plan.minimum_bytes = minimum_bytes;
    // No rank may take its disk before the others have counted what is free.
    return check_spill_folder(self, error) && placed_advise_on_wear(self, error) &&
           comm_meet(self->runtime->comm, "planning", (rank_note){0}, error);
}
