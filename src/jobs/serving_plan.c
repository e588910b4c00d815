#include "jobs/serving_plan.h"

#include "generate/scheduler.h"
#include "model/blocks/block.h"
#include "placing/reading.h"

#include <math.h>

enum {
    USUAL_BATCH = 16,
    BATCH_FILE_ROWS = 256,
    USUAL_TOKENS = 128, // of a prompt, and of its answer; pages for more must not displace weights
    LEAST_CONTEXT = 2048,
    MOST_POOL_TOKENS = 128 * 1024, // unless one row needs more
    SNAPSHOTS_PER_ROW = 4,
    READING_BYTES_PER_TOKEN = 512,        // of a prompt in ordinary text
    HOLDING_BYTES_PER_TOKEN = 64,         // of an answer, and its response
    READING_BYTES_PER_BODY_BYTE = 16,     // which no request of any use takes less than
    CALLERS_REQUESTS = 4,                 // as the public header promises
    LEAST_PROMPT_SHARE = 2 * PAGE_TOKENS, // fewer would slow the products down
};

#define MOST_POOL_BYTES (8 * GIB)
#define LEAST_READING_BYTES (4 * MIB)
#define LEAST_HOLDING_BYTES (4 * MIB)
#define MOST_HOLDING_BYTES (256 * MIB)

typedef struct {
    placed_model *placed;
    const osp_options *options;
    const request_defaults *defaults;
    const prompts *batch_file;
    int64_t callers_bytes;
    int64_t rows, context, pool_tokens, snapshots;
    serving_sizes sizes;
} serving_plan;

// ---- The caches

typedef struct {
    int64_t token_bytes, state_bytes;
} cache_sizes;

static cache_sizes measure_caches(const serving_plan *self) {
    const architecture *shape = &self->placed->loaded->model.shape;
    const dtype compute = placed_workload(self->placed, (workload){.kind = JOB_GENERATE}).compute;
    cache_sizes sizes = {1, 1};
    for (block *const *each = shape->blocks; each < shape->blocks + shape->block_count; each++) {
        const block_kind *kind = (*each)->kind;
        const page_shape page =
            kind->cache_page ? kind->cache_page(*each, compute) : (page_shape){0};
        sizes.token_bytes += page.rows * page.columns * dtype_bytes(page.type) / PAGE_TOKENS;
        sizes.state_bytes += kind->state_bytes ? kind->state_bytes(*each, compute) : 0;
    }
    return sizes;
}

static int64_t whole_context(const serving_plan *self) {
    const int64_t context = self->placed->loaded->model.shape.context;
    const int64_t cached = self->options->cache_tokens ? self->options->cache_tokens : context;
    return min64(self->options->context_length ? self->options->context_length : cached, context);
}

static bool may_shorten(const serving_plan *self) {
    return !self->options->context_length && self->context > LEAST_CONTEXT;
}

// One row may take half of the free disk. What is kept beyond that takes at most a quarter.
static bool size_caches(serving_plan *self, osp_error *error) {
    const cache_sizes each = measure_caches(self);
    const int64_t in_memory = self->placed->budget_bytes / 4;
    spill_room disk;
    if (!runtime_find_spill_room(self->placed->runtime,
                                 store_disk_bytes(self->placed->loaded->store), &disk, error))
        return false;
    self->context = whole_context(self);
    while (may_shorten(self) &&
           self->context * each.token_bytes > max64(disk.free_bytes / 2, in_memory))
        self->context /= 2;
    const int64_t room = max64(min64(disk.free_bytes / 4, MOST_POOL_BYTES), in_memory);
    const int64_t cached_rows =
        min64(2 * self->rows, self->batch_file ? self->batch_file->batch_sequences : INT64_MAX);
    const int64_t wanted = min64(cached_rows * self->context, MOST_POOL_TOKENS);
    self->pool_tokens = self->options->cache_tokens
                            ? self->options->cache_tokens
                            : max64(min64(wanted, room / each.token_bytes), self->context);
    self->snapshots =
        min64(SNAPSHOTS_PER_ROW * min64(self->rows, USUAL_BATCH), room / 2 / each.state_bytes);
    return self->pool_tokens >= self->context ||
           FAIL(error, OSP_ERROR_USAGE, "--cache-tokens is %lld, but --context-length needs %lld",
                (long long)self->pool_tokens, (long long)self->context);
}

// ---- Memory

// The least, and a share of what the least plan leaves of the budget.
static void size_memory(serving_plan *self, int64_t slack) {
    serving_sizes *sizes = &self->sizes;
    const int64_t for_context = READING_BYTES_PER_TOKEN * self->context;
    const int64_t answer = HOLDING_BYTES_PER_TOKEN * self->context;
    if (self->batch_file)
        sizes->reading_bytes = row_reading_bytes(self->batch_file->longest_bytes);
    else
        sizes->reading_bytes =
            LEAST_READING_BYTES + max64(self->options->context_length ? for_context : 0,
                                        min64(slack / 16, max64(for_context, 32 * MIB)));
    sizes->holding_bytes = LEAST_HOLDING_BYTES + answer + min64(slack / 32, MOST_HOLDING_BYTES);
    sizes->request_bytes = self->batch_file ? self->batch_file->longest_bytes
                                            : sizes->reading_bytes / READING_BYTES_PER_BODY_BYTE;
}

static workload workload_of(const serving_plan *self) {
    const placed_model *placed = self->placed;
    const tokenizer *words = self->defaults->words;
    const int64_t vocabulary =
        max64(placed->loaded->model.shape.vocabulary,
              placed->draft ? placed->draft->loaded.model.shape.vocabulary : 0);
    const int64_t scheduling = scheduler_bytes(0, self->context, vocabulary);
    const int64_t caching =
        kv_cache_bytes(1, self->pool_tokens) + kv_cache_bytes(self->snapshots, 0);
    const int64_t for_requests = self->sizes.reading_bytes + self->sizes.holding_bytes +
                                 CALLERS_REQUESTS * self->sizes.request_bytes + self->callers_bytes;
    const int64_t for_text =
        ENCODER_WORKER_BYTES + REPLY_WORKING_BYTES + (words ? token_index_bytes(words) : 0);
    return placed_workload(
        placed, (workload){.kind = JOB_GENERATE,
                           .rows = self->rows,
                           .tokens = max64(self->rows * USUAL_TOKENS, LARGEST_PROMPT_CHUNK),
                           .longest = self->context,
                           .draft_tokens = DRAFT_LIMIT, // their logits also serve an echo
                           .continued = true,
                           .pool_tokens = self->pool_tokens,
                           .pool_snapshots = self->snapshots,
                           .steps = min64(USUAL_TOKENS, self->context),
                           .usual_tokens = self->rows * min64(USUAL_TOKENS, self->context),
                           .other_bytes = scheduling + (placed->draft ? 2 : 1) * caching +
                                          for_requests + for_text,
                           .other_bytes_per_prompt = scheduler_bytes(1, self->context, vocabulary) -
                                                     scheduling + kv_cache_bytes(1, 0) +
                                                     REPLY_PARSER_BYTES + CONSTRAINT_BYTES});
}

// What the user has not fixed shrinks until the plan fits: first the pool, and then the context.
static bool shrink(serving_plan *self) {
    if (!self->options->cache_tokens && self->pool_tokens > self->context) {
        self->pool_tokens = max64(self->pool_tokens / 2, self->context);
        self->snapshots /= 2;
        return true;
    }
    if (!may_shorten(self))
        return false;
    self->context /= 2;
    self->pool_tokens = self->options->cache_tokens ? self->pool_tokens : self->context;
    return true;
}

// Without spare memory for requests.
static bool plan_tightly(serving_plan *self, osp_error *error) {
    size_memory(self, 0);
    const workload job = workload_of(self);
    return placed_plan(self->placed, &job, error);
}

// The minimum that it states is that of the smallest caches, since it would shrink to those.
static bool choose_plan(serving_plan *self, osp_error *error) {
    placed_model *placed = self->placed;
    serving_plan smallest = *self;
    while (shrink(&smallest))
        continue;
    if (!plan_tightly(&smallest, error))
        return false;
    const int64_t minimum_bytes = placed->plan.minimum_bytes;
    while (!plan_tightly(self, error))
        if (error->status != OSP_ERROR_BUDGET || !shrink(self))
            return false;
    size_memory(self, placed->budget_bytes - placed->plan.minimum_bytes);
    const workload job = workload_of(self);
    if (!placed_plan(placed, &job, error))
        return false;
    placed->plan.minimum_bytes = minimum_bytes;
    return true;
}

bool serving_place(placed_model *placed, const request_defaults *defaults,
                   const prompts *batch_file, int64_t callers_bytes, serving_sizes *sizes,
                   osp_error *error) {
    const osp_options *options = &placed->runtime->options;
    serving_plan self = {placed,
                         options,
                         defaults,
                         batch_file,
                         callers_bytes,
                         .rows = options->batch_size ? options->batch_size
                                 : batch_file        ? BATCH_FILE_ROWS
                                                     : USUAL_BATCH};
    self.rows = batch_file ? min64(self.rows, batch_file->batch_sequences) : self.rows;
    if (!size_caches(&self, error) || !choose_plan(&self, error))
        return false;
    *sizes = self.sizes;
    placed_announce(placed);
    if (self.context < whole_context(&self))
        notify(&placed->runtime->observer,
               "The memory or the disk is too small for the model's context of %lld tokens, so a "
               "request may have %lld; --context-length asks for another number",
               (long long)whole_context(&self), (long long)self.context);
    return (options->dry_run ? placed_forecast : placed_carry_out_plan)(placed, error);
}

// A pass that computes for twice as long as it waits for its weights has lost nothing by its size.
int64_t serving_prompt_share(const placed_model *placed) {
    const double reading_seconds = placed->plan.read_bytes / DISK_BYTES_PER_SECOND;
    const double seconds = fmax(2 * reading_seconds, placed->runtime->device->gpu ? 0.1 : 0);
    return max64((int64_t)(seconds / model_token_seconds(&placed->loaded->model)),
                 LEAST_PROMPT_SHARE);
}
