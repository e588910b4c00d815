#include "base/quantized.h"
#include "model/exchange.h"

#include <stdlib.h>

static void mark_transposed(model *self, projection which) {
    if (which.weight != NO_PARAMETER)
        self->parameters[which.weight].transposed = which.transposed;
}

bool model_open(model *self, architecture *shape, store *tiles, backend *device, osp_error *error) {
    *self = (model){.shape = *shape, .store = tiles, .device = device};
    *shape = (architecture){0};
    // With room for two factors each, so that pointers to parameters stay valid.
    self->parameters = calloc(3 * (size_t)self->shape.parameter_count, sizeof *self->parameters);
    if (!self->parameters)
        return FAIL_MEMORY(error);
    self->parameter_count = self->shape.parameter_count;
    for (int i = 0; i < self->parameter_count; i++)
        self->parameters[i].shape = self->shape.parameters[i];
    for (int i = 0; i < self->shape.block_count; i++) {
        const block *each = &self->shape.blocks[i];
        for (int j = 0; j < each->input_count; j++)
            mark_transposed(self, each->inputs[j]);
        mark_transposed(self, each->output);
    }
    return true;
}

void model_close(model *self) {
    if (self->workspace)
        workspace_free(self);
    free(self->parameters);
    architecture_free(&self->shape);
    *self = (model){0};
}

bool model_is_projection(const model *self, int index) {
    return index < self->shape.parameter_count && !self->parameters[index].shape.vector &&
           index != self->shape.head.weight && index != self->shape.embedding.tokens &&
           index != self->shape.embedding.positions;
}

static parameter *add_factor(model *self, int64_t rows, int64_t columns) {
    parameter *factor = &self->parameters[self->parameter_count++];
    factor->shape = (parameter_shape){.rows = rows, .columns = columns, .decayed = true};
    factor->is_factor = true;
    return factor;
}

void model_adapt(model *self, parameter *weight, int rank) {
    const parameter_shape *shape = &weight->shape;
    weight->down = add_factor(self, rank, weight->transposed ? shape->rows : shape->columns);
    weight->up = add_factor(self, weight->transposed ? shape->columns : shape->rows, rank);
}

bool model_quantize(model *self, dtype blocks, dtype head, osp_error *error) {
    const architecture *shape = &self->shape;
    for (int i = 0; i < shape->parameter_count; i++) {
        parameter *each = &self->parameters[i];
        bool in_block = model_is_projection(self, i) && i != shape->embedding.widen.weight &&
                        i != shape->head.narrow.weight;
        if (!in_block && i != shape->head.weight)
            continue;
        int64_t inputs = each->transposed ? each->shape.rows : each->shape.columns;
        if (inputs > QUANTIZED_MOST_COLUMNS)
            return FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "%s has %lld inputs, and a quantized weight can have %d", each->shape.name,
                        (long long)inputs, QUANTIZED_MOST_COLUMNS);
        dtype type = in_block ? blocks : head;
        each->quantized = tensor_in_file(
            NULL, 0, type, round_up(parameter_outputs(each), QUANTIZED_PANEL), inputs);
        each->quantized.stride_bytes = quantized_matrix(NULL, type, 0, inputs).stride_bytes;
    }
    return true;
}

// Vectors and factors are too small for 16 bits to save anything.
bool model_splits_master(const model *self, const parameter *which) {
    return self->split_masters && which->trainable && !which->shape.vector && !which->is_factor;
}

// Gathering a vector would cost more than keeping it.
bool model_shards(const model *self, const parameter *which) {
    return self->shards_state && which->trainable && !which->shape.vector;
}

tensor new_state(model *self, const parameter *owner, state_kind kind, dtype type,
                 int64_t columns) {
    const parameter_shape *shape = &owner->shape;
    if (!model_shards(self, owner))
        return store_new_tensor(self->store, kind, type, shape->rows, columns);
    return store_new_shard(self->store, kind, type, shape->rows, columns,
                           shared_tile_rows(self, shape->rows, shape->columns),
                           comm_rank(self->comm), comm_ranks(self->comm));
}

int model_moment_tensors(const model *self, const parameter *which) {
    bool small = which->shape.vector || which->is_factor || which->shape.columns < PACKED_BLOCK;
    return self->packs_moments && !small ? 1 : 2;
}

void model_make_room(model *self, parameter *target, bool moments) {
    int64_t columns = target->shape.columns;
    int count = model_moment_tensors(self, target);
    for (int i = 0; i < count && moments && !target->moments[i].rows; i++)
        target->moments[i] =
            new_state(self, target, STATE_MOMENTS, count == 1 ? DTYPE_BF16 : DTYPE_F32,
                      round_up(columns, count == 1 ? PACKED_BLOCK : 1));
    if (target->weight.rows)
        return;
    bool split = model_splits_master(self, target);
    target->weight =
        new_state(self, target, STATE_WEIGHTS, split ? self->split_type : DTYPE_F32, columns);
    if (split)
        target->rest = new_state(self, target, STATE_MASTER, rest_type(self), columns);
}

void model_forget_moments(model *self) {
    store_forget(self->store, STATE_MOMENTS);
    for (int i = 0; i < self->parameter_count; i++) {
        parameter *each = &self->parameters[i];
        each->moments[0] = each->moments[1] = (tensor){0};
        each->has_moments = false;
    }
}
