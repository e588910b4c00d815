#include "base/machine.h"
#include "base/sizes.h"
#include "placing/internal.h"

#include <stdlib.h>
#include <xxhash.h>

#define LEAST_BUFFER_BYTES MIB

void placed_open(placed_model *self, loaded_model *loaded) {
    // What the user asks of types and offloading is meant for the model, and not for its draft.
    static const settings of_draft = {.zero_stage = ZERO_STAGE_BY_PLAN};
    *self = (placed_model){.runtime = loaded->runtime, .loaded = loaded, .settings = &of_draft};
    if (loaded->asked.is_draft)
        return;
    self->settings = &self->runtime->settings;
    self->budget_bytes = self->runtime->budget_bytes;
    self->gpu_limit_bytes = self->runtime->options.gpu_memory_bytes;
}

void placed_close(placed_model *self) {
    if (self->draft) {
        placed_close(&self->draft->placed);
        loaded_close(&self->draft->loaded);
        free(self->draft);
    }
    kv_cache_close(&self->cache);
    batch_close(&self->batch);
    if (self->loaded)
        model_drop_placement(&self->loaded->model);
    buffer_free(&self->assumptions);
    buffer_free(&self->forecast.advice);
    buffer_free(&self->wear_advice);
    buffer_free(&self->summary);
}

bool placed_release(placed_model *self, osp_error *error) {
    if (!model_unplace(&self->loaded->model, error) ||
        (self->draft && !placed_release(&self->draft->placed, error)))
        return false;
    kv_cache_close(&self->cache);
    batch_close(&self->batch);
    release_free_heap();
    return true;
}

// ---- The budget

int64_t placed_least_to_start(const placed_model *self) {
    const tokenizer_facts *words =
        self->loaded->text.tokenizer ? tokenizer_describe(self->loaded->text.tokenizer) : NULL;
    return loaded_standing_bytes(self->loaded) +
           max64(self->reading_bytes, words ? words->peak_bytes - words->held_bytes : 0);
}

int64_t placed_least_budget(const placed_model *self) {
    const int64_t bytes = self->plan.minimum_bytes;
    return bytes ? runtime_budget_for(self->runtime, bytes) : 0;
}

int64_t placed_buffer_bytes(const placed_model *self) {
    return LEAST_BUFFER_BYTES + self->spare_bytes;
}

enum { BYTES_PER_EXPORTED_TENSOR = 250 }; // for its name, beyond what its entry in the index took

// The routers' balancing loss counts every token, and not only those that lead to a target.
static bool takes_whole_rows(const placed_model *self, const workload *job) {
    return job->kind == JOB_TRAIN && self->loaded->model.shape.balance_coefficient != 0;
}

// Training holds a step's rows, and evaluation one chunk's, each of at least two tokens.
batch_limits placed_batch_limits(const placed_model *self, const workload *job) {
    bool trains = job->kind == JOB_TRAIN;
    int64_t tokens = trains ? job->tokens : min64(job->tokens, max64(LARGEST_CHUNK, job->longest));
    int64_t scored_rows = !trains || job->evaluates ? tokens / 2 : 0;
    return (batch_limits){max64(trains ? job->rows : 0, scored_rows), tokens, job->longest,
                          comm_ranks(self->runtime->comm), takes_whole_rows(self, job)};
}

static int64_t exporting_bytes(const loaded_model *loaded) {
    const model_source *source = &loaded->source;
    return (source->split_tensors + BUFFER_COUNT(&source->kept, kept_tensor)) *
               BYTES_PER_EXPORTED_TENSOR +
           loaded_reordering_bytes(loaded);
}

workload placed_workload(const placed_model *self, workload job) {
    job.compute =
        self->settings->dtype_chosen ? self->settings->dtype : loaded_default_type(self->loaded);
    job.optimizer_on_disk = self->settings->optimizer_on_disk;
    job.parameters_on_disk = self->settings->parameters_on_disk;
    job.optimizer_off_gpu = self->settings->optimizer_off_gpu;
    job.parameters_off_gpu = self->settings->parameters_off_gpu;
    job.unpinned = self->settings->unpinned;
    job.picks_zero_stage =
        job.kind == JOB_TRAIN && self->settings->zero_stage == ZERO_STAGE_BY_PLAN;
    if (job.kind != JOB_ACCESS)
        job.zero_stage =
            job.picks_zero_stage ? 3 : (int)max64(job.zero_stage, self->settings->zero_stage);
    if (takes_whole_rows(self, &job)) { // each may gain a token of padding
        job.tokens += job.rows;
        job.longest++;
    }
    if (job.kind == JOB_TRAIN || job.kind == JOB_ACCESS)
        job.other_bytes += exporting_bytes(self->loaded);
    job.other_bytes += loaded_standing_bytes(self->loaded) + LEAST_BUFFER_BYTES;
    if (has_batch(&job))
        job.other_bytes += (job.evaluates ? 3 : 2) * (int64_t)DATASET_MEMORY_BYTES +
                           batch_bytes(placed_batch_limits(self, &job));
    return job;
}

bool placed_refuse_budget(const placed_model *self, int64_t least_bytes, bool exact,
                          osp_error *error) {
    least_bytes = runtime_budget_for(self->runtime, least_bytes);
    bool many_threads = self->runtime->least_thread_bytes > least_bytes / 4;
    return FAIL(
        error, OSP_ERROR_BUDGET,
        "this job needs %s%lld bytes of memory, and the budget is %lld; --memory %lldMiB %s%s",
        exact ? "" : "at least ", (long long)least_bytes, (long long)self->budget_bytes,
        (long long)divide_up(least_bytes, MIB), exact ? "would do" : "is the least to try",
        many_threads ? ", or less with fewer --threads" : "");
}

bool placed_check_same_inference(const placed_model *self, osp_error *error) {
    const workload job = placed_workload(self, (workload){.kind = JOB_EVALUATE});
    const int64_t choices[] = {job.compute, job.zero_stage, self->runtime->options.quantize};
    return runtime_check_same(self->runtime, XXH3_64bits(choices, sizeof choices),
                              "their types or their stage", SAME_FLAGS, error);
}
