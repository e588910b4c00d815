// The tensors that a job needs in a given geometry, and carrying out a plan.
#include "model/layout.h"

#include "model/exchange.h"

#include <assert.h>
#include <stdlib.h>

// A parameter this small costs more in requests than in bytes.
#define SMALL_ELEMENTS (32 * KIB)

static void use(model *self, tensor *whole, int64_t tile_rows, residence order) {
    if (!whole->rows)
        return;
    whole->tile_rows = tile_rows;
    whole->residence = order;
    self->workspace->in_step |= whole->shard.ranks > 0;
    BUFFER_PUSH(&self->workspace->placed, tensor *, whole);
}

static int64_t tile_rows_of(const model *self, const parameter *which) {
    int64_t rows = round_down(self->geometry.tile_elements / which->shape.columns, TILE_ROW_UNIT);
    return max64(rows, TILE_ROW_UNIT);
}

static void use_training_state(model *self, parameter *each, int64_t tile_rows, residence order) {
    for (int i = 0; i < 2; i++)
        use(self, &each->moments[i], tile_rows, order);
    if (self->job.kind != JOB_TRAIN)
        return;
    dtype type = each->shape.vector || each->is_factor ? DTYPE_F32 : self->job.compute;
    each->gradient = new_state(self, each, STATE_GRADIENTS, type, each->shape.columns);
    use(self, &each->gradient, tile_rows, order);
}

static shard shard_if(const model *self, bool shared) {
    return shared ? (shard){comm_rank(self->comm), comm_ranks(self->comm), false} : (shard){0};
}

// Tiles of any type then fill the slots that they share.
static void use_as_if_16_bit(model *self, tensor *whole, residence order) {
    int64_t rows = 2 * self->geometry.tile_elements / whole->stride_bytes;
    whole->shard = shard_if(self, self->geometry.zero_stage == 3 && order != RESIDE_NEVER);
    use(self, whole,
        whole->shard.ranks ? shared_tile_rows(self, whole->rows, whole->stride_bytes / 2)
                           : max64(round_down(rows, TILE_ROW_UNIT), TILE_ROW_UNIT),
        whole->rows * whole->columns <= SMALL_ELEMENTS ? RESIDE_FIRST : order);
}

static void use_quantized(model *self, parameter *each) {
    use_as_if_16_bit(self, &each->quantized, RESIDE_SPREAD);
    if (each == table_of(self, TABLE_TOKENS))
        use_as_if_16_bit(self, &each->source, RESIDE_LAST);
    else if (self->job.kind == JOB_TRAIN) // model_read may ask for it between steps
        use_as_if_16_bit(self, &each->source, RESIDE_NEVER);
}

static void use_parameter(model *self, parameter *each) {
    each->copy = NULL;
    each->is_quantized = each->quantized.rows && !each->has_value && self->job.kind != JOB_ACCESS;
    if (each->is_quantized) {
        use_quantized(self, each);
        return;
    }
    bool trained = self->job.kind == JOB_TRAIN && each->trainable;
    bool opened = trained || self->job.kind == JOB_ACCESS;
    residence order = each->shape.rows * each->shape.columns <= SMALL_ELEMENTS ? RESIDE_FIRST
                      : !trained && is_lookup_only(self, each)                 ? RESIDE_LAST
                                                                               : RESIDE_SPREAD;
    if (trained)
        model_make_room(self, each, true);
    bool uses_own = each->has_value || opened || !each->source.rows;
    bool shared = uses_own ? each->weight.shard.ranks > 0
                           : self->geometry.zero_stage == 3 && !each->shape.vector;
    int64_t tile_rows = shared || (trained && self->comm)
                            ? shared_tile_rows(self, each->shape.rows, each->shape.columns)
                            : tile_rows_of(self, each);
    each->source.shard = shard_if(self, shared);
    // The source of a weight in training serves only until the first update, through the same
    // slots.
    each->source.kind = trained || each->source.spilled ? STATE_WEIGHTS : STATE_FROZEN;
    each->source.tile_rows = tile_rows;
    if (!each->has_value || self->job.kind == JOB_ACCESS)
        use(self, &each->source, tile_rows, trained ? RESIDE_NEVER : order);
    if (uses_own)
        use(self, &each->weight, tile_rows, order);
    if (opened) {
        use(self, &each->rest, tile_rows, order);
        use_training_state(self, each, tile_rows, order);
    }
}

static bool is_shaped_like(const parameter *self, const parameter *peer) {
    return peer && peer->shape.rows == self->shape.rows &&
           peer->shape.columns == self->shape.columns;
}

typedef void weight_user(model *self, parameter *each, const parameter *peer);

// Each weight of the blocks, with its like in the latest block of the same kind.
static void use_block_weights(model *self, weight_user *use_weight) {
    const block *latest[2] = {NULL, NULL};
    parameter *all = self->parameters;
    for (const block *each = self->shape.blocks;
         each < self->shape.blocks + self->shape.block_count; each++) {
        const block *peer = latest[each->kind];
        for (int i = 0; i < each->input_count; i++)
            use_weight(self, &all[each->inputs[i].weight],
                       peer && i < peer->input_count ? &all[peer->inputs[i].weight] : NULL);
        use_weight(self, &all[each->output.weight], peer ? &all[peer->output.weight] : NULL);
        latest[each->kind] = each;
    }
}

// Those that a step multiplies by again and again, with no block to end that.
static void use_other_weights(model *self, bool head_too, weight_user *use_weight) {
    const architecture *shape = &self->shape;
    for (int i = 0; i < self->parameter_count; i++)
        if (self->parameters[i].is_factor || i == shape->embedding.widen.weight ||
            i == shape->head.narrow.weight || (head_too && i == shape->head.weight))
            use_weight(self, &self->parameters[i], NULL);
}

// Only one block's sums are open at a time, so blocks of one shape share them.
static void use_accumulator(model *self, parameter *each, const parameter *peer) {
    each->accumulator = NULL;
    if (!each->trainable || !needs_accumulator(each))
        return;
    if (is_shaped_like(each, peer) && peer->accumulator) {
        each->accumulator = peer->accumulator;
        return;
    }
    each->accumulator = &each->own_accumulator;
    each->own_accumulator = store_new_tensor(self->store, STATE_ACCUMULATORS, DTYPE_F32,
                                             each->shape.rows, each->shape.columns);
    use(self, each->accumulator, each->gradient.tile_rows,
        each == &self->parameters[self->shape.head.weight] ? RESIDE_SPREAD : RESIDE_FIRST);
}

// At stage 3 blocks share their copies in the same way. Below it each weight keeps its own.
static void use_copy(model *self, parameter *each, const parameter *peer) {
    const tensor *value = multiplied_tensor(self, each);
    if (!value->shard.ranks)
        return;
    bool passing = self->geometry.zero_stage == 3;
    if (passing && is_shaped_like(each, peer) && peer->copy &&
        peer->is_quantized == each->is_quantized) {
        each->copy = peer->copy;
        return;
    }
    // Its tiles are only room to the store, which pads rows and knows no quantized ones.
    int64_t row_bytes = packed_like(value, self->job.compute, NULL, 0).stride_bytes;
    each->copy = &each->own_copy;
    each->own_copy =
        (gathered_copy){.tiles = store_new_tensor(self->store, STATE_GATHERED, DTYPE_BF16,
                                                  value->rows, divide_up(row_bytes, 2))};
    use(self, &each->copy->tiles, value->tile_rows, RESIDE_SPREAD);
}

static void use_step_buffers(model *self) {
    const workspace *space = self->workspace;
    bool keeps_weights = self->geometry.zero_stage < 3;
    if (space->chunk_limit > 1) {
        use_block_weights(self, use_accumulator);
        use_other_weights(self, !space->one_head_group, use_accumulator);
    }
    if (keeps_weights || space->chunk_limit > 1 || self->geometry.recompute)
        use_block_weights(self, use_copy);
    use_other_weights(self, keeps_weights || !space->one_head_group, use_copy);
}

static void use_fetched_rows(model *self, table_kind kind) {
    workspace *space = self->workspace;
    parameter *table = table_of(self, kind);
    tensor *fetched = &space->exchange->fetched[kind];
    *fetched = (tensor){0};
    if (!table || !updated_value(self, table)->shard.ranks || self->job.kind == JOB_ACCESS)
        return;
    int64_t parts = divide_up(most_rows_looked_up(self, kind), self->geometry.chunk_tokens);
    *fetched = store_new_tensor(self->store, STATE_STREAM, DTYPE_F32,
                                parts * space->stream.tile_rows, table->shape.columns);
    use(self, fetched, space->stream.tile_rows, RESIDE_SPREAD);
}

static void use_activations(model *self) {
    workspace *space = self->workspace;
    unsigned parts = self->geometry.recompute ? RECORD_INPUT : RECORD_INPUT | RECORD_REST;
    for (int i = 0; i < self->shape.block_count; i++) {
        // A record is bytes to the store: rows of one page.
        int64_t pages = divide_up(
            record_bytes(self, &self->shape.blocks[i], self->geometry.chunk_tokens, parts),
            PAGE_BYTES);
        space->activations[i] =
            store_new_tensor(self->store, STATE_ACTIVATIONS, DTYPE_F32, pages * space->chunk_limit,
                             PAGE_BYTES / sizeof(float));
        use(self, &space->activations[i], pages, RESIDE_SPREAD);
    }
}

static void use_logits(model *self) {
    workspace *space = self->workspace;
    int64_t vocabulary = self->shape.vocabulary;
    int64_t tile_rows = round_up(space->head_tokens, TILE_ROW_UNIT);
    space->logits = store_new_tensor(self->store, STATE_LOGITS, DTYPE_F32,
                                     divide_up(vocabulary, LOGIT_COLUMNS) * tile_rows,
                                     min64(vocabulary, LOGIT_COLUMNS));
    use(self, &space->logits, tile_rows, RESIDE_SPREAD);
}

static void use_kv(model *self) {
    workspace *space = self->workspace;
    int64_t columns = 0;
    space->attention_blocks = 0;
    for (const block *each = self->shape.blocks;
         each < self->shape.blocks + self->shape.block_count; each++) {
        if (each->kind == BLOCK_ATTENTION) {
            space->attention_blocks++;
            columns = (int64_t)2 * each->attention.key_heads * each->attention.head_size;
        }
    }
    const workload *job = &self->job;
    int64_t batch = self->geometry.batch;
    // A batch holds no more than its longest rows do, nor than all prompts and its new tokens.
    space->kv_pages = min64(batch * divide_up(job->longest, PAGE_TOKENS),
                            divide_up(job->tokens + batch * job->steps, PAGE_TOKENS) + batch);
    space->kv = store_new_tensor(self->store, STATE_KV, job->compute,
                                 space->kv_pages * space->attention_blocks * PAGE_TOKENS, columns);
    use(self, &space->kv, PAGE_TOKENS, RESIDE_FRONT);
}

// Rows are packed greedily, so each chunk but the last lacks room for some row.
static int64_t most_chunks(const workload *job, int64_t chunk_tokens) {
    if (job->kind != JOB_TRAIN || job->tokens <= chunk_tokens)
        return 1;
    return min64(divide_up(job->rows, chunk_tokens / job->longest),
                 divide_up(job->tokens, chunk_tokens - job->longest + 1));
}

// The head needs less for a token than a block does, and each group reads all of its weight.
static void size_head(model *self) {
    workspace *space = self->workspace;
    const geometry cut = self->geometry;
    int64_t tokens = self->job.kind != JOB_TRAIN
                         ? cut.chunk_tokens
                         : self->job.tokens + (self->comm ? IDLE_TOKENS * space->chunk_limit : 0);
    space->one_head_group = tokens <= 3 * cut.chunk_tokens;
    space->head_tokens = self->job.kind == JOB_GENERATE
                             ? cut.batch + cut.guesses
                             : max64(cut.chunk_tokens, min64(tokens, 3 * cut.chunk_tokens));
}

bool layout_begin(model *self, const workload *job, osp_error *error) {
    assert(!self->workspace);
    self->job = *job;
    if (!(self->workspace = calloc(1, sizeof *self->workspace)))
        return FAIL_MEMORY(error);
    self->workspace->activations = calloc((size_t)self->shape.block_count, sizeof(tensor));
    self->workspace->exchange = self->comm ? calloc(1, sizeof(exchange)) : NULL;
    if (self->workspace->activations && (self->workspace->exchange || !self->comm))
        return true;
    workspace_free(self);
    return FAIL_MEMORY(error);
}

bool layout_declare(model *self, geometry cut, tensor_set *set, osp_error *error) {
    workspace *space = self->workspace;
    self->geometry = cut;
    space->chunk_limit = most_chunks(&self->job, cut.chunk_tokens);
    size_head(self);
    space->in_step = self->comm && self->job.kind == JOB_TRAIN;
    buffer_truncate(&space->placed, 0);
    for (state_kind kind = STATE_GRADIENTS; kind < STATE_KINDS; kind++)
        store_forget(self->store, kind);

    for (int i = 0; i < self->parameter_count; i++)
        use_parameter(self, &self->parameters[i]);
    int64_t stream_rows = round_up(cut.chunk_tokens, TILE_ROW_UNIT);
    int64_t columns = max64(self->shape.width, table_of(self, TABLE_TOKENS)->shape.columns);
    space->stream = store_new_tensor(self->store, STATE_STREAM, DTYPE_F32,
                                     stream_rows * space->chunk_limit, columns);
    use(self, &space->stream, stream_rows, RESIDE_SPREAD);
    for (table_kind kind = TABLE_TOKENS; self->comm && kind <= TABLE_POSITIONS; kind++)
        use_fetched_rows(self, kind);
    if (self->job.kind == JOB_TRAIN) {
        use_activations(self);
        use_step_buffers(self);
    }
    if (cut.keeps_logits)
        use_logits(self);
    if (self->job.kind == JOB_GENERATE)
        use_kv(self);
    workspace_carve(space, self);

    // The head visits its small parameters for every chunk, and rows may share their KV pages.
    int narrow = self->shape.head.narrow.weight;
    int64_t head_visits =
        32 + (narrow == NO_PARAMETER ? 0 : 8 * parameter_tiles(&self->parameters[narrow]));
    *set = (tensor_set){
        BUFFER_ITEMS(&space->placed, tensor *), BUFFER_COUNT(&space->placed, tensor *),
        space->chunk_limit * head_visits + cut.batch * divide_up(self->job.longest, PAGE_TOKENS)};
    return buffer_check(&space->placed, error);
}

bool model_place(model *self, const workload *job, const plan *chosen, osp_error *error) {
    if (!layout_begin(self, job, error))
        return false;
    workspace *space = self->workspace;
    tensor_set set;
    if (!layout_declare(self, chosen->demand.geometry, &set, error) ||
        !arena_map(&space->host_memory, space->host_memory.used_bytes, error) ||
        !store_place(self->store, set, chosen, error) ||
        !store_map_workspace(self->store, &space->device_memory, error)) {
        workspace_free(self);
        return false;
    }
    workspace_carve(space, self);
    workspace_upload_constants(space, self);
    return true;
}

bool model_unplace(model *self, osp_error *error) {
    if (!self->workspace)
        return true;
    if (!model_flush(self, error) || !store_save(self->store, error))
        return false;
    workspace_free(self);
    return true;
}

bool model_is_in_step(const model *self) {
    return self->workspace->in_step;
}

int64_t model_kv_pages(const model *self) {
    return self->workspace->kv_pages;
}

int64_t model_logit_rows(const model *self) {
    return self->workspace->head_tokens;
}
