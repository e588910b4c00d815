#include "loading/source.h"

#include "formats/hub.h"
#include "formats/tensor_comparison.h"

#include <stdlib.h>
#include <string.h>

static bool open_gguf(model_source *self, const char *path, osp_error *error) {
    gguf_file *file = gguf_open(path, error);
    if (!file)
        return false;
    self->index_bytes += gguf_memory_bytes(file) - (self->gguf ? gguf_memory_bytes(self->gguf) : 0);
    gguf_close(self->gguf);
    self->gguf = file;
    self->folder = path_format("%s", gguf_path(file));
    return true;
}

bool source_locate(model_source *self, const char *name, const osp_observer *observer,
                   osp_error *error) {
    buffer_truncate(&self->name, 0);
    buffer_append_text(&self->name, name);
    if (!buffer_check(&self->name, error) ||
        !hub_resolve(self->name.data, HUB_WITHOUT_WEIGHTS, observer, &self->folder, error))
        return false;
    self->from_hub = *hub_pinned_name(self->name.data, self->folder.text).text;
    return path_is_folder(self->folder.text) || open_gguf(self, self->folder.text, error);
}

bool source_fetch_gguf(model_source *self, const osp_observer *observer, osp_error *error) {
    path_text found = self->folder;
    return hub_add_weights(self->name.data, observer, &found, error) &&
           open_gguf(self, found.text, error) &&
           (!gguf_is_header(self->gguf) ||
            FAIL(error, OSP_ERROR_INPUT, "%s is only a header; name the model by its hub name",
                 found.text));
}

void source_close(model_source *self) {
    gguf_close(self->gguf);
    for (int64_t i = 0; i < BUFFER_COUNT(&self->files, io_file *); i++)
        io_file_close(BUFFER_ITEMS(&self->files, io_file *)[i]);
    for (int64_t i = 0; i < BUFFER_COUNT(&self->tables, void *); i++)
        free(BUFFER_ITEMS(&self->tables, void *)[i]);
    buffer_free(&self->tables);
    kept_free(&self->kept);
    buffer_free(&self->files);
    buffer_free(&self->name);
    json_object_put(self->config);
}

bool source_open_files(model_source *self, weights *index, weight_files *opened, osp_error *error) {
    *opened = (weight_files){index, BUFFER_COUNT(&self->files, io_file *)};
    self->index_bytes += weights_memory_bytes(index);
    for (int i = 0; i < weights_file_count(index); i++) {
        const char *path = weights_file_path(index, i);
        io_file *file = io_file_open(self->io, path, error);
        if (!file)
            return false;
        BUFFER_PUSH(&self->files, io_file *, file);
        if (!buffer_check(&self->files, error)) {
            io_file_close(file);
            return false;
        }
        const struct stat *listed = weights_file_status(index, i);
        if (!io_file_check_version(file, listed, error))
            return false;
        if (listed->st_size > self->largest_file_bytes) {
            self->largest_file = path_format("%s", path);
            self->largest_file_bytes = listed->st_size;
        }
    }
    return true;
}

bool source_check_unchanged(const model_source *self, osp_error *error) {
    for (int64_t i = 0; i < BUFFER_COUNT(&self->files, io_file *); i++)
        if (!io_file_check_unchanged(BUFFER_ITEMS(&self->files, io_file *)[i], error))
            return false;
    return true;
}

io_file *source_file_of(const model_source *self, weight_files from, const stored_tensor *stored) {
    return BUFFER_ITEMS(&self->files, io_file *)[from.first_file + stored->file];
}

file_place source_place_of(const model_source *self, weight_files from,
                           const stored_tensor *stored) {
    return (file_place){source_file_of(self, from, stored), stored->offset, stored->form.type};
}

tensor_form parameter_form(const parameter_shape *shape, const char *name) {
    if (shape->taps) {
        const int64_t channels = shape->columns / shape->taps;
        return (tensor_form){name, DTYPE_UNKNOWN, 3, channels, shape->taps, .leading = channels};
    }
    return (tensor_form){name,        DTYPE_UNKNOWN,  shape->vector ? 1 : shape->leading ? 3 : 2,
                         shape->rows, shape->columns, .leading = shape->leading};
}

void parameter_set_home(parameter *self, file_place home, bool turned) {
    const parameter_shape *shape = &self->shape;
    const int64_t rows = turned ? max64(shape->experts, 1) * shape->columns : shape->rows;
    self->source = tensor_in_file(home.file, home.offset, home.type, rows,
                                  turned ? parameter_rows(self) : shape->columns);
    self->source.section_rows =
        turned && shape->experts ? parameter_section_outputs(self) : shape_section_rows(shape);
    self->source.turned = turned;
}

void parameter_set_source(parameter *self, io_file *file, int64_t offset, dtype type) {
    parameter_set_home(self, (file_place){file, offset, type}, false);
}

void parameter_set_sections(parameter *self, const file_place *sections, bool turned) {
    tensor *source = &self->source;
    parameter_set_home(self, sections[0], turned);
    source->sections = sections;
    for (int64_t i = 1; i < tensor_sections(source); i++) {
        const int64_t stride_bytes = dtype_row_bytes(sections[i].type, source->columns);
        source->mixed |= sections[i].type != sections[0].type;
        if (stride_bytes > source->stride_bytes)
            source->type = sections[i].type, source->stride_bytes = stride_bytes;
    }
}

void *source_new_table(model_source *self, int64_t bytes, osp_error *error) {
    void *table = calloc(1, (size_t)bytes);
    BUFFER_PUSH(&self->tables, void *, table);
    if (!table || self->tables.failed) {
        free(table);
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->index_bytes += bytes;
    return table;
}

file_place *source_new_sections(model_source *self, const parameter_shape *shape,
                                osp_error *error) {
    const int64_t rows = shape_section_rows(shape), count = rows ? divide_up(shape->rows, rows) : 1;
    return source_new_table(self, count * (int64_t)sizeof(file_place), error);
}

// Ops other than products and looking rows up take only plain numbers.
static bool check_type(const char *path, const parameter *self, osp_error *error) {
    const bool is_plain =
        self->shape.vector || self->shape.taps || path_has_suffix(self->shape.name, "_bias");
    return !is_plain || !tensor_is_coded(&self->source) ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s: %s is stored as %s, but only a matrix of weights can be quantized", path,
                self->shape.name, dtype_name(self->source.type));
}

// GGUF's blocks ask for speed, which f32 would give up. Beside other quantized types, transformers
// computes in that of the rest of the model.
bool source_settle_types(model_source *self, const model *whole, osp_error *error) {
    const dtype of_tokens = whole->parameters[whole->shape.embedding.tokens].source.type;
    self->stored_type = model_main_weight(whole)->source.type;
    if (!dtype_is_compute_type(self->stored_type))
        self->stored_type = dtype_is_compute_type(of_tokens) ? of_tokens : whole->shape.config_type;
    for (int i = 0; i < whole->shape.parameter_count; i++) {
        const tensor *source = &whole->parameters[i].source;
        if (!check_type(self->folder.text, &whole->parameters[i], error))
            return false;
        for (int64_t j = 0; tensor_is_coded(source) && j < tensor_sections(source); j++)
            if (dtype_is_gguf_block(tensor_section_home(source, j).type))
                self->stored_type = DTYPE_BF16;
    }
    return true;
}

const stored_tensor *source_take(weight_files from, tensor_form form, osp_error *error) {
    const stored_tensor *found = weights_find_form(from.index, &form, error);
    if (found)
        weights_mark_used(from.index, found);
    return found;
}

static bool bind_whole(const model_source *self, weight_files from, const char *name, dtype type,
                       parameter *target, osp_error *error) {
    tensor_form form = parameter_form(&target->shape, name);
    form.type = type;
    const stored_tensor *found = source_take(from, form, error);
    if (found)
        parameter_set_home(target, source_place_of(self, from, found), false);
    return found;
}

bool source_bind(const model_source *self, weight_files from, const char *name, parameter *target,
                 osp_error *error) {
    return bind_whole(self, from, name, DTYPE_UNKNOWN, target, error);
}

static bool is_split(const model_source *self, const parameter_shape *shape) {
    return shape->part_rows || (shape->experts && stored_naming_splits(self->naming));
}

int64_t source_tensor_count(const model_source *self, const parameter_shape *shape) {
    return is_split(self, shape) ? divide_up(shape->rows, shape_section_rows(shape)) : 1;
}

tensor_form source_tensor_form(const model_source *self, const parameter_shape *shape,
                               int64_t index, stored_name *name) {
    if (!is_split(self, shape)) {
        *name = stored_name_of(self->naming, shape->name);
        return parameter_form(shape, name->text);
    }
    const int64_t rows = shape_section_rows(shape);
    *name = shape->part_rows ? stored_part_name(shape->name, index)
                             : stored_section_name(self->naming, shape->name, index);
    return (tensor_form){name->text, DTYPE_UNKNOWN, 2, min64(rows, shape->rows - index * rows),
                         .columns = shape->columns};
}

stored_name source_exported_name(const model_source *self, const char *name) {
    const bool is_head = !strncmp(name, "lm_head.", 8);
    const bool moved = *self->text_stem.text && !strncmp(name, "model.", 6);
    stored_name result;
    snprintf(result.text, sizeof result.text, "%.63s%.128s",
             is_head ? self->head_stem.text
             : moved ? self->text_stem.text
                     : "",
             moved ? name + 6 : name);
    return result;
}

bool source_bind_typed(model_source *self, weight_files from, dtype type, parameter *target,
                       osp_error *error) {
    const parameter_shape *shape = &target->shape;
    if (!is_split(self, shape))
        return bind_whole(self, from, stored_name_of(self->naming, shape->name).text, type, target,
                          error);
    const int64_t count = source_tensor_count(self, shape);
    file_place *sections = source_new_sections(self, shape, error);
    if (!sections)
        return false;
    self->split_tensors += count;
    for (int64_t i = 0; i < count; i++) {
        stored_name name;
        tensor_form form = source_tensor_form(self, shape, i, &name);
        form.type = type;
        const stored_tensor *found = source_take(from, form, error);
        if (!found)
            return false;
        type = found->form.type; // which the others must have too
        sections[i] = source_place_of(self, from, found);
    }
    parameter_set_sections(target, sections, false);
    return true;
}

bool source_bind_stored(model_source *self, weight_files from, parameter *target,
                        osp_error *error) {
    return source_bind_typed(self, from, DTYPE_UNKNOWN, target, error);
}

bool source_compare(const model_source *self, weight_files from, const char *const names[2],
                    const parameter_shape *shape, int64_t memory_bytes,
                    const osp_observer *observer, bool *equal, osp_error *error) {
    const stored_tensor *one = source_take(from, parameter_form(shape, names[0]), error);
    const stored_tensor *other =
        one ? source_take(from, parameter_form(shape, names[1]), error) : NULL;
    return other && tensors_compare(self->io, (open_tensor){source_file_of(self, from, one), one},
                                    (open_tensor){source_file_of(self, from, other), other},
                                    memory_bytes, observer, equal, error);
}
