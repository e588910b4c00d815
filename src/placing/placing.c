// Carrying out a plan, and deciding when a job needs a new one.
#include "loading/quantize.h"
#include "placing/internal.h"

// A conversion works in the memory that the placement is about to take.
static bool bind_quantized(placed_model *self, osp_error *error) {
    if (self->loaded->quantized_file || !quantize_disk_bytes(&self->loaded->model) ||
        self->planned.kind == JOB_ACCESS)
        return true;
    quantize_request request = {self->runtime->io, self->runtime->spill_folder.text,
                                self->plan.memory_bytes - self->planned.other_bytes,
                                self->plan.disk_bytes - store_disk_bytes(self->loaded->store),
                                &self->runtime->observer};
    return (self->loaded->quantized_file = quantize_bind(&self->loaded->model, &request, error));
}

bool placed_carry_out_plan(placed_model *self, osp_error *error) {
    const workload *job = &self->planned;
    if (!bind_quantized(self, error) || !model_place(&self->loaded->model, job, &self->plan, error))
        return false;
    if ((job->kind != JOB_GENERATE || kv_cache_open(&self->cache, &self->loaded->model, error)) &&
        (!has_batch(job) || batch_open(&self->batch, placed_batch_limits(self, job), error)) &&
        (!self->trainer ||
         trainer_initialize_factors(self->trainer, &self->loaded->model, error)) &&
        model_decode_trained(&self->loaded->model, &self->runtime->observer, error) &&
        (!placed_uses_draft(self) || placed_carry_out_plan(&self->draft->placed, error)))
        return true;
    placed_release(self, &(osp_error){0});
    return false;
}

// Whether the current placement is of the right kind for the job, and large enough.
static bool serves(const placed_model *self, const workload *job) {
    const workload *placed = &self->planned;
    return self->loaded->model.workspace && placed->kind == job->kind &&
           placed->compute == job->compute && placed->rows >= job->rows &&
           placed->tokens >= job->tokens && placed->longest >= job->longest &&
           placed->most_batch == job->most_batch && placed->draft_tokens == job->draft_tokens &&
           placed->zero_stage == job->zero_stage && placed->pool_tokens == job->pool_tokens &&
           placed->parameters_on_disk == job->parameters_on_disk &&
           (job->kind != JOB_GENERATE || placed->steps >= job->steps) &&
           placed->other_bytes + self->spare_bytes / 2 >= job->other_bytes;
}

bool placed_ensure(placed_model *self, const workload *job, const workload *larger,
                   osp_error *error) {
    int64_t wanted = !serves(self, job);
    if (!comm_most(self->runtime->comm, "placing", &wanted, 1, error))
        return false;
    if (!wanted)
        return true;
    if (!(larger && comm_conclude(self->runtime->comm, placed_plan(self, larger, error), error)) &&
        !placed_plan(self, job, error))
        return false;
    if (job->kind != JOB_ACCESS)
        placed_announce(self);
    if (self->runtime->options.dry_run)
        return job->kind == JOB_ACCESS || placed_forecast(self, error);
    return placed_carry_out_plan(self, error);
}

bool placed_ensure_access(placed_model *self, int64_t other_bytes, osp_error *error) {
    int64_t wanted =
        !self->loaded->model.workspace || self->loaded->model.job.kind != JOB_TRAIN || other_bytes;
    if (!comm_most(self->runtime->comm, "placing for access", &wanted, 1, error))
        return false;
    if (!wanted)
        return true;
    workload job = placed_workload(
        self,
        (workload){
            .kind = JOB_ACCESS, .rows = 1, .tokens = 1, .longest = 1, .other_bytes = other_bytes});
    return placed_ensure(self, &job, NULL, error);
}
