// The tensors that a job needs in a given geometry.
#include "sizing/layout.h"

#include "exchange/exchange.h"
#include "model/blocks/block.h"
#include "model/embedding.h"
#include "model/head.h"
#include "model/weights.h"

// A parameter this small costs more in requests than in bytes.
#define SMALL_ELEMENTS (32 * KIB)
// The disk is idle while a layer's last tiles of experts are multiplied, and they arrive together.
// Quantized ones hold many weights, so they are kept small; the disk reads them no slower.
#define CHOSEN_TILE_BYTES MIB

static void use(model *self, tensor *whole, int64_t tile_rows, residence order) {
    if (!whole->rows)
        return;
    whole->tile_rows = tile_rows;
    whole->residence = order;
    whole->chosen.rows = 0;
    BUFFER_PUSH(&self->workspace->placed, tensor *, whole);
}

// ---- Parameters

// At most so many. A bank's are all of about one size, since each takes a whole slot of the cache.
static int64_t fit_tile_rows(const tensor *whole, int64_t most) {
    most = max64(round_down(most, TILE_ROW_UNIT), TILE_ROW_UNIT);
    const int64_t rows = whole->section_rows;
    return rows ? round_up(divide_up(rows, divide_up(rows, most)), TILE_ROW_UNIT) : most;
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
    const bool awaited = order == RESIDE_CACHED && !self->device->gpu;
    const int64_t bytes =
        min64(2 * self->geometry.tile_elements, awaited ? CHOSEN_TILE_BYTES : GIB);
    const int64_t rows = bytes / whole->stride_bytes;
    whole->shard = shard_if(self, self->geometry.zero_stage == 3 && order != RESIDE_NEVER);
    use(self, whole,
        whole->shard.ranks
            ? shared_tile_rows(self, tensor_section_rows(whole), whole->stride_bytes / 2)
            : fit_tile_rows(whole, rows),
        whole->rows * whole->columns <= SMALL_ELEMENTS ? RESIDE_FIRST : order);
}

static void use_quantized(model *self, parameter *each) {
    use_as_if_16_bit(self, &each->quantized, each->is_chosen ? RESIDE_CACHED : RESIDE_SPREAD);
    if (each == table_of(self, TABLE_TOKENS))
        use_as_if_16_bit(self, &each->source, RESIDE_LAST);
    else if (self->job.kind == JOB_TRAIN && !tensor_is_coded(&each->source))
        use_as_if_16_bit(self, &each->source, RESIDE_NEVER); // model_read may ask for it
}

// A table of n-grams can be far larger than the rest of the model. With one tile for each of its
// parts, and none of them ever in memory, its size costs nothing.
static void use_by_rows_only(model *self, tensor *source) {
    source->kind = STATE_FROZEN;
    source->shard = (shard){0};
    use(self, source, round_up(tensor_section_rows(source), TILE_ROW_UNIT), RESIDE_CACHED);
}

static void use_parameter(model *self, parameter *each) {
    each->accumulator = NULL;
    each->is_chosen = each->shape.experts && self->job.kind == JOB_GENERATE;
    each->is_quantized = each->quantized.rows && !each->has_value && self->job.kind != JOB_ACCESS;
    const bool trained = self->job.kind == JOB_TRAIN && each->trainable;
    const bool opened = trained || self->job.kind == JOB_ACCESS;
    const bool coded = tensor_is_coded(&each->source);
    each->is_decoded = coded && trained;
    if (each->is_quantized) {
        use_quantized(self, each);
        return;
    }
    if (!opened && !each->has_value && is_ngram_table(self, each)) {
        use_by_rows_only(self, &each->source);
        return;
    }
    residence order = each->shape.rows * each->shape.columns <= SMALL_ELEMENTS ? RESIDE_FIRST
                      : !trained && is_lookup_only(self, each)                 ? RESIDE_LAST
                                                                               : RESIDE_SPREAD;
    if (trained)
        model_make_room(self, each, true);
    bool uses_own = each->has_value || opened || !each->source.rows;
    if (coded && !uses_own) {
        use_as_if_16_bit(self, &each->source, each->is_chosen ? RESIDE_CACHED : order);
        return;
    }
    bool shared = uses_own ? each->weight.shard.ranks > 0
                           : self->geometry.zero_stage == 3 && is_divisible(each);
    const tensor form = {.rows = each->shape.rows,
                         .columns = each->shape.columns,
                         .section_rows = shape_section_rows(&each->shape)};
    int64_t tile_rows = shared || (trained && self->comm)
                            ? shared_tile_rows(self, tensor_section_rows(&form), form.columns)
                            : fit_tile_rows(&form, self->geometry.tile_elements / form.columns);
    each->source.tile_rows = tile_rows;
    if (!coded) {
        each->source.shard = shard_if(self, shared);
        // The source of a weight in training serves only until the first update, through the same
        // slots.
        each->source.kind = trained || each->source.spilled ? STATE_WEIGHTS : STATE_FROZEN;
        if (!each->has_value || self->job.kind == JOB_ACCESS)
            use(self, &each->source, tile_rows, trained ? RESIDE_NEVER : order);
    }
    if (uses_own)
        use(self, &each->weight, tile_rows, order);
    if (opened) {
        use(self, &each->low_half, tile_rows, order);
        use_training_state(self, each, tile_rows, order);
    }
}

// Lets a pass ask for the tensor's rows one by one. A tile is about a disk block of them.
static void choose_by_rows(tensor *whole, bool changes) {
    if (!whole->rows)
        return;
    whole->chosen.cache = STATE_ROW_CACHE;
    whole->chosen.rows =
        changes ? tensor_block_rows(whole) : max64(IO_ALIGNMENT / whole->stride_bytes, 1);
}

static void choose_table_rows(parameter *table) {
    tensor *read[] = {&table->source, &table->weight, &table->low_half, &table->moments[0],
                      &table->moments[1]};
    for (int i = 0; i < COUNT_OF(read); i++)
        choose_by_rows(read[i], false);
    choose_by_rows(&table->gradient, true);
}

static void choose_tiles(model *self, const parameter *bank, state_kind cache, int group) {
    tensor *whole = multiplied_tensor(self, bank);
    whole->residence = RESIDE_CACHED;
    whole->chosen.rows = max64(tensor_held(whole, 0).count, 1);
    whole->chosen.cache = cache;
    whole->chosen.group = group;
}

// Each block's banks are one group of the cache.
static void choose_experts(model *self) {
    for (int i = 0, group = 0; i < self->shape.block_count; i++) {
        const block *each = self->shape.blocks[i];
        bool any = false;
        for (int index = each->first_parameter; index < each->end_parameter; index++) {
            if (!self->parameters[index].is_chosen)
                continue;
            const parameter *bank = &self->parameters[index];
            choose_tiles(self, bank, STATE_EXPERT_CACHE, group);
            if (bank->down) {
                choose_tiles(self, bank->down, STATE_FACTOR_CACHE, group);
                choose_tiles(self, bank->up, STATE_FACTOR_CACHE, group);
            }
            any = true;
        }
        group += any;
    }
}

// ---- What a training step keeps for a weight from one chunk to the next

static bool are_alike(const model *self, const parameter *one, const parameter *other) {
    const tensor *a = multiplied_tensor(self, one), *b = multiplied_tensor(self, other);
    return one->shape.rows == other->shape.rows && one->shape.columns == other->shape.columns &&
           one->shape.experts == other->shape.experts && tensor_is_coded(a) == tensor_is_coded(b) &&
           (!tensor_is_coded(a) || (a->type == b->type && a->turned == b->turned));
}

// The weight in the same place of an earlier block of the same kind, if one is like it.
static const parameter *find_peer(const model *self, int block_index, int offset) {
    block *const *blocks = self->shape.blocks, *own = blocks[block_index];
    for (int i = block_index - 1; i >= 0; i--) {
        int index = blocks[i]->first_parameter + offset;
        if (blocks[i]->kind == own->kind && index < blocks[i]->end_parameter &&
            are_alike(self, &self->parameters[index],
                      &self->parameters[own->first_parameter + offset]))
            return &self->parameters[index];
    }
    return NULL;
}

typedef void weight_user(model *self, parameter *each, const parameter *peer);

static void use_block_weights(model *self, weight_user *use_weight) {
    for (int i = 0; i < self->shape.block_count; i++) {
        const block *each = self->shape.blocks[i];
        for (int index = each->first_parameter; index < each->end_parameter; index++)
            if (!self->parameters[index].shape.vector)
                use_weight(self, &self->parameters[index],
                           find_peer(self, i, index - each->first_parameter));
    }
}

// LoRA's factors and the projections outside the blocks. They have no peers to share with.
static void use_other_weights(model *self, bool head_too, weight_user *use_weight) {
    const architecture *shape = &self->shape;
    for (int i = 0; i < self->parameter_count; i++)
        if (self->parameters[i].is_factor || i == shape->embedding.project_in.weight ||
            i == shape->head.project_out.weight || (head_too && i == shape->head.weight))
            use_weight(self, &self->parameters[i], NULL);
}

// Only one block's sums are open at a time, so peers share them. A whole f32 gradient needs none.
static void use_accumulator(model *self, parameter *each, const parameter *peer) {
    if (!each->trainable || (each->gradient.type == DTYPE_F32 && !each->gradient.shard.ranks))
        return;
    if (peer && peer->accumulator) {
        each->accumulator = peer->accumulator;
        return;
    }
    each->accumulator = &each->own_accumulator;
    each->own_accumulator = store_new_like(
        self->store, (tensor){STATE_ACCUMULATORS, DTYPE_F32, each->shape.rows, each->shape.columns,
                              .section_rows = each->gradient.section_rows});
    use(self, each->accumulator, each->gradient.tile_rows,
        each == &self->parameters[self->shape.head.weight] ? RESIDE_SPREAD : RESIDE_FIRST);
}

static gathered_copy *copy_of(const model *self, const parameter *which) {
    return &self->workspace->exchange->copies[which - self->parameters];
}

// At stage 3 peers share their gathered copies in the same way. Below it each keeps its own.
static void use_copy(model *self, parameter *each, const parameter *peer) {
    const tensor *value = multiplied_tensor(self, each);
    if (!value->shard.ranks)
        return;
    gathered_copy *own = copy_of(self, each);
    if (self->geometry.zero_stage == 3 && peer && copy_of(self, peer)->used &&
        multiplied_tensor(self, peer)->type == value->type) {
        own->used = copy_of(self, peer)->used;
        return;
    }
    // Its tiles are only room to the store, which pads rows and knows no quantized ones.
    int64_t row_bytes = packed_row_bytes(value, self->job.compute);
    own->tiles = store_new_like(self->store, (tensor){STATE_GATHERED, DTYPE_BF16, value->rows,
                                                      divide_up(row_bytes, 2),
                                                      .section_rows = value->section_rows});
    own->used = own;
    use(self, &own->tiles, value->tile_rows, RESIDE_SPREAD);
}

static void use_step_buffers(model *self) {
    const workspace *space = self->workspace;
    bool keeps_weights = self->geometry.zero_stage < 3;
    if (space->chunk_limit > 1) {
        use_block_weights(self, use_accumulator);
        use_other_weights(self, !space->one_head_group, use_accumulator);
    }
    if (keeps_weights || space->chunk_limit > 1 || self->geometry.keeps == KEEP_BLOCK_INPUTS)
        use_block_weights(self, use_copy);
    use_other_weights(self, keeps_weights || !space->one_head_group, use_copy);
}

// ---- Working state

// A tensor that lasts as long as the placement, of so many tiles like `tile`.
static void use_new(model *self, tensor *whole, state_kind kind, int64_t tiles, page_shape tile,
                    residence order) {
    *whole = store_new_tensor(self->store, kind, tile.type, tiles * tile.rows, tile.columns);
    use(self, whole, tile.rows, order);
}

static page_shape tile_of_tokens(int64_t tokens, int64_t floats) {
    return (page_shape){DTYPE_F32, round_up(tokens, TILE_ROW_UNIT), floats};
}

// To the store, what a block saves and a recurrent state are plain bytes, in rows of one page.
static page_shape tile_of_bytes(int64_t bytes) {
    return (page_shape){DTYPE_F32, divide_up(bytes, PAGE_BYTES), PAGE_BYTES / sizeof(float)};
}

static void use_fetched_rows(model *self, table_kind kind) {
    workspace *space = self->workspace;
    parameter *table = table_of(self, kind);
    tensor *fetched = &space->exchange->fetched[kind];
    *fetched = (tensor){0};
    if (!table || !current_value(self, table)->shard.ranks || self->job.kind == JOB_ACCESS)
        return;
    const int64_t tokens = self->geometry.chunk_tokens;
    use_new(self, fetched, STATE_STREAM, divide_up(most_rows_looked_up(self, kind), tokens),
            tile_of_tokens(tokens, table->shape.columns), RESIDE_SPREAD);
    choose_by_rows(fetched, false);
}

static void use_activations(model *self) {
    workspace *space = self->workspace;
    for (int i = 0; i < self->shape.block_count; i++) {
        const int64_t bytes = block_measure(self, self->shape.blocks[i], true).saved_bytes;
        use_new(self, &space->blocks[i].activations, STATE_ACTIVATIONS, space->chunk_limit,
                tile_of_bytes(bytes), RESIDE_SPREAD);
    }
}

static void use_logits(model *self) {
    workspace *space = self->workspace;
    const int64_t columns = head_logit_columns(self);
    use_new(self, &space->logits, STATE_LOGITS, divide_up(self->shape.vocabulary, columns),
            tile_of_tokens(space->head_tokens, columns), RESIDE_SPREAD);
}

static void use_kv(model *self) {
    workspace *space = self->workspace;
    const workload *job = &self->job;
    int64_t batch = self->geometry.batch;
    // A batch holds no more than its longest rows do, nor than all prompts and its new tokens.
    space->kv_pages = min64(batch * divide_up(job->longest, PAGE_TOKENS),
                            divide_up(job->tokens + batch * job->steps, PAGE_TOKENS) + batch);
    if (job->pool_tokens)
        space->kv_pages = divide_up(job->pool_tokens, PAGE_TOKENS);
    for (int i = 0; i < self->shape.block_count; i++) {
        const block *each = self->shape.blocks[i];
        if (!each->kind->cache_page)
            continue;
        page_shape page = each->kind->cache_page(each, job->compute);
        if (page.rows)
            use_new(self, &space->blocks[i].cache, STATE_KV, space->kv_pages, page, RESIDE_FRONT);
    }
}

static void use_recurrent_states(model *self) {
    workspace *space = self->workspace;
    const bool may_share = self->job.rows > 1 || self->job.continued;
    for (int i = 0; i < self->shape.block_count; i++) {
        const block *each = self->shape.blocks[i];
        if (!each->kind->state_bytes)
            continue;
        space->recurrent_states =
            self->geometry.batch + max64(may_share ? SNAPSHOTS : 0, self->job.pool_snapshots);
        use_new(self, &space->blocks[i].cache, STATE_RECURRENT, space->recurrent_states,
                tile_of_bytes(each->kind->state_bytes(each, self->job.compute)), RESIDE_FRONT);
    }
}

// ---- The whole job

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
                             ? cut.batch + cut.draft_tokens
                             : max64(cut.chunk_tokens, min64(tokens, 3 * cut.chunk_tokens));
}

// Ranks that share no tensor meet only to train.
static const parallelism *choose_parallelism(const model *self, tensor_set set) {
    bool together = self->comm && self->job.kind == JOB_TRAIN;
    for (int64_t i = 0; i < set.count; i++)
        together |= set.tensors[i]->shard.ranks > 0;
    if (!together || self->job.kind == JOB_ACCESS)
        return &on_its_own;
    return self->job.kind == JOB_GENERATE ? &tensor_parallel : &data_parallel;
}

// Declares each parameter's tensors. Returns how many scheduled tiles the blocks have, less those
// of the largest block.
static int64_t use_parameters(model *self) {
    const buffer *placed = &self->workspace->placed;
    int64_t all = 0, most = 0, in_block = 0;
    for (int i = 0, next_block = 0; i < self->parameter_count; i++) {
        int64_t at = BUFFER_COUNT(placed, tensor *);
        parameter *each = &self->parameters[i];
        if (!(each->is_factor && each->shape.experts))
            use_parameter(self, each);
        if (is_adapted_bank(each)) { // its factors have many tiles, which count to its block
            use_parameter(self, each->down);
            use_parameter(self, each->up);
        }
        if (next_block == self->shape.block_count ||
            i < self->shape.blocks[next_block]->first_parameter)
            continue;
        for (; at < BUFFER_COUNT(placed, tensor *) && !self->parameters[i].is_chosen; at++)
            in_block += tensor_tiles(BUFFER_ITEMS(placed, tensor *)[at]);
        if (i + 1 == self->shape.blocks[next_block]->end_parameter) {
            all += in_block, most = max64(most, in_block), in_block = 0;
            next_block++;
        }
    }
    return all - most;
}

// A stage works on one block at most, and asks for a tile up to three times. Besides, the head
// visits its small parameters for every chunk, and rows may share their KV pages.
static int64_t most_stage_visits(const model *self, tensor_set set, int64_t other_blocks_tiles) {
    int project_out = self->shape.head.project_out.weight;
    int64_t small =
        project_out == NO_PARAMETER ? 0 : parameter_tiles(&self->parameters[project_out]);
    int64_t tiles = -other_blocks_tiles;
    for (int64_t i = 0; i < set.count; i++)
        tiles += set.tensors[i]->residence == RESIDE_CACHED ? 0 : tensor_tiles(set.tensors[i]);
    return 3 * tiles + self->workspace->chunk_limit * (32 + 8 * small) +
           self->geometry.batch * divide_up(self->job.longest, PAGE_TOKENS);
}

bool layout_declare(model *self, geometry cut, tensor_set *set, osp_error *error) {
    workspace *space = self->workspace;
    self->geometry = cut;
    space->chunk_limit = most_chunks(&self->job, cut.chunk_tokens);
    size_head(self);
    buffer_truncate(&space->placed, 0);
    store_forget_transient(self->store);
    if (self->comm)
        memset(space->exchange->copies, 0, (size_t)self->parameter_count * sizeof(gathered_copy));

    const int64_t other_blocks_tiles = use_parameters(self);
    choose_experts(self);
    const int64_t columns = operand_columns(self) + self->shape.passed_columns;
    use_new(self, &space->stream, STATE_STREAM, space->chunk_limit,
            tile_of_tokens(cut.chunk_tokens, columns), RESIDE_SPREAD);
    for (table_kind kind = 0; kind < TABLES; kind++) {
        if (table_of(self, kind))
            choose_table_rows(table_of(self, kind));
        if (self->comm)
            use_fetched_rows(self, kind);
    }
    if (self->job.kind == JOB_TRAIN) {
        use_activations(self);
        use_step_buffers(self);
    }
    if (cut.keeps == KEEP_LOGITS_TOO)
        use_logits(self);
    if (self->job.kind == JOB_GENERATE) {
        use_kv(self);
        use_recurrent_states(self);
    }

    *set = (tensor_set){BUFFER_ITEMS(&space->placed, tensor *),
                        BUFFER_COUNT(&space->placed, tensor *), 0};
    set->stage_visits = most_stage_visits(self, *set, other_blocks_tiles);
    space->parallelism = choose_parallelism(self, *set);
    workspace_carve(self);
    return buffer_check(&space->placed, error);
}
