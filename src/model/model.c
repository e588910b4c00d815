#include "model/model.h"

#include "base/path.h"
#include "base/quantized.h"

#include <assert.h>
#include <stdlib.h>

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
    return true;
}

void model_close(model *self) {
    assert(!self->workspace);
    free(self->parameters);
    architecture_free(&self->shape);
    *self = (model){0};
}

bool model_is_projection(const model *self, int index) {
    return index < self->shape.parameter_count && !self->parameters[index].shape.vector &&
           !self->parameters[index].shape.bare && !self->parameters[index].shape.experts &&
           index != self->shape.head.weight && index != self->shape.embedding.tokens &&
           index != self->shape.embedding.positions && index != self->shape.embedding.layer_inputs;
}

bool model_is_routed(const model *self, int index) {
    const parameter_shape *shape = &self->parameters[index].shape;
    return shape->leading
               ? shape->experts
               : shape->bare && shape->rows == self->shape.experts &&
                     shape->columns == self->shape.width && path_has_suffix(shape->name, ".weight");
}

bool model_is_block_weight(const model *self, int index) {
    const architecture *shape = &self->shape;
    return index >= shape->blocks[0]->first_parameter &&
           index < shape->blocks[shape->block_count - 1]->end_parameter &&
           !shape->parameters[index].vector && !shape->parameters[index].bare &&
           !shape->parameters[index].exact;
}

const parameter *model_main_weight(const model *self) {
    const parameter *largest = NULL;
    for (int i = 0; i < self->shape.parameter_count; i++) {
        const parameter *each = &self->parameters[i];
        if (model_is_block_weight(self, i) &&
            (!largest ||
             each->shape.rows * each->shape.columns > largest->shape.rows * largest->shape.columns))
            largest = each;
    }
    return largest;
}

static parameter *add_factor(model *self, int experts, int64_t inputs, int64_t outputs,
                             bool transposed) {
    parameter *factor = &self->parameters[self->parameter_count++];
    factor->shape = (parameter_shape){.rows = max64(experts, 1) * (transposed ? inputs : outputs),
                                      .columns = transposed ? outputs : inputs,
                                      .decayed = true,
                                      .transposed = transposed,
                                      .experts = experts,
                                      .expert_sections = experts ? 1 : 0};
    factor->is_factor = true;
    return factor;
}

void model_adapt(model *self, parameter *weight, int rank, float scale) {
    const int experts = weight->shape.experts;
    const stored_form *stored = &weight->shape.stored;
    const int64_t outputs =
        stored->runs ? (int64_t)stored->runs * stored->all_outputs : parameter_outputs(weight);
    weight->down = add_factor(self, experts, parameter_inputs(weight), rank, false);
    weight->up = add_factor(self, experts, rank, outputs, experts);
    weight->down->shape.stored.inputs = stored->inputs;
    weight->up->shape.stored.outputs = stored->outputs;
    weight->down->shape.constant = weight->up->shape.constant = weight->shape.constant;
    weight->lora_scale = scale;
}

// To quantize a quantized weight again loses more, which has to gain a tenth of its bytes.
static bool is_worth_quantizing(const parameter *self, dtype type) {
    return !dtype_is_quantized(self->source.type) ||
           10 * dtype_row_bytes(type, self->source.columns) < 9 * self->source.stride_bytes;
}

bool model_quantize(model *self, dtype blocks, dtype head, osp_error *error) {
    for (int i = 0; i < self->shape.parameter_count; i++) {
        parameter *each = &self->parameters[i];
        const dtype type = i == self->shape.head.weight ? head : blocks;
        if ((!model_is_block_weight(self, i) && i != self->shape.head.weight) ||
            !is_worth_quantizing(each, type))
            continue;
        int64_t inputs = parameter_inputs(each);
        if (inputs > QUANTIZED_MOST_COLUMNS)
            return FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "%s has %lld inputs, and a quantized weight can have %d", each->shape.name,
                        (long long)inputs, QUANTIZED_MOST_COLUMNS);
        int64_t section_rows = round_up(parameter_section_outputs(each), QUANTIZED_PANEL);
        int64_t sections = max64((int64_t)each->shape.experts * each->shape.expert_sections, 1);
        each->quantized = tensor_in_file(NULL, 0, type, sections * section_rows, inputs);
        each->quantized.section_rows = each->shape.experts ? section_rows : 0;
    }
    return true;
}
