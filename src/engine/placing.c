// Keeping every phase under the budget: planning, and changing placements.
#include "backend/gpu.h"
#include "base/machine.h"
#include "base/sizes.h"
#include "engine/engine.h"

#define LEAST_BUFFER_BYTES MIB

int64_t engine_standing_bytes(const osp_engine *self) {
    int64_t per_parameter = 3 * sizeof(parameter) + 4 * sizeof(parameter_shape);
    return self->process_bytes + self->index_bytes + self->chat_bytes +
           self->model.shape.parameter_count * per_parameter +
           (self->tokenizer ? tokenizer_describe(self->tokenizer)->held_bytes : 0);
}

int64_t engine_least_to_start(const osp_engine *self) {
    const tokenizer_facts *words = self->tokenizer ? tokenizer_describe(self->tokenizer) : NULL;
    return engine_standing_bytes(self) +
           max64(self->reading_bytes, words ? words->peak_bytes - words->held_bytes : 0);
}

int64_t engine_buffer_bytes(const osp_engine *self) {
    return LEAST_BUFFER_BYTES + self->spare_bytes;
}

// Training holds a step's rows, and evaluation one chunk's, each of at least two tokens.
static batch_limits batch_for(const osp_engine *self, const workload *job) {
    bool trains = job->kind == JOB_TRAIN;
    int64_t tokens = trains ? job->tokens : min64(job->tokens, max64(LARGEST_CHUNK, job->longest));
    int64_t scored_rows = !trains || job->evaluates ? tokens / 2 : 0;
    return (batch_limits){max64(trains ? job->rows : 0, scored_rows), tokens, job->longest,
                          comm_ranks(self->comm)};
}

static bool has_batch(const workload *job) {
    return job->kind == JOB_TRAIN || job->kind == JOB_EVALUATE;
}

workload engine_workload(const osp_engine *self, workload job) {
    job.compute = self->settings.dtype_chosen ? self->settings.dtype : self->stored_type;
    job.optimizer_on_disk = self->settings.optimizer_on_disk;
    job.parameters_on_disk = self->settings.parameters_on_disk;
    job.optimizer_off_gpu = self->settings.optimizer_off_gpu;
    job.parameters_off_gpu = self->settings.parameters_off_gpu;
    job.unpinned = self->settings.unpinned;
    job.picks_zero_stage = job.kind == JOB_TRAIN && self->settings.zero_stage == ZERO_STAGE_BY_PLAN;
    if (job.kind != JOB_ACCESS)
        job.zero_stage =
            job.picks_zero_stage ? 3 : (int)max64(job.zero_stage, self->settings.zero_stage);
    job.other_bytes += engine_standing_bytes(self) + LEAST_BUFFER_BYTES;
    if (has_batch(&job))
        job.other_bytes += (job.evaluates ? 3 : 2) * (int64_t)DATASET_MEMORY_BYTES +
                           batch_bytes(batch_for(self, &job));
    return job;
}

bool engine_unplace(osp_engine *self, osp_error *error) {
    if (!model_unplace(&self->model, error) || (self->draft && !engine_unplace(self->draft, error)))
        return false;
    kv_cache_close(&self->cache);
    batch_close(&self->batch);
    release_free_heap();
    return true;
}

bool engine_refuse_budget(const osp_engine *self, int64_t least_bytes, bool exact,
                          osp_error *error) {
    bool many_threads = !self->device->gpu && self->device->host_bytes > least_bytes / 4;
    return FAIL(
        error, OSP_ERROR_BUDGET,
        "this job needs %s%lld bytes of memory, and the budget is %lld; --memory %lldMiB %s%s",
        exact ? "" : "at least ", (long long)least_bytes, (long long)self->budget_bytes,
        (long long)divide_up(least_bytes, MIB), exact ? "would do" : "is the least to try",
        many_threads ? ", or less with fewer --threads" : "");
}

// A draft's is what its owner leaves it, if that is set.
static int64_t gpu_budget_bytes(const osp_engine *self) {
    int64_t left = self->is_draft ? self->options.gpu_memory_bytes : 0;
    return left ? min64(left, self->gpu_budget_bytes) : self->gpu_budget_bytes;
}

static bool check_gpu_budget(const osp_engine *self, osp_error *error) {
    int64_t least_bytes = self->plan.gpu.minimum_bytes;
    if (least_bytes <= gpu_budget_bytes(self))
        return true;
    if (least_bytes > self->device->gpu->free_bytes)
        return FAIL(error, OSP_ERROR_BUDGET,
                    "this job needs %s of GPU memory, and the card has %s free; end the other "
                    "programs that use it, lower --max-length, or use --device cpu",
                    size_format(least_bytes).text, size_format(self->device->gpu->free_bytes).text);
    if (!self->options.gpu_memory_bytes)
        return FAIL(error, OSP_ERROR_BUDGET,
                    "each rank needs %s of GPU memory, and one has only %s; start one rank for "
                    "each card, and end the other programs that use them",
                    size_format(least_bytes).text, size_format(gpu_budget_bytes(self)).text);
    return FAIL(error, OSP_ERROR_BUDGET,
                "this job needs %lld bytes of GPU memory, and the budget is %lld; --gpu-memory "
                "%lldMiB would do",
                (long long)least_bytes, (long long)gpu_budget_bytes(self),
                (long long)divide_up(least_bytes, MIB));
}

static bool check_spill_folder(osp_engine *self, osp_error *error) {
    if (!self->plan.disk_bytes || self->options.dry_run)
        return true;
    if (!disk_allows_spills(self->spill_folder.text, error))
        return false;
    return disk_require(
        self->spill_folder.text,
        self->disk_sharers * (self->plan.disk_bytes - store_disk_bytes(self->store)),
        self->planned.kind == JOB_GENERATE ? "the KV cache (see --offload-dir and --max-new-tokens)"
                                           : "the spill files (see --offload-dir)",
        error);
}

static bool plan_within(osp_engine *self, const workload *job, int64_t budget_bytes,
                        const disk_facts *disk, osp_error *error) {
    self->plan = (plan){.budget_bytes = budget_bytes, .free_disk_bytes = disk->free_bytes};
    if (self->device->gpu)
        self->plan.gpu.budget_bytes = max64(gpu_budget_bytes(self) - self->draft_gpu_bytes, 1);
    if (!model_plan(&self->model, job, &self->plan, error))
        return false;
    self->plan.gpu.budget_bytes = gpu_budget_bytes(self);
    self->plan.gpu.minimum_bytes += self->least_draft_gpu_bytes;
    self->plan.budget_bytes = self->budget_bytes;
    self->plan.minimum_bytes = max64(self->plan.minimum_bytes, engine_least_to_start(self));
    self->plan.minimum_bytes =
        max64(self->plan.minimum_bytes, job->other_bytes + quantize_least_bytes(&self->model));
    // No rank has more rows of a tile than rank 0, so its plan serves all.
    return comm_share(self->comm, "the plan", &self->plan, sizeof self->plan, error) &&
           check_gpu_budget(self, error);
}

static bool is_drafted(const osp_engine *self) {
    return self->draft && self->planned.kind == JOB_GENERATE;
}

// A draft runs several times for each pass, so it gets what it can use of the GPU's slack. The two
// plans both count the context, which is there once.
static bool share_gpu(osp_engine *self, const workload *job, const disk_facts *disk,
                      osp_error *error) {
    self->draft_gpu_bytes = self->least_draft_gpu_bytes = 0;
    if (!self->device->gpu || !is_drafted(self))
        return true;
    const gpu_plan *drafted = &self->draft->plan.gpu;
    int64_t *draft_budget = &self->draft->options.gpu_memory_bytes;
    int64_t shared_bytes = self->device->gpu->own_bytes;
    *draft_budget = 0;
    if (!draft_plan(self, job, self->budget_bytes, error))
        return false;
    self->draft_gpu_bytes = self->least_draft_gpu_bytes = drafted->minimum_bytes - shared_bytes;
    if (!plan_within(self, job, self->budget_bytes, disk, error))
        return false;
    int64_t slack = gpu_budget_bytes(self) - self->plan.gpu.minimum_bytes;
    *draft_budget = drafted->minimum_bytes + slack - min64(slack / 4, 512 * MIB);
    if (!draft_plan(self, job, self->budget_bytes, error))
        return false;
    *draft_budget = drafted->memory_bytes;
    self->draft_gpu_bytes = drafted->memory_bytes - shared_bytes;
    return true;
}

// Plans with the least for everything else, which finds the minimum. Then takes a little of the
// slack for files and rows, lets a draft model take what it can use, and plans with the rest.
bool engine_plan(osp_engine *self, const workload *job, osp_error *error) {
    disk_facts disk;
    if (!engine_unplace(self, error)) // then the placement stands, and so must what describes it
        return false;
    self->planned = *job;
    if (!engine_inspect_disk(self, &disk, error) || !share_gpu(self, job, &disk, error) ||
        (is_drafted(self) && !draft_plan(self, job, 0, error)))
        return false;
    workload beside_draft = *job;
    int64_t least_draft_bytes = is_drafted(self) ? self->draft->plan.minimum_bytes : 0;
    beside_draft.other_bytes += least_draft_bytes;
    if (!plan_within(self, &beside_draft, self->budget_bytes, &disk, error))
        return false;
    int64_t minimum_bytes = self->plan.minimum_bytes, slack = self->budget_bytes - minimum_bytes;
    if (slack < 0)
        return engine_refuse_budget(self, minimum_bytes, true, error);

    bool writes_files = job->kind == JOB_TRAIN || job->kind == JOB_ACCESS;
    int64_t most_spare = self->is_draft ? 0 : writes_files ? 24 * MIB : 8 * MIB;
    self->spare_bytes = round_down(min64(slack / 32, most_spare), MIB);
    if (is_drafted(self)) {
        int64_t for_reading_ahead = min64(slack / 8, 64 * MIB);
        if (!draft_plan(self, job,
                        least_draft_bytes + slack - self->spare_bytes - for_reading_ahead, error))
            return false;
        beside_draft.other_bytes = job->other_bytes + self->draft->plan.memory_bytes;
    }
    if ((is_drafted(self) || self->plan.memory_bytes > self->budget_bytes - self->spare_bytes) &&
        !plan_within(self, &beside_draft, self->budget_bytes - self->spare_bytes, &disk, error))
        return false;
    self->plan.minimum_bytes = minimum_bytes;
    // No rank may take its disk before the others have counted what is free.
    return check_spill_folder(self, error) &&
           comm_meet(self->comm, "planning", (rank_note){0}, error);
}

// A conversion works in the memory that the placement is about to take.
static bool bind_quantized(osp_engine *self, osp_error *error) {
    if (self->quantized_file || !dtype_is_quantized(self->options.quantize) ||
        self->planned.kind == JOB_ACCESS)
        return true;
    quantize_request request = {
        self->io, self->spill_folder.text, self->plan.memory_bytes - self->planned.other_bytes,
        self->plan.disk_bytes - store_disk_bytes(self->store), &self->observer};
    return (self->quantized_file = quantize_bind(&self->model, &request, error));
}

bool engine_carry_out_plan(osp_engine *self, osp_error *error) {
    const workload *job = &self->planned;
    if (!bind_quantized(self, error) || !model_place(&self->model, job, &self->plan, error))
        return false;
    if ((job->kind != JOB_GENERATE || kv_cache_open(&self->cache, &self->model, error)) &&
        (!has_batch(job) || batch_open(&self->batch, batch_for(self, job), error)) &&
        trainer_initialize_factors(&self->trainer, &self->model, error) &&
        (!is_drafted(self) || engine_carry_out_plan(self->draft, error)))
        return true;
    engine_unplace(self, &(osp_error){0});
    return false;
}

static bool serves(const osp_engine *self, const workload *job) {
    const workload *placed = &self->planned;
    return self->model.workspace && placed->kind == job->kind && placed->compute == job->compute &&
           placed->rows >= job->rows && placed->tokens >= job->tokens &&
           placed->longest >= job->longest && placed->most_batch == job->most_batch &&
           placed->draft_tokens == job->draft_tokens && placed->zero_stage == job->zero_stage &&
           placed->parameters_on_disk == job->parameters_on_disk &&
           (job->kind != JOB_GENERATE || placed->steps >= job->steps) &&
           placed->other_bytes + self->spare_bytes / 2 >= job->other_bytes;
}

bool engine_place(osp_engine *self, const workload *job, const workload *roomy, osp_error *error) {
    int64_t wanted = !serves(self, job);
    if (!comm_most(self->comm, "placing", &wanted, 1, error))
        return false;
    if (!wanted)
        return true;
    if (!(roomy && comm_conclude(self->comm, engine_plan(self, roomy, error), error)) &&
        !engine_plan(self, job, error))
        return false;
    if (job->kind != JOB_ACCESS)
        engine_announce(self);
    if (self->options.dry_run)
        return job->kind == JOB_ACCESS || engine_forecast(self, error);
    return engine_carry_out_plan(self, error);
}

bool engine_place_for_access(osp_engine *self, int64_t other_bytes, osp_error *error) {
    int64_t wanted = !self->model.workspace || self->model.job.kind != JOB_TRAIN || other_bytes;
    if (!comm_most(self->comm, "placing for access", &wanted, 1, error))
        return false;
    if (!wanted)
        return true;
    workload job = engine_workload(
        self,
        (workload){
            .kind = JOB_ACCESS, .rows = 1, .tokens = 1, .longest = 1, .other_bytes = other_bytes});
    return engine_place(self, &job, NULL, error);
}
