#include "loading/scaled.h"

#include <inttypes.h>

static stored_name with_ending(const char *name, const char *ending) {
    stored_name result;
    snprintf(result.text, sizeof result.text, "%.175s%s", name, ending);
    return result;
}

static const char *path_of(weight_files from, const stored_tensor *stored) {
    return weights_file_path(from.index, stored->file);
}

// For a stack of so many matrices. They have no homes yet.
static stored_scales *new_scales(model_source *self, const stored_scales *blocks, int64_t matrices,
                                 osp_error *error) {
    stored_scales *scales = source_new_table(
        self, (int64_t)sizeof *blocks + matrices * (int64_t)sizeof(file_place), error);
    if (scales)
        *scales = *blocks;
    return scales;
}

// The scales of so many matrices, which follow each other in one tensor.
static void set_homes(file_place *homes, int64_t matrices, file_place first, int64_t bytes) {
    for (int64_t i = 0; i < matrices; i++)
        homes[i] = (file_place){first.file, first.offset + i * (bytes / matrices), first.type};
}

// ---- MXFP4

static bool may_be_mxfp4(const quantization_config *config, const parameter_shape *shape) {
    return config->type == DTYPE_MXFP4 && shape->experts && shape->transposed;
}

static bool set_mxfp4(model_source *self, parameter *bank, file_place codes, file_place exponents,
                      osp_error *error) {
    codes.type = DTYPE_MXFP4;
    parameter_set_home(bank, codes, true);
    stored_scales *scales = new_scales(
        self, &(stored_scales){1, dtypes[DTYPE_MXFP4].scales.columns, bank->source.rows}, 1, error);
    if (scales)
        scales->homes[0] = exponents;
    return (bank->source.scales = scales);
}

static bool bind_mxfp4(model_source *self, weight_files from, parameter *bank, osp_error *error) {
    const dtype_entry *type = &dtypes[DTYPE_MXFP4];
    const int64_t experts = bank->shape.experts, rows = experts * parameter_outputs(bank);
    const int64_t blocks = parameter_inputs(bank) / type->block_columns;
    const stored_name names[] = {with_ending(bank->shape.name, "_blocks"),
                                 with_ending(bank->shape.name, "_scales")};
    if (parameter_inputs(bank) % type->block_columns)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s: config.json gives %s %" PRId64 " inputs, which are no whole blocks of %d",
                    self->folder.text, names[0].text, parameter_inputs(bank), type->block_columns);
    const stored_tensor *scales = source_take(
        from, (tensor_form){names[1].text, DTYPE_U8, 3, rows, blocks, .leading = experts}, error);
    const stored_tensor *codes =
        scales ? source_take(from,
                             (tensor_form){names[0].text, DTYPE_U8, 4, rows * blocks,
                                           .columns = type->block_bytes},
                             error)
               : NULL;
    return codes && set_mxfp4(self, bank, source_place_of(self, from, codes),
                              source_place_of(self, from, scales), error);
}

// ---- FP8

static bool is_fp8(const quantization_config *config, const stored_tensor *stored) {
    return config->type == DTYPE_FP8 && stored && stored->form.type == DTYPE_FP8;
}

// Of any shape. Exponents alone may be stored as plain bytes.
static const stored_tensor *take_scales(weight_files from, const char *name, osp_error *error) {
    const stored_tensor *found = weights_first(from.index, name);
    tensor_form form = found ? found->form : (tensor_form){0};
    form.name = name;
    if (form.type != DTYPE_E8M0 && form.type != DTYPE_U8)
        form.type = DTYPE_UNKNOWN;
    return source_take(from, form, error);
}

// The side of a block, where `count` of them cover `size`; or 0. The last may be cut short only if
// the config gives the side, and otherwise the count tells it, as in transformers.
static int64_t block_side(int64_t size, int64_t count, int64_t configured) {
    if (configured && count > 1 && divide_up(size, configured) == count)
        return configured;
    return count > 0 && size % count == 0 ? size / count : 0;
}

static bool find_blocks(const quantization_config *config, weight_files from,
                        const tensor_form *codes, const stored_tensor *scales,
                        stored_scales *blocks, osp_error *error) {
    const tensor_form *grid = &scales->form;
    const int64_t count = grid->rows * grid->columns;
    const int64_t matrices = count == 1 ? 1 : max64(codes->leading, 1),
                  rows = codes->rows / matrices;
    if (count == matrices)
        *blocks = (stored_scales){rows, codes->columns, rows};
    else if (grid->dimensions == codes->dimensions && grid->leading == codes->leading)
        *blocks =
            (stored_scales){block_side(rows, grid->rows / matrices, config->block_rows),
                            block_side(codes->columns, grid->columns, config->block_columns), rows};
    else
        *blocks = (stored_scales){0};
    if (!blocks->block_rows || !blocks->block_columns)
        return FAIL(error, OSP_ERROR_INPUT, "%s: the shape of %s does not fit that of its weight",
                    path_of(from, scales), grid->name);
    const int unit = dtypes[DTYPE_FP8].scales.columns;
    return blocks->block_columns == codes->columns || blocks->block_columns % unit == 0 ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s: %s is for blocks that are %" PRId64
                " wide, and Overspill reads multiples of %d; use the original model, or a GGUF "
                "file of it",
                path_of(from, scales), grid->name, blocks->block_columns, unit);
}

// For codes that are one tensor, or the first of so many.
static stored_scales *begin_scales(model_source *self, const quantization_config *config,
                                   weight_files from, const tensor_form *codes,
                                   const stored_tensor *stored, int64_t tensors, osp_error *error) {
    stored_scales blocks;
    if (!stored || !find_blocks(config, from, codes, stored, &blocks, error))
        return NULL;
    const int64_t matrices = codes->rows / blocks.matrix_rows;
    stored_scales *scales = new_scales(self, &blocks, tensors * matrices, error);
    if (scales)
        set_homes(scales->homes, matrices, source_place_of(self, from, stored),
                  tensor_bytes(&stored->form));
    return scales;
}

// Each further tensor of a parameter has scales like those of its first.
static bool add_scales(model_source *self, weight_files from, const parameter_shape *shape,
                       int64_t index, const tensor_form *first, stored_scales *scales,
                       osp_error *error) {
    stored_name name;
    const tensor_form codes = source_tensor_form(self, shape, index, &name);
    tensor_form form = *first;
    name = with_ending(name.text, "_scale_inv");
    form.name = name.text;
    form.rows = divide_up(codes.rows, scales->block_rows);
    const stored_tensor *stored = source_take(from, form, error);
    if (stored)
        scales->homes[index] = source_place_of(self, from, stored);
    return stored;
}

static bool bind_fp8_scales(model_source *self, const quantization_config *config,
                            weight_files from, parameter *target, osp_error *error) {
    const parameter_shape *shape = &target->shape;
    const stored_name of_table = with_ending(shape->name, "_scale");
    stored_name name;
    tensor_form codes = source_tensor_form(self, shape, 0, &name);
    int64_t tensors = source_tensor_count(self, shape);
    name = with_ending(name.text, "_scale_inv");
    if (!weights_has(from.index, name.text) && weights_has(from.index, of_table.text))
        name = of_table, codes = parameter_form(shape, shape->name), tensors = 1;
    const stored_tensor *first = take_scales(from, name.text, error);
    stored_scales *scales = begin_scales(self, config, from, &codes, first, tensors, error);
    for (int64_t i = 1; scales && i < tensors; i++)
        if (!add_scales(self, from, shape, i, &first->form, scales, error))
            return false;
    return (target->source.scales = scales);
}

// ---- Either

bool scaled_bind(model_source *self, const quantization_config *config, weight_files from,
                 parameter *target, osp_error *error) {
    stored_name name;
    source_tensor_form(self, &target->shape, 0, &name);
    const stored_tensor *first = weights_first(from.index, name.text);
    if (!first && may_be_mxfp4(config, &target->shape))
        return bind_mxfp4(self, from, target, error);
    // A weight that has scales has to be quantized, or they would be dropped.
    if (is_fp8(config, first) ||
        (config->type == DTYPE_FP8 &&
         weights_has(from.index, with_ending(name.text, "_scale_inv").text)))
        return source_bind_typed(self, from, DTYPE_FP8, target, error) &&
               bind_fp8_scales(self, config, from, target, error);
    return source_bind_stored(self, from, target, error);
}

bool scaled_find_scales(model_source *self, const quantization_config *config, weight_files from,
                        const stored_tensor *codes, const stored_scales **found, osp_error *error) {
    const stored_name name = with_ending(codes->form.name, "_scale_inv");
    *found = NULL;
    if (!is_fp8(config, codes) || !tensor_bytes(&codes->form) ||
        tensor_needs_layout(&codes->form) || !weights_has(from.index, name.text))
        return true;
    return (*found = begin_scales(self, config, from, &codes->form,
                                  take_scales(from, name.text, error), 1, error));
}

bool scaled_is_scale(const quantization_config *config, const char *name) {
    return config->type == DTYPE_FP8 &&
           (path_has_suffix(name, "_scale_inv") || path_has_suffix(name, "activation_scale") ||
            path_has_suffix(name, ".input_scale"));
}

bool scaled_assume(model_source *self, const quantization_config *config, parameter *target,
                   osp_error *error) {
    if (may_be_mxfp4(config, &target->shape))
        return set_mxfp4(self, target, (file_place){0}, (file_place){.type = DTYPE_U8}, error);
    if (config->type != DTYPE_FP8)
        return true;
    const int unit = dtypes[DTYPE_FP8].scales.columns;
    parameter_set_source(target, NULL, 0, DTYPE_FP8);
    return (target->source.scales =
                new_scales(self, &(stored_scales){unit, unit, target->shape.rows}, 1, error));
}
