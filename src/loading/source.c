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

bool source_locate(model_source *self, const osp_observer *observer, osp_error *error) {
    return hub_resolve(self->name.data, HUB_WITHOUT_WEIGHTS, observer, &self->folder, error) &&
           (path_is_folder(self->folder.text) || open_gguf(self, self->folder.text, error));
}

bool source_fetch_weights(model_source *self, const osp_observer *observer, osp_error *error) {
    path_text found = self->folder;
    if (!self->gguf)
        return hub_add_weights(self->name.data, observer, &found, error);
    return !gguf_is_header(self->gguf) ||
           (hub_add_weights(self->name.data, observer, &found, error) &&
            open_gguf(self, found.text, error) &&
            (!gguf_is_header(self->gguf) ||
             FAIL(error, OSP_ERROR_INPUT, "%s is only a header; name the model by its hub name",
                  found.text)));
}

void source_close(model_source *self) {
    gguf_close(self->gguf);
    for (int64_t i = 0; i < BUFFER_COUNT(&self->files, io_file *); i++)
        io_file_close(BUFFER_ITEMS(&self->files, io_file *)[i]);
    for (int64_t i = 0; i < BUFFER_COUNT(&self->section_tables, file_place *); i++)
        free(BUFFER_ITEMS(&self->section_tables, file_place *)[i]);
    buffer_free(&self->section_tables);
    kept_free(&self->kept);
    buffer_free(&self->files);
    buffer_free(&self->name);
    json_object_put(self->config);
}

bool source_is_from_hub(const model_source *self) {
    return strcmp(self->name.data, self->folder.text) != 0;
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

tensor_form parameter_form(const parameter_shape *shape, const char *name) {
    if (shape->taps) {
        const int64_t channels = shape->columns / shape->taps;
        return (tensor_form){name, DTYPE_UNKNOWN, 3, channels, shape->taps, .leading = channels};
    }
    return (tensor_form){name,        DTYPE_UNKNOWN,  shape->vector ? 1 : shape->leading ? 3 : 2,
                         shape->rows, shape->columns, .leading = shape->leading};
}

void parameter_set_source(parameter *self, io_file *file, int64_t offset, dtype type) {
    self->source = tensor_in_file(file, offset, type, self->shape.rows, self->shape.columns);
    self->source.section_rows = shape_section_rows(&self->shape);
}

static const stored_tensor *take(weights *index, tensor_form form, osp_error *error) {
    const stored_tensor *found = weights_find_form(index, &form, error);
    if (found)
        weights_mark_used(index, found);
    return found;
}

bool source_bind(const model_source *self, weight_files from, const char *name, parameter *target,
                 osp_error *error) {
    const stored_tensor *found = take(from.index, parameter_form(&target->shape, name), error);
    if (found)
        parameter_set_source(target, source_file_of(self, from, found), found->offset,
                             found->form.type);
    return found;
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

bool source_bind_stored(model_source *self, weight_files from, parameter *target,
                        osp_error *error) {
    const parameter_shape *shape = &target->shape;
    if (!is_split(self, shape))
        return source_bind(self, from, stored_name_of(self->naming, shape->name).text, target,
                           error);
    const int64_t count = source_tensor_count(self, shape);
    file_place *sections = calloc((size_t)count, sizeof *sections);
    BUFFER_PUSH(&self->section_tables, file_place *, sections);
    if (!sections || self->section_tables.failed) {
        free(sections);
        return FAIL_MEMORY(error);
    }
    self->index_bytes += count * (int64_t)sizeof *sections;
    self->split_tensors += count;
    dtype type = DTYPE_UNKNOWN; // and then that of the first
    for (int64_t i = 0; i < count; i++) {
        stored_name name;
        tensor_form form = source_tensor_form(self, shape, i, &name);
        form.type = type;
        const stored_tensor *found = take(from.index, form, error);
        if (!found)
            return false;
        sections[i] = (file_place){source_file_of(self, from, found), found->offset};
        type = found->form.type;
    }
    parameter_set_source(target, sections->file, sections->offset, type);
    target->source.sections = sections;
    return true;
}

bool source_compare(const model_source *self, weight_files from, const char *const names[2],
                    const parameter_shape *shape, int64_t memory_bytes,
                    const osp_observer *observer, bool *equal, osp_error *error) {
    const stored_tensor *one = take(from.index, parameter_form(shape, names[0]), error);
    const stored_tensor *other =
        one ? take(from.index, parameter_form(shape, names[1]), error) : NULL;
    return other && tensors_compare(self->io, (open_tensor){source_file_of(self, from, one), one},
                                    (open_tensor){source_file_of(self, from, other), other},
                                    memory_bytes, observer, equal, error);
}
