// What a job would hold, move and compute in one geometry.
#include "backend/gpu.h"
#include "exchange/exchange.h"
#include "model/blocks/block.h"
#include "model/weights.h"
#include "sizing/layout.h"

#include <math.h>

// A product with this few tokens, or weight rows, runs at half speed.
#define HALF_SPEED_TOKENS 8.0
#define HALF_SPEED_ROWS 12.0
#define GPU_APPETITE 24.0 // a GPU needs so many times more of both

// In numbers of weights.
typedef struct {
    double blocks, head; // that a token is multiplied by
    double stored;       // in the blocks, with all their experts
    double in_banks;     // of those
    double routed;       // the share of the experts that a token uses
    double outputs;      // of the blocks' weights
    double trained;      // share of them
    int64_t block_tiles; // of the largest block
} work_sizes;

static work_sizes measure_work(const model *self) {
    const parameter *head = &self->parameters[self->shape.head.weight];
    work_sizes sizes = {.head = (double)(head->shape.rows * head->shape.columns),
                        .trained = head->trainable};
    for (int i = 0; i < self->shape.block_count; i++) {
        const block *each = self->shape.blocks[i];
        int64_t tiles = 12; // its vectors and factors, at most
        sizes.blocks += each->kind->token_weights(each, self);
        for (int index = each->first_parameter; index < each->end_parameter; index++) {
            const parameter *weight = &self->parameters[index];
            const double count = (double)(weight->shape.rows * weight->shape.columns);
            if (weight->shape.vector)
                continue;
            sizes.stored += count;
            sizes.in_banks += weight->shape.experts ? count : 0;
            sizes.outputs += (double)parameter_outputs(weight);
            tiles += parameter_tiles(weight);
            if (is_adapted_bank(weight))
                tiles += parameter_tiles(weight->down) + parameter_tiles(weight->up);
        }
        sizes.block_tiles = max64(sizes.block_tiles, tiles);
    }
    sizes.routed = sizes.in_banks > 0 ? 1 - (sizes.stored - sizes.blocks) / sizes.in_banks : 0;
    return sizes;
}

// Quantized weights are multiplied in integers, but only on the way forward.
static double nominal_flops(const model *self) {
    const parameter *weight = model_main_weight(self);
    const dtype type = multiplied_tensor(self, weight)->type;
    const bool in_integers = self->job.kind != JOB_TRAIN && dtype_is_quantized(type) &&
                             self->device->flops[type] > 0 &&
                             (weight->is_quantized || self->job.compute != DTYPE_F32);
    return self->device->flops[in_integers ? type : self->job.compute];
}

static double seconds_for(const model *self, double multiplications, double chunk_tokens) {
    double tile_rows = (double)self->geometry.tile_elements / (double)self->shape.width;
    double shortfall =
        HALF_SPEED_TOKENS / chunk_tokens + HALF_SPEED_ROWS / fmax(tile_rows, TILE_ROW_UNIT);
    double slowdown = 1 + shortfall * (self->device->gpu ? GPU_APPETITE : 1);
    return 2 * multiplications * slowdown / nominal_flops(self);
}

// How many of a chunk's tokens a weight meets on average, since an expert gets only some.
static double product_rows(const work_sizes *sizes, double chunk_tokens) {
    return sizes->in_banks > 0 ? chunk_tokens * sizes->blocks / sizes->stored : chunk_tokens;
}

double model_token_weights(const model *self) {
    work_sizes sizes = measure_work(self);
    return sizes.blocks + sizes.head;
}

double model_token_seconds(const model *self) {
    return 2 * model_token_weights(self) / nominal_flops(self);
}

// A GPU multiplies a few tokens by int8 or int4 in f32, without its tensor cores.
double model_draft_token_seconds(const model *self) {
    return self->device->gpu && model_main_weight(self)->is_quantized
               ? 2 * model_token_weights(self) / self->device->flops[DTYPE_F32]
               : model_token_seconds(self);
}

// As if tokens chose their experts at random. If the cache has no room, nor have the other weights.
double model_token_growth(const model *self, int64_t tokens) {
    const work_sizes sizes = measure_work(self);
    const double cached = store_cache_share(self->store, STATE_EXPERT_CACHE);
    const double experts = sizes.in_banks * (cached > 0 ? 1 + (1 - cached) * DISK_SLOWDOWN : 1);
    const double others = sizes.stored - sizes.in_banks + sizes.head;
    const double untouched = pow(1 - sizes.routed, (double)tokens);
    return experts * untouched * sizes.routed / (others + experts * (1 - untouched));
}

// A rank sends its rows of a tile to each of the others, and their rows of a gradient.
static double sent_bytes(const model *self, double elements) {
    double ranks = comm_ranks(self->comm);
    return elements * (double)dtype_bytes(self->job.compute) * (ranks - 1) / ranks;
}

// What the weights take as they are gathered, over what they would in the compute type.
static double gathered_share(const model *self) {
    double packed = 0, plain = 0;
    for (int i = 0; i < self->shape.parameter_count; i++) {
        const tensor *value = multiplied_tensor(self, &self->parameters[i]);
        packed += (double)(value->rows * packed_row_bytes(value, self->job.compute));
        plain += (double)(value->rows * value->columns * dtype_bytes(self->job.compute));
    }
    return packed / plain;
}

// Weights that ranks share are read to be gathered, and it is their copies that are read again.
static void weigh_sharing(const model *self, demand *offer, double groups) {
    work_sizes sizes = measure_work(self);
    state_demand *states = offer->states, *copies = &states[STATE_GATHERED];
    int stage = offer->geometry.zero_stage;
    double all = sizes.stored + sizes.head, trained = 0;
    for (int i = 0; i < self->parameter_count; i++) {
        const parameter *each = &self->parameters[i];
        trained += each->trainable ? (double)(each->shape.rows * each->shape.columns) : 0;
    }
    offer->sent_bytes =
        sent_bytes(self, stage < 3 ? 2 * trained : trained + 2 * all * gathered_share(self));
    if (!stage)
        return;
    copies->moved = states[STATE_WEIGHTS].moved;
    copies->moved_when_held = states[STATE_WEIGHTS].moved_when_held;
    copies->holding_slots = states[STATE_WEIGHTS].holding_slots;
    states[STATE_WEIGHTS].moved.reads = stage < 3 ? 1 : 2;
    states[STATE_WEIGHTS].holding_slots = 0;
    if (stage < 3)
        return;
    states[STATE_FROZEN].moved.reads = 2;
    states[STATE_FROZEN].holding_slots = 0;
    double scale = gathered_share(self) * (double)dtype_bytes(self->job.compute) /
                   (double)max64(copies->bytes, 1);
    copies->moved = (traffic){scale * fmax(copies->moved.reads - 2, 0) * all,
                              scale * (2 * sizes.stored + (groups > 1 ? sizes.head : 0))};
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
    double sweeps = offer->geometry.keeps == KEEP_BLOCK_INPUTS ? 3 : 2,
           all = sizes.stored + sizes.head;
    double head_sweeps = offer->geometry.keeps == KEEP_LOGITS_TOO ? 2 : 3;
    offer->passes = (double)max64(job->steps, 1);
    const double for_a_token =
        (sweeps + sizes.trained) * sizes.blocks + (head_sweeps + sizes.trained) * sizes.head;
    offer->multiplications = tokens * for_a_token;
    offer->compute_seconds =
        seconds_for(self, offer->multiplications, product_rows(&sizes, tokens / chunks));

    double reads = (sweeps * chunks * sizes.stored + 2 * groups * sizes.head) / all;
    double held_reads = (2 * sizes.stored + 2 * groups * sizes.head) / all;
    for (state_kind kind = 0; kind < STATE_KINDS; kind++) {
        if (state_kinds[kind].role != ROLE_WEIGHTS)
            continue;
        double writes = kind == STATE_WEIGHTS;
        states[kind].moved = (traffic){reads, writes};
        states[kind].moved_when_held = (traffic){held_reads, writes};
        states[kind].holding_slots = sweeps * chunks > 2 ? sizes.block_tiles + 4 : 0;
    }
    states[STATE_MASTER].moved = states[STATE_MOMENTS].moved = (traffic){1, 1};
    // A tile is updated as the forward pass's first chunk meets it.
    offer->update_window = (sizes.blocks + sizes.head) / for_a_token / chunks;

    // Sums go from chunk to chunk in the accumulators, or else in f32 gradients themselves.
    state_demand *carrier =
        &states[states[STATE_ACCUMULATORS].bytes ? STATE_ACCUMULATORS : STATE_GRADIENTS];
    double scale = sizes.trained * sizeof(float) / (double)max64(carrier->bytes, 1);
    double in_head = scale * (groups - 1) * sizes.head,
           in_blocks = scale * (chunks - 1) * sizes.stored;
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

// As if tokens chose their experts at random, which is the worst case. No read can start early.
static void weigh_experts(demand *offer, double routed, double prompt_tokens) {
    const double chunk_tokens = fmin(prompt_tokens, (double)offer->geometry.chunk_tokens);
    const double with_prompts =
        fmin(ceil(prompt_tokens / fmax(chunk_tokens, 1)) / offer->passes, 1);
    state_demand *cache = &offer->states[STATE_EXPERT_CACHE];
    cache->moved.reads = 1 - with_prompts * pow(1 - routed, chunk_tokens) -
                         (1 - with_prompts) * pow(1 - routed, (double)offer->geometry.batch);
    cache->urgent = true;
    offer->states[STATE_FACTOR_CACHE].moved = cache->moved;
    offer->states[STATE_FACTOR_CACHE].urgent = true;
}

// Each pass rewrites the state of every row in it, and seldom touches a snapshot.
static void weigh_recurrence(demand *offer, int64_t states) {
    state_demand *state = &offer->states[STATE_RECURRENT];
    if (!states)
        return;
    state->idle_bytes = state->bytes / states * (states - offer->geometry.batch);
    state->moved = (traffic){1, 1};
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
        double final_length = (prompted + scored) / (double)job->rows;
        double room = (double)(self->workspace->kv_pages * PAGE_TOKENS);
        weigh_experts(offer, sizes.routed, prompted);
        weigh_recurrence(offer, self->workspace->recurrent_states);
        tokens += scored;
        state_demand *kv = &offer->states[STATE_KV];
        double busy = fmin(
            ceil(final_length / PAGE_TOKENS) * PAGE_TOKENS * (double)offer->geometry.batch, room);
        kv->idle_bytes =
            round_down((int64_t)((double)kv->bytes * (1 - busy / room)), max64(kv->tile_bytes, 1));
        double filled = fmin(usual_length * (double)offer->geometry.batch / busy, 1);
        kv->moved = (traffic){filled, tokens / offer->passes / busy};
    }
    offer->multiplications = (tokens * sizes.blocks + scored * sizes.head) / offer->passes;
    offer->compute_seconds = seconds_for(self, offer->multiplications, tokens / offer->passes);
    if (self->workspace->parallelism == &data_parallel)
        offer->sent_bytes = sent_bytes(self, (sizes.stored + sizes.head) * gathered_share(self));
    if (self->workspace->parallelism == &tensor_parallel) {
        offer->compute_seconds /= comm_ranks(self->comm);
        offer->sent_bytes = sent_bytes(
            self,
            (tokens * sizes.outputs + 2 * scored * (double)self->shape.vocabulary) / offer->passes);
    }
    offer->states[STATE_FROZEN].moved = offer->states[STATE_WEIGHTS].moved = (traffic){1, 0};
}

// Below stage 3 the gathered copies last, so it is they that DeepSpeed's settings mean.
// The experts' cache is the only place in memory that those weights have.
static state_role role_of(const model *self, state_kind kind) {
    bool lasting_copies = kind == STATE_GATHERED && self->geometry.zero_stage < 3;
    bool cached = kind == STATE_EXPERT_CACHE || kind == STATE_FACTOR_CACHE;
    return lasting_copies || cached ? ROLE_WEIGHTS : state_kinds[kind].role;
}

static void apply_wishes(const model *self, state_kind kind, state_demand *state) {
    const workload *job = &self->job;
    bool weights = role_of(self, kind) == ROLE_WEIGHTS;
    bool optimizer = role_of(self, kind) == ROLE_OPTIMIZER;
    // Access goes through everything once, so keeping any of it would gain nothing.
    bool passes_once = job->kind == JOB_ACCESS && (weights || optimizer);
    state->on_disk = state->tile_bytes && (passes_once || (weights && job->parameters_on_disk) ||
                                           (optimizer && job->optimizer_on_disk));
    state->off_gpu = passes_once || (weights && job->parameters_off_gpu) ||
                     (optimizer && job->optimizer_off_gpu);
}

bool demand_measure(model *self, geometry cut, demand *offer, osp_error *error) {
    const workload *job = &self->job;
    const workspace *space = self->workspace;
    tensor_set set;
    if (!layout_declare(self, cut, &set, error))
        return false;
    *offer = (demand){.geometry = cut, .unpinned = job->unpinned};
    offer->fixed_bytes = job->other_bytes + cut.batch * job->other_bytes_per_prompt +
                         round_up(space->host_memory.used_bytes, PAGE_BYTES);
    int64_t device_bytes = round_up(space->device_memory.used_bytes, PAGE_BYTES);
    if (self->device->gpu)
        offer->gpu_fixed_bytes = self->device->gpu->own_bytes + device_bytes;
    else
        offer->fixed_bytes += device_bytes;
    store_measure(self->store, set, offer);
    for (state_kind kind = 0; kind < STATE_KINDS; kind++) {
        state_demand *state = &offer->states[kind];
        // A reduction may end while a norm holds its two.
        int in_use = state_kinds[kind].tiles_in_use + (kind == STATE_GRADIENTS && self->comm);
        in_use += kind == STATE_KV && job->pool_tokens; // whose pages are copied between tiers
        state->least_slots = state->tile_bytes ? in_use : 0;
        apply_wishes(self, kind, state);
    }
    (job->kind == JOB_TRAIN ? weigh_training : weigh_inference)(self, offer);
    return true;
}
