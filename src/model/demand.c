// The geometries that a job could have, and what each would hold, move and compute.
#include "backend/gpu.h"
#include "model/layout.h"

#include <math.h>

enum {
    SMALLEST_TILE = 64 * 1024, // elements
    LARGEST_TILE = 4 * 1024 * 1024,
    LARGEST_GPU_TILE = 32 * 1024 * 1024,
    GPU_TILES = 256, // at least, in a model: its slots then take under a tenth of its bytes
    SMALLEST_PROMPT_CHUNK = 16,

    LARGEST_BATCH = 1024,
    MOST_GUESSED_TOKENS = 96,
};

// A product with this few tokens, or weight rows, runs at half speed.
#define HALF_SPEED_TOKENS 8.0
#define HALF_SPEED_ROWS 12.0
#define GPU_APPETITE 24.0 // a GPU needs so many times more of both

// Parameters that every token is multiplied by.
typedef struct {
    double blocks, head;
    double outputs;      // of the blocks' weights
    double trained;      // share of them
    int64_t block_tiles; // of the largest block
} work_sizes;

static work_sizes measure_work(const model *self) {
    const parameter *head = &self->parameters[self->shape.head.weight];
    work_sizes sizes = {.head = (double)(head->shape.rows * head->shape.columns),
                        .trained = head->trainable};
    for (const block *each = self->shape.blocks;
         each < self->shape.blocks + self->shape.block_count; each++) {
        int64_t tiles = 12; // its vectors and factors, at most
        for (int i = 0; i <= each->input_count; i++) {
            const parameter *weight =
                &self->parameters[i < each->input_count ? each->inputs[i].weight
                                                        : each->output.weight];
            sizes.blocks += (double)(weight->shape.rows * weight->shape.columns);
            sizes.outputs += (double)parameter_outputs(weight);
            tiles += parameter_tiles(weight);
        }
        sizes.block_tiles = max64(sizes.block_tiles, tiles);
    }
    return sizes;
}

// Quantized weights are multiplied in integers, but only on the way forward.
static double nominal_flops(const model *self) {
    const parameter *weight = &self->parameters[self->shape.blocks[0].output.weight];
    bool in_integers = weight->is_quantized && self->job.kind != JOB_TRAIN;
    return self->device->flops[in_integers ? weight->quantized.type : self->job.compute];
}

static double seconds_for(const model *self, double multiplications, double chunk_tokens) {
    double tile_rows = (double)self->geometry.tile_elements / (double)self->shape.width;
    double shortfall =
        HALF_SPEED_TOKENS / chunk_tokens + HALF_SPEED_ROWS / fmax(tile_rows, TILE_ROW_UNIT);
    double slowdown = 1 + shortfall * (self->device->gpu ? GPU_APPETITE : 1);
    return 2 * multiplications * slowdown / nominal_flops(self);
}

double model_token_weights(const model *self) {
    work_sizes sizes = measure_work(self);
    return sizes.blocks + sizes.head;
}

double model_token_seconds(const model *self) {
    return 2 * model_token_weights(self) / nominal_flops(self);
}

// A rank sends its rows of a tile to each of the others, and their rows of a gradient.
static double sent_bytes(const model *self, double elements) {
    double ranks = comm_ranks(self->comm);
    return elements * (double)dtype_bytes(self->job.compute) * (ranks - 1) / ranks;
}

// Weights that ranks share are read to be gathered, and it is their copies that are read again.
static void weigh_sharing(const model *self, demand *offer, double groups) {
    work_sizes sizes = measure_work(self);
    state_demand *states = offer->states, *copies = &states[STATE_GATHERED];
    int stage = offer->geometry.zero_stage;
    double all = sizes.blocks + sizes.head, trained = 0;
    for (int i = 0; i < self->parameter_count; i++) {
        const parameter *each = &self->parameters[i];
        trained += each->trainable ? (double)(each->shape.rows * each->shape.columns) : 0;
    }
    offer->sent_bytes = sent_bytes(self, stage < 3 ? 2 * trained : trained + 2 * all);
    if (!stage)
        return;
    copies->moved = states[STATE_WEIGHTS].moved;
    copies->moved_when_held = states[STATE_WEIGHTS].moved_when_held;
    copies->holding_slots = states[STATE_WEIGHTS].holding_slots;
    for (state_kind kind = stage < 3 ? STATE_WEIGHTS : STATE_FROZEN; kind <= STATE_WEIGHTS;
         kind++) {
        states[kind].moved.reads = stage < 3 ? 1 : 2;
        states[kind].holding_slots = 0;
    }
    if (stage < 3)
        return;
    double scale = (double)dtype_bytes(self->job.compute) / (double)max64(copies->bytes, 1);
    copies->moved = (traffic){scale * fmax(copies->moved.reads - 2, 0) * all,
                              scale * (2 * sizes.blocks + (groups > 1 ? sizes.head : 0))};
    copies->holding_slots = 0;
}

static void weigh_training(const model *self, demand *offer) {
    const workload *job = &self->job;
    work_sizes sizes = measure_work(self);
    state_demand *states = offer->states;
    double tokens = (double)job->usual_tokens, limit = (double)self->workspace->chunk_limit;
    double chunks =
        limit > 1 ? fmin(limit, ceil(1.1 * tokens / (double)offer->geometry.chunk_tokens)) : 1;
    double groups = ceil(tokens / (double)self->workspace->head_tokens);
    double sweeps = offer->geometry.recompute ? 3 : 2, all = sizes.blocks + sizes.head;
    double head_sweeps = offer->geometry.keeps_logits ? 2 : 3;
    offer->passes = (double)max64(job->steps, 1);
    offer->multiplications = tokens * ((sweeps + sizes.trained) * sizes.blocks +
                                       (head_sweeps + sizes.trained) * sizes.head);
    offer->compute_seconds = seconds_for(self, offer->multiplications, tokens / chunks);

    double reads = (sweeps * chunks * sizes.blocks + 2 * groups * sizes.head) / all;
    double held_reads = (2 * sizes.blocks + 2 * groups * sizes.head) / all;
    for (state_kind kind = STATE_FROZEN; kind <= STATE_WEIGHTS; kind++) {
        double writes = kind == STATE_WEIGHTS;
        states[kind].moved = (traffic){reads, writes};
        states[kind].moved_when_held = (traffic){held_reads, writes};
        states[kind].holding_slots = sweeps * chunks > 2 ? sizes.block_tiles + 4 : 0;
    }
    states[STATE_MASTER].moved = states[STATE_MOMENTS].moved = (traffic){1, 1};

    // Sums go from chunk to chunk in the accumulators, or else in f32 gradients themselves.
    state_demand *carrier =
        &states[states[STATE_ACCUMULATORS].bytes ? STATE_ACCUMULATORS : STATE_GRADIENTS];
    double scale = sizes.trained * sizeof(float) / (double)max64(carrier->bytes, 1);
    double in_head = scale * (groups - 1) * sizes.head,
           in_blocks = scale * (chunks - 1) * sizes.blocks;
    states[STATE_GRADIENTS].moved = (traffic){1, 1};
    double own = carrier->moved.reads;
    carrier->moved = (traffic){own + in_head + in_blocks, own + in_head + in_blocks};
    carrier->moved_when_held = (traffic){own + in_head, own + in_head};
    carrier->holding_slots = chunks > 1 ? sizes.block_tiles + 4 : 0;

    double filled = tokens / (limit * (double)offer->geometry.chunk_tokens);
    double visits = filled * 2 * self->shape.block_count;
    states[STATE_ACTIVATIONS].moved = (traffic){filled, filled};
    states[STATE_STREAM].moved = (traffic){visits, visits};
    double scored = tokens / (double)self->workspace->head_tokens;
    states[STATE_LOGITS].moved = (traffic){scored, scored};
    states[STATE_LOGITS].urgent = true;
    if (self->comm)
        weigh_sharing(self, offer, groups);
}

static void weigh_inference(const model *self, demand *offer) {
    const workload *job = &self->job;
    work_sizes sizes = measure_work(self);
    double tokens = (double)max64(job->tokens, 1), scored = tokens;
    offer->passes = ceil(tokens / (double)offer->geometry.chunk_tokens);
    if (job->kind == JOB_GENERATE) {
        double rounds = (double)divide_up(job->rows, offer->geometry.batch);
        scored = (double)(job->rows * job->steps);
        // The prompts of later rounds share their passes with the decoding of earlier ones.
        offer->passes = offer->passes / rounds + fmax(offer->passes - offer->passes / rounds,
                                                      rounds * (double)max64(job->steps - 1, 0));
        double prompted = job->usual_tokens ? (double)job->usual_tokens : tokens;
        double usual_length = (prompted + scored / 2) / (double)job->rows;
        double room = (double)(self->workspace->kv_pages * PAGE_TOKENS);
        tokens += scored;
        state_demand *kv = &offer->states[STATE_KV];
        double busy = fmin(
            ceil(usual_length / PAGE_TOKENS) * PAGE_TOKENS * (double)offer->geometry.batch, room);
        kv->idle_bytes =
            round_down((int64_t)((double)kv->bytes * (1 - busy / room)), kv->tile_bytes);
        double filled = fmin(usual_length * (double)offer->geometry.batch / busy, 1);
        kv->moved = (traffic){filled, tokens / offer->passes / busy};
    }
    offer->multiplications = (tokens * sizes.blocks + scored * sizes.head) / offer->passes;
    offer->compute_seconds = seconds_for(self, offer->multiplications, tokens / offer->passes);
    if (self->workspace->in_step && job->kind == JOB_EVALUATE)
        offer->sent_bytes = sent_bytes(self, sizes.blocks + sizes.head);
    if (self->workspace->in_step && job->kind == JOB_GENERATE) {
        offer->compute_seconds /= comm_ranks(self->comm);
        offer->sent_bytes = sent_bytes(
            self,
            (tokens * sizes.outputs + 2 * scored * (double)self->shape.vocabulary) / offer->passes);
    }
    offer->states[STATE_FROZEN].moved = offer->states[STATE_WEIGHTS].moved = (traffic){1, 0};
}

static bool stays_off_gpu(const model *self, state_kind kind) {
    const workload *job = &self->job;
    if (kind > STATE_GRADIENTS)
        return kind == STATE_GATHERED && job->parameters_off_gpu && self->geometry.zero_stage < 3;
    if (job->kind == JOB_ACCESS)
        return true;
    return kind >= STATE_MASTER ? job->optimizer_off_gpu : job->parameters_off_gpu;
}

static bool consider(model *self, geometry cut, plan *best, osp_error *error) {
    // A norm holds a weight and a bias, or their gradients; an update holds both moments.
    static const int slots_in_use[STATE_KINDS] = {
        [STATE_FROZEN] = 2,   [STATE_WEIGHTS] = 3,     [STATE_MASTER] = 1,
        [STATE_MOMENTS] = 2,  [STATE_GRADIENTS] = 2,   [STATE_ACCUMULATORS] = 1,
        [STATE_STREAM] = 1,   [STATE_ACTIVATIONS] = 1, [STATE_KV] = 1,
        [STATE_GATHERED] = 1, [STATE_LOGITS] = 1};
    const workload *job = &self->job;
    const workspace *space = self->workspace;
    tensor_set set;
    if (!layout_declare(self, cut, &set, error))
        return false;
    demand offer = {.geometry = cut, .unpinned = job->unpinned};
    offer.fixed_bytes = job->other_bytes + cut.batch * job->other_bytes_per_prompt +
                        round_up(space->host_memory.used_bytes, PAGE_BYTES);
    int64_t device_bytes = round_up(space->device_memory.used_bytes, PAGE_BYTES);
    if (self->device->gpu)
        offer.gpu_fixed_bytes = self->device->gpu->own_bytes + device_bytes;
    else
        offer.fixed_bytes += device_bytes;
    store_measure(self->store, set, &offer);
    for (state_kind kind = 0; kind < STATE_KINDS; kind++) {
        state_demand *state = &offer.states[kind];
        // A reduction may end while a norm holds its two.
        int in_use = slots_in_use[kind] + (kind == STATE_GRADIENTS && self->comm);
        state->least_slots = state->tile_bytes ? in_use : 0;
        bool asked = kind <= STATE_WEIGHTS || (kind == STATE_GATHERED && cut.zero_stage < 3)
                         ? job->parameters_on_disk
                         : kind <= STATE_GRADIENTS && job->optimizer_on_disk;
        // Access goes through everything once, so keeping any of it would gain nothing.
        state->on_disk =
            state->tile_bytes && (asked || (job->kind == JOB_ACCESS && kind <= STATE_MOMENTS));
        state->off_gpu = stays_off_gpu(self, kind);
    }
    if (job->kind == JOB_TRAIN)
        weigh_training(self, &offer);
    else
        weigh_inference(self, &offer);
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

static bool consider_tiles(model *self, geometry cut, plan *best, osp_error *error) {
    int highest = self->comm ? self->job.zero_stage : 0;
    int lowest = self->comm && self->job.picks_stage ? 2 : highest;
    for (cut.zero_stage = lowest; cut.zero_stage <= highest; cut.zero_stage++)
        for (cut.tile_elements = largest_tile(self); cut.tile_elements >= SMALLEST_TILE;
             cut.tile_elements /= 2)
            if (!consider(self, cut, best, error))
                return false;
    return true;
}

static bool consider_batches(model *self, plan *best, osp_error *error) {
    const workload *job = &self->job;
    int64_t batch = min64(job->rows, job->most_batch ? job->most_batch : LARGEST_BATCH);
    for (; batch > 0; batch = batch == 1 ? 0 : divide_up(batch, 2)) {
        // Guesses pay while a pass waits for its weights; past some dozens of tokens it does not.
        int64_t guesses = min64(batch * job->guesses, max64(MOST_GUESSED_TOKENS - batch, 0));
        int64_t least = max64(batch + guesses, SMALLEST_PROMPT_CHUNK);
        int64_t most = max64(min64(job->tokens, LARGEST_PROMPT_CHUNK), least);
        for (int64_t tokens = most;; tokens = max64(tokens / 2, least)) {
            if (!consider_tiles(
                    self, (geometry){.chunk_tokens = tokens, .batch = batch, .guesses = guesses},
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
    static const geometry ways[] = {{.keeps_logits = true}, {0}, {.recompute = true}};
    for (int i = 0; i < COUNT_OF(ways); i++) {
        geometry cut = ways[i];
        cut.chunk_tokens = chunk_tokens;
        bool allowed = self->job.kind == JOB_TRAIN ? cut.recompute || !self->job.recompute
                                                   : !cut.recompute && !cut.keeps_logits;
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
    if (!layout_begin(self, job, error))
        return false;
    bool done = job->kind == JOB_GENERATE ? consider_batches(self, chosen, error)
                                          : consider_chunks(self, chosen, error);
    workspace_free(self);
    return done;
}
