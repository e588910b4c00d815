// The buffers that a job computes in. One function both measures and carves them.
#include "model/exchange.h"

#include <stdlib.h>

#define TRANSFER_ELEMENTS (64 * KIB)

static void *take(arena *memory, int64_t elements, dtype type) {
    return arena_take(memory, elements * dtype_bytes(type), CACHE_LINE_BYTES);
}

static int64_t wide_columns(const model *owner, const block *which) {
    bool training = owner->job.kind == JOB_TRAIN, attends = which->kind == BLOCK_ATTENTION;
    int64_t columns = training || attends ? projection_inputs(owner, which->output) : 0;
    if (attends && (training || which->attention.interleaved))
        columns = block_mixed_columns(owner, which);
    for (int i = 0; i < which->input_count; i++)
        if (projection_sums_in_parts(owner, which->inputs[i]))
            columns = max64(columns, projection_outputs(owner, which->inputs[i]));
    return columns;
}

static void carve_block(workspace *self, arena *memory, const model *owner) {
    int64_t tokens = owner->geometry.chunk_tokens, wide = 0, inner = 0, saved = 0;
    for (const block *each = owner->shape.blocks;
         each < owner->shape.blocks + owner->shape.block_count; each++) {
        wide = max64(wide, wide_columns(owner, each));
        inner = max64(inner, projection_inputs(owner, each->output));
        if (owner->job.kind != JOB_TRAIN || owner->geometry.recompute || owner->job.evaluates)
            saved = max64(saved, record_bytes(owner, each, tokens, RECORD_REST));
    }
    self->block.wide = take(memory, tokens * wide, DTYPE_F32);
    self->block.inner = take(memory, tokens * inner, owner->job.compute);
    self->block.record = arena_take(memory, saved, CACHE_LINE_BYTES);
}

static void carve_head(workspace *self, arena *memory, const model *owner) {
    int64_t tokens = self->head_tokens, vocabulary = owner->shape.vocabulary;
    int64_t columns = owner->parameters[owner->shape.head.weight].shape.columns;
    int64_t logits =
        owner->job.kind == JOB_GENERATE ? vocabulary : min64(vocabulary, LOGIT_COLUMNS);
    self->head.hidden = take(memory, tokens * columns, owner->job.compute);
    self->head.logits = take(memory, owner->geometry.keeps_logits ? 0 : tokens * logits, DTYPE_F32);
    self->head.states = ARENA_ARRAY(memory, loss_state, tokens);
    self->head.targets = ARENA_ARRAY(memory, int32_t, tokens);
    if (owner->job.kind == JOB_TRAIN) {
        self->head.d_hidden = take(memory, tokens * columns, DTYPE_F32);
        self->head.d_hidden_run = take(memory, tokens * columns, DTYPE_F32);
        self->head.d_logits = take(memory, tokens * logits, owner->job.compute);
    }
}

static void carve_table(workspace *self, arena *memory, const model *owner) {
    int64_t elements = owner->geometry.chunk_tokens * self->stream.columns;
    self->table.weight = take(memory, elements, DTYPE_F32);
    self->table.other = take(memory, elements, DTYPE_F32);
    if (owner->job.kind == JOB_TRAIN && table_of(owner, TABLE_TOKENS)->trainable) {
        self->table.rest = take(memory, elements, rest_type(owner));
        self->table.gradient = take(memory, elements, owner->job.compute);
        for (int i = 0; i < 2; i++)
            self->table.moments[i] = take(memory, elements, DTYPE_F32);
    }
}

static void carve_transfer(workspace *self, arena *memory, const model *owner) {
    self->transfer_elements = TRANSFER_ELEMENTS;
    for (int i = 0; i < owner->parameter_count; i++)
        self->transfer_elements = max64(self->transfer_elements,
                                        round_up(owner->parameters[i].shape.columns, PACKED_BLOCK));
    self->transfer = take(memory, self->transfer_elements, DTYPE_F32);
}

static void carve_adapter(workspace *self, arena *memory, const model *owner) {
    int64_t tokens = owner->geometry.chunk_tokens, rank = 0, inputs = 0;
    for (int i = 0; i < owner->shape.parameter_count; i++) {
        const parameter *down = owner->parameters[i].down;
        rank = max64(rank, down ? down->shape.rows : 0);
        if (down && owner->job.kind == JOB_TRAIN && owner->lora_dropout > 0)
            inputs = max64(inputs, down->shape.columns);
    }
    self->low = take(memory, tokens * rank, owner->job.compute);
    self->low_gradient = take(memory, tokens * rank, owner->job.compute);
    self->low_sums = take(memory, tokens * rank, DTYPE_F32);
    self->dropped = take(memory, tokens * inputs, owner->job.compute);
    self->dropped_gradient = take(memory, tokens * inputs, DTYPE_F32);
}

static int most_heads(const architecture *shape) {
    int heads = 1;
    for (int i = 0; i < shape->block_count; i++)
        if (shape->blocks[i].kind == BLOCK_ATTENTION)
            heads = (int)max64(heads, shape->blocks[i].attention.heads);
    return heads;
}

static void carve_device(workspace *self, arena *memory, const model *owner) {
    const architecture *shape = &owner->shape;
    int64_t tokens = owner->geometry.chunk_tokens, elements = tokens * self->stream.columns;
    bool resized =
        shape->embedding.widen.weight != NO_PARAMETER || shape->head.narrow.weight != NO_PARAMETER;
    self->narrow = take(memory, elements, owner->job.compute);
    self->spare_narrow = take(memory, resized ? elements : 0, owner->job.compute);
    self->branch = take(memory, elements, DTYPE_F32);
    self->norm_sums = take(memory, 2 * tokens * most_heads(shape), DTYPE_F32);
    self->places = ARENA_ARRAY(memory, token_place, tokens);
    self->index = ARENA_ARRAY(memory, int32_t, tokens);
    self->squares = ARENA_ARRAY(memory, double, (int64_t)3 * owner->parameter_count);
    self->slopes = take(memory, most_heads(shape), DTYPE_F32);
    for (int i = 0; i < shape->rotary_count; i++)
        self->frequencies[i] = take(memory, (int64_t)2 * shape->rotaries[i].pairs, DTYPE_F32);
    carve_adapter(self, memory, owner);

    // No stage uses two of these.
    void (*const groups[])(workspace *, arena *, const model *) = {carve_block, carve_head,
                                                                   carve_table, carve_transfer};
    int64_t start = memory->used_bytes, end = start;
    for (int i = 0; i < COUNT_OF(groups); i++) {
        memory->used_bytes = start;
        groups[i](self, memory, owner);
        end = max64(end, memory->used_bytes);
    }
    memory->used_bytes = end;
}

static void carve_host(workspace *self, arena *memory, const model *owner) {
    int64_t tokens = owner->geometry.chunk_tokens;
    int64_t step_tokens = owner->job.kind == JOB_TRAIN ? owner->job.tokens : 0;
    self->host_places = ARENA_ARRAY(memory, token_place, tokens);
    self->host_index = ARENA_ARRAY(memory, int32_t, tokens);
    self->host_rows = ARENA_ARRAY(memory, int32_t, tokens);
    for (table_kind kind = TABLE_TOKENS; kind <= TABLE_POSITIONS; kind++)
        self->looked_up[kind] = ARENA_ARRAY(
            memory, int32_t, self->in_step ? most_rows_looked_up(owner, kind) : step_tokens);
    self->host_states = ARENA_ARRAY(memory, loss_state, self->head_tokens);
    self->spans = ARENA_ARRAY(memory, attention_span, SPAN_LIMIT);
    self->held_pages = ARENA_ARRAY(memory, int64_t, SPAN_LIMIT);
    self->chunks = ARENA_ARRAY(memory, chunk, self->chunk_limit);
    self->head_groups = ARENA_ARRAY(memory, int64_t, self->chunk_limit + 1);
    self->host_transfer = take(memory, self->transfer_elements, DTYPE_F32);
}

void workspace_carve(workspace *self, const model *owner) {
    self->device_memory.used_bytes = self->host_memory.used_bytes = 0;
    carve_device(self, &self->device_memory, owner);
    carve_host(self, &self->host_memory, owner);
    if (self->in_step && owner->job.kind != JOB_ACCESS)
        exchange_carve(self, owner);
}

void workspace_upload_constants(workspace *self, const model *owner) {
    const architecture *shape = &owner->shape;
    backend *device = owner->device;
    int64_t bytes = sizeof(float);
    for (int i = 0; i < shape->rotary_count; i++)
        device->ops.upload(device, self->frequencies[i], shape->rotaries[i].frequencies,
                           bytes * 2 * shape->rotaries[i].pairs);
    if (shape->slopes)
        device->ops.upload(device, self->slopes, shape->slopes, bytes * most_heads(shape));
}

void workspace_free(model *owner) {
    workspace *self = owner->workspace;
    store_unplace(owner->store);
    for (state_kind kind = STATE_GRADIENTS; kind < STATE_KINDS; kind++)
        store_forget(owner->store, kind);
    store_unmap_workspace(owner->store, &self->device_memory);
    arena_unmap(&self->host_memory);
    buffer_free(&self->placed);
    free(self->activations);
    free(self->exchange);
    free(self);
    owner->workspace = NULL;
}
