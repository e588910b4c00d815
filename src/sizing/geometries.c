// The ways to cut a job up, each of which is offered to the plan.
#include "sizing/layout.h"

enum {
    SMALLEST_TILE = 64 * 1024, // elements
    LARGEST_TILE = 4 * 1024 * 1024,
    LARGEST_GPU_TILE = 32 * 1024 * 1024,
    LARGEST_RESIDENT_TILE = 64 * 1024 * 1024, // takes a GPU far longer than its call takes the host
    GPU_TILES = 256, // at least, in a model: its slots then take under a tenth of its bytes
    SMALLEST_PROMPT_CHUNK = 16,
    LARGEST_BATCH = 1024,
    MOST_SPECULATIVE_TOKENS = 96,
};

static bool consider(model *self, geometry cut, plan *best, osp_error *error) {
    demand offer;
    if (!demand_measure(self, cut, &offer, error))
        return false;
    plan_consider(best, &offer);
    return true;
}

static int64_t largest_tile(const model *self) {
    if (self->job.kind == JOB_ACCESS)
        return LARGEST_TILE / 8;
    if (!self->device->gpu)
        return LARGEST_TILE;
    int64_t elements = 0, tile = LARGEST_GPU_TILE;
    for (int i = 0; i < self->parameter_count; i++)
        elements += self->parameters[i].shape.rows * self->parameters[i].shape.columns;
    while (tile > SMALLEST_TILE && tile * GPU_TILES > elements)
        tile /= 2;
    return tile;
}

// What stays on a GPU needs no cutting, and each tile of it would cost a call.
static bool consider_staying_on_gpu(model *self, geometry cut, plan *best, osp_error *error) {
    int64_t most = 0;
    for (int i = 0; i < self->parameter_count; i++) {
        const parameter_shape *shape = &self->parameters[i].shape;
        most = max64(most,
                     (shape->experts ? shape_section_rows(shape) : shape->rows) * shape->columns);
    }
    cut.stays_on_gpu = true;
    for (cut.tile_elements = 2 * largest_tile(self);
         cut.tile_elements <= min64(2 * most, LARGEST_RESIDENT_TILE); cut.tile_elements *= 2)
        if (!consider(self, cut, best, error))
            return false;
    return true;
}

static bool consider_tiles(model *self, geometry cut, plan *best, osp_error *error) {
    int highest = self->comm ? self->job.zero_stage : 0;
    int lowest = self->comm && self->job.picks_zero_stage ? 2 : highest;
    for (cut.zero_stage = lowest; cut.zero_stage <= highest; cut.zero_stage++)
        for (cut.tile_elements = largest_tile(self); cut.tile_elements >= SMALLEST_TILE;
             cut.tile_elements /= 2)
            if (!consider(self, cut, best, error))
                return false;
    cut.zero_stage = lowest;
    return !self->device->gpu || self->job.kind == JOB_ACCESS ||
           consider_staying_on_gpu(self, cut, best, error);
}

static bool consider_batches(model *self, plan *best, osp_error *error) {
    const workload *job = &self->job;
    int64_t batch = min64(job->rows, job->most_batch ? job->most_batch : LARGEST_BATCH);
    for (; batch > 0; batch = batch == 1 ? 0 : divide_up(batch, 2)) {
        // Draft tokens pay while a pass waits for its weights, which it does up to some dozens.
        int64_t drafts =
            min64(batch * job->draft_tokens, max64(MOST_SPECULATIVE_TOKENS - batch, 0));
        int64_t least = max64(batch + drafts, SMALLEST_PROMPT_CHUNK);
        int64_t most = max64(min64(job->tokens, LARGEST_PROMPT_CHUNK), least);
        for (int64_t tokens = most;; tokens = max64(tokens / 2, least)) {
            if (!consider_tiles(
                    self,
                    (geometry){.chunk_tokens = tokens, .batch = batch, .draft_tokens = drafts},
                    best, error))
                return false;
            if (tokens == least)
                break;
        }
    }
    return true;
}

// A backward pass can keep all that it needs, or compute the logits again, or the blocks too.
static bool consider_keeping(model *self, int64_t chunk_tokens, plan *best, osp_error *error) {
    static const keeping ways[] = {KEEP_LOGITS_TOO, KEEP_ACTIVATIONS, KEEP_BLOCK_INPUTS};
    for (int i = 0; i < COUNT_OF(ways); i++) {
        geometry cut = {.chunk_tokens = chunk_tokens, .keeps = ways[i]};
        bool allowed = self->job.kind == JOB_TRAIN
                           ? cut.keeps == KEEP_BLOCK_INPUTS || !self->job.recompute
                           : cut.keeps == KEEP_ACTIVATIONS;
        if (allowed && !consider_tiles(self, cut, best, error))
            return false;
    }
    return true;
}

// A chunk holds whole rows: all of them, or as many of the longest as divide them evenly.
static bool consider_chunks(model *self, plan *best, osp_error *error) {
    const workload *job = &self->job;
    int64_t rows = divide_up(job->tokens, job->longest), previous = 0;
    for (int64_t parts = 1; previous != job->longest; parts += divide_up(parts, 3)) {
        int64_t tokens =
            max64(min64(divide_up(rows, parts) * job->longest, job->tokens), job->longest);
        if (tokens == previous || tokens > max64(LARGEST_CHUNK, job->longest))
            continue;
        previous = tokens;
        if (!consider_keeping(self, tokens, best, error))
            return false;
    }
    return true;
}

bool model_plan(model *self, const workload *job, plan *chosen, osp_error *error) {
    if (!workspace_begin(self, job, error))
        return false;
    bool done = job->kind == JOB_GENERATE ? consider_batches(self, chosen, error)
                                          : consider_chunks(self, chosen, error);
    model_drop_placement(self);
    return done;
}
