#include "model/builder.h"

#include "model/blocks/block.h"

#include <stdlib.h>

static int parameter_count(const builder *self) {
    return (int)BUFFER_COUNT(&self->parameters, parameter_shape);
}

int add_parameter(builder *self, const char *name, parameter_shape shape) {
    if (!name)
        return NO_PARAMETER;
    snprintf(shape.name, sizeof shape.name, "%s%s", self->prefix, name);
    buffer_append(&self->parameters, &shape, sizeof shape);
    return parameter_count(self) - 1;
}

// Trainer exempts biases and norms from decay, and those are all the vectors that modules have.
static int add_to_module(builder *self, const char *module, const char *part,
                         parameter_shape shape) {
    char name[PARAMETER_NAME_BYTES - sizeof self->prefix];
    snprintf(name, sizeof name, "%s.%s", module ? module : "", part);
    shape.decayed = !shape.vector;
    return add_parameter(self, module ? name : NULL, shape);
}

static int add_vector(builder *self, const char *module, const char *part, int64_t columns) {
    return add_to_module(self, module, part,
                         (parameter_shape){.rows = 1, .columns = columns, .vector = true});
}

int add_matrix(builder *self, const char *module, int64_t rows, int64_t columns) {
    return add_to_module(self, module, "weight",
                         (parameter_shape){.rows = rows, .columns = columns});
}

projection add_projection(builder *self, const char *module, int64_t inputs, int64_t outputs,
                          bool biased) {
    const parameter_shape shape = {.rows = self->transposed ? inputs : outputs,
                                   .columns = self->transposed ? outputs : inputs,
                                   .transposed = self->transposed};
    const int weight = add_to_module(self, module, "weight", shape);
    return (projection){weight, add_vector(self, biased ? module : NULL, "bias", outputs)};
}

int split_parameter(builder *self, int runs, int64_t leading_outputs) {
    parameter_shape *second = buffer_extend(&self->parameters, sizeof *second);
    if (!second)
        return NO_PARAMETER;
    parameter_shape *first = second - 1;
    const int64_t all = first->transposed ? first->columns : first->rows / runs;
    first->stored = (stored_form){.runs = runs, .all_outputs = (int)all};
    *second = *first;
    if (first->transposed)
        first->columns = leading_outputs, second->columns -= first->columns;
    else
        first->rows = runs * leading_outputs, second->rows -= first->rows;
    first->stored.leads = first->bare = true;
    second->stored.first_output = (int)leading_outputs;
    return parameter_count(self) - 1;
}

void keep_exact(builder *self, projection which) {
    if (!self->parameters.failed)
        BUFFER_ITEMS(&self->parameters, parameter_shape)[which.weight].exact = true;
}

void keep_constant(builder *self, int index) {
    if (!self->parameters.failed)
        BUFFER_ITEMS(&self->parameters, parameter_shape)[index].constant = true;
}

normalizer add_norm(builder *self, const char *module, int64_t width) {
    const int weight = add_vector(self, module, "weight", width);
    const char *biased = self->shape->norm.centered ? module : NULL;
    return (normalizer){weight, add_vector(self, biased, "bias", width)};
}

int64_t add_constants(builder *self, const float *values, int64_t count) {
    while (self->constants.size % CACHE_LINE_BYTES && !self->constants.failed)
        BUFFER_PUSH(&self->constants, float, 0);
    const int64_t first = BUFFER_COUNT(&self->constants, float);
    buffer_append(&self->constants, values, (size_t)count * sizeof *values);
    return first;
}

void add_block(builder *self, const block_kind *kind, const void *design, residual_names around,
               float dropout) {
    block *added = calloc(1, kind->bytes);
    if (added)
        BUFFER_PUSH(&self->blocks, block *, added);
    if (!added || self->blocks.failed) {
        self->blocks.failed = true;
        free(added);
        return;
    }
    const int64_t width = self->shape->width;
    added->kind = kind;
    added->dropout = dropout;
    added->skipless = around.skipless;
    added->branch_scale = self->branch_scale != 0 ? self->branch_scale : 1;
    added->first_parameter = parameter_count(self);
    added->input_norm = add_norm(self, around.input_norm, width);
    kind->declare(added, self, design);
    added->branch_norm = add_norm(self, around.branch_norm, width);
    added->sum_norm = add_norm(self, around.sum_norm, width);
    added->sum_scale =
        add_parameter(self, around.sum_scale,
                      (parameter_shape){.rows = 1, .columns = 1, .vector = true, .constant = true});
    added->end_parameter = parameter_count(self);
    for (int i = added->first_parameter; i < added->end_parameter; i++)
        if (!BUFFER_ITEMS(&self->parameters, parameter_shape)[i].vector)
            added->last_weight = i;
}

bool builder_finish(builder *self, osp_error *error) {
    architecture *shape = self->shape;
    shape->parameters = BUFFER_ITEMS(&self->parameters, parameter_shape);
    shape->parameter_count = parameter_count(self);
    shape->blocks = BUFFER_ITEMS(&self->blocks, block *);
    shape->block_count = (int)BUFFER_COUNT(&self->blocks, block *);
    shape->constants = BUFFER_ITEMS(&self->constants, float);
    shape->constant_count = BUFFER_COUNT(&self->constants, float);
    return buffer_check(&self->parameters, error) && buffer_check(&self->blocks, error) &&
           buffer_check(&self->constants, error);
}

void architecture_free(architecture *self) {
    for (int i = 0; i < self->block_count; i++)
        free(self->blocks[i]);
    free(self->blocks);
    free(self->parameters);
    free(self->constants);
    *self = (architecture){0};
}
