// The life of a workspace, and the buffers that a job computes in. One function both counts and
// carves them.
#include "exchange/access.h"
#include "exchange/exchange.h"
#include "model/blocks/block.h"
#include "model/embedding.h"
#include "model/experts/balance.h"
#include "model/head.h"
#include "sizing/layout.h"

#include <assert.h>
#include <stdlib.h>

// ---- Carving

static void fit(block_sizes *most, int64_t scratch_bytes, int64_t host_scratch_bytes) {
    most->scratch_bytes = max64(most->scratch_bytes, scratch_bytes);
    most->host_scratch_bytes = max64(most->host_scratch_bytes, host_scratch_bytes);
}

static void fit_blocks(block_sizes *most, const model *owner, bool training) {
    for (int i = 0; i < owner->shape.block_count; i++) {
        block_sizes own = block_measure(owner, owner->shape.blocks[i], training);
        fit(most, own.scratch_bytes, own.host_scratch_bytes);
    }
}

// The head and the tables each carve the scratch memory from its start, as a block does.
static block_sizes overlay_head_and_tables(const model *owner) {
    workspace *self = owner->workspace;
    arena for_head = self->scratch, for_host = self->host_scratch, for_tables = self->scratch;
    self->head = head_carve(owner, &for_head, &for_host);
    self->table = table_carve(owner, &for_tables);
    return (block_sizes){.scratch_bytes = max64(for_head.used_bytes, for_tables.used_bytes),
                         .host_scratch_bytes = for_host.used_bytes};
}

static arena take_arena(arena *memory, int64_t bytes) {
    return (arena){arena_take(memory, bytes, CACHE_LINE_BYTES), bytes, 0};
}

static void carve_scratch(workspace *self, const model *owner) {
    self->scratch = self->host_scratch = (arena){0};
    block_sizes most = overlay_head_and_tables(owner);
    fit(&most, access_scratch_bytes(owner), access_host_scratch_bytes(owner));
    if (owner->job.kind == JOB_TRAIN)
        fit_blocks(&most, owner, true);
    if (owner->job.kind != JOB_TRAIN || owner->job.evaluates)
        fit_blocks(&most, owner, false);
    self->scratch = take_arena(&self->device_memory, most.scratch_bytes);
    self->host_scratch = take_arena(&self->host_memory, most.host_scratch_bytes);
    overlay_head_and_tables(owner);
}

static void carve_device(workspace *self, arena *memory, const model *owner) {
    const architecture *shape = &owner->shape;
    int64_t tokens = owner->geometry.chunk_tokens, elements = tokens * operand_columns(owner);
    bool resized = shape->embedding.project_in.weight != NO_PARAMETER ||
                   shape->head.project_out.weight != NO_PARAMETER;
    self->operand = take_elements(memory, owner->job.compute, elements);
    self->spare_operand = take_elements(memory, owner->job.compute, resized ? elements : 0);
    self->branch = take_elements(memory, DTYPE_F32, elements);
    self->norm_sums = take_elements(memory, DTYPE_F32, 2 * tokens);
    self->places = ARENA_ARRAY(memory, token_place, tokens);
    self->index = ARENA_ARRAY(memory, int32_t, tokens);
    self->squares = ARENA_ARRAY(memory, square_sums, owner->parameter_count);
    self->constants = take_elements(memory, DTYPE_F32, shape->constant_count);
    self->adapter = adapter_carve(owner, memory);
}

// Pinning takes whole pages.
static int64_t host_logit_bytes(const model *owner) {
    const int64_t logits = owner->workspace->head_tokens * owner->shape.vocabulary;
    return round_up(logits * (int64_t)sizeof(float), PAGE_BYTES);
}

static void carve_host(workspace *self, arena *memory, const model *owner) {
    int64_t tokens = owner->geometry.chunk_tokens;
    int64_t step_tokens = owner->job.kind == JOB_TRAIN ? owner->job.tokens : 0;
    if (owner->device->gpu && owner->job.kind == JOB_GENERATE)
        self->host_logits = arena_take(memory, host_logit_bytes(owner), PAGE_BYTES);
    self->host_places = ARENA_ARRAY(memory, token_place, tokens);
    self->host_index = ARENA_ARRAY(memory, int32_t, tokens * most_table_heads(owner));
    self->host_rows = ARENA_ARRAY(memory, int32_t, tokens * most_table_heads(owner));
    for (table_kind kind = 0; kind < TABLES; kind++)
        self->looked_up[kind].host_rows =
            ARENA_ARRAY(memory, int32_t,
                        model_is_in_lockstep(owner) ? most_rows_looked_up(owner, kind)
                                                    : step_tokens * table_heads(owner, kind));
    self->balance = balance_carve(owner, memory);
    self->chunks = ARENA_ARRAY(memory, chunk, self->chunk_limit);
    self->head_groups = ARENA_ARRAY(memory, int64_t, self->chunk_limit + 1);
}

void workspace_carve(const model *owner) {
    workspace *self = owner->workspace;
    self->device_memory.used_bytes = self->host_memory.used_bytes = 0;
    carve_device(self, &self->device_memory, owner);
    carve_host(self, &self->host_memory, owner);
    carve_scratch(self, owner);
    if (model_is_in_lockstep(owner))
        exchange_carve(owner);
}

// ---- Lifetime

bool workspace_begin(model *self, const workload *job, osp_error *error) {
    assert(!self->workspace);
    self->job = *job;
    workspace *space = self->workspace = calloc(1, sizeof *space);
    if (!space)
        return FAIL_MEMORY(error);
    space->blocks = calloc((size_t)self->shape.block_count, sizeof *space->blocks);
    if (self->comm && (space->exchange = calloc(1, sizeof *space->exchange)))
        space->exchange->copies = calloc((size_t)self->parameter_count, sizeof(gathered_copy));
    if (space->blocks && (!self->comm || (space->exchange && space->exchange->copies)))
        return true;
    model_drop_placement(self);
    return FAIL_MEMORY(error);
}

bool model_place(model *self, const workload *job, const plan *chosen, osp_error *error) {
    if (!workspace_begin(self, job, error))
        return false;
    workspace *space = self->workspace;
    tensor_set set;
    if (!layout_declare(self, chosen->demand.geometry, &set, error) ||
        !arena_map(&space->host_memory, space->host_memory.used_bytes, error) ||
        !store_place(self->store, set, chosen, error) ||
        !store_map_workspace(self->store, &space->device_memory, error)) {
        model_drop_placement(self);
        return false;
    }
    workspace_carve(self);
    if (space->host_logits)
        store_pin(self->store, space->host_logits, host_logit_bytes(self));
    if (self->shape.constant_count)
        self->device->ops.upload(self->device, space->constants, self->shape.constants,
                                 self->shape.constant_count * (int64_t)sizeof(float));
    return true;
}

bool model_unplace(model *self, osp_error *error) {
    if (self->workspace && (!model_flush(self, error) || !store_save(self->store, error)))
        return false;
    model_drop_placement(self);
    return true;
}

void model_drop_placement(model *self) {
    workspace *space = self->workspace;
    if (!space)
        return;
    store_unplace(self->store);
    store_forget_transient(self->store);
    store_unmap_workspace(self->store, &space->device_memory);
    arena_unmap(&space->host_memory);
    buffer_free(&space->placed);
    free(space->blocks);
    if (space->exchange)
        free(space->exchange->copies);
    free(space->exchange);
    free(space);
    self->workspace = NULL;
}

bool model_is_in_lockstep(const model *self) {
    return self->workspace->parallelism != &on_its_own;
}
