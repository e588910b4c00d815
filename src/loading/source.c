#include "loading/source.h"

#include "formats/tensor_comparison.h"

#include <string.h>

void source_close(model_source *self) {
    for (int64_t i = 0; i < BUFFER_COUNT(&self->files, io_file *); i++)
        io_file_close(BUFFER_ITEMS(&self->files, io_file *)[i]);
    buffer_free(&self->files);
    buffer_free(&self->name);
    json_object_put(self->config);
}

bool source_is_from_hub(const model_source *self) {
    return strcmp(self->name.data, self->folder.text) != 0;
}

bool source_is_multimodal(const model_source *self) {
    const char *type = json_object_get_string(json_object_object_get(self->config, "model_type"));
    return type && !strcmp(type, "gemma3");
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

static const stored_tensor *take(weights *index, const char *name, const parameter_shape *shape,
                                 osp_error *error) {
    const stored_tensor *found =
        weights_find(index, name, shape->rows, shape->columns, shape->vector, error);
    if (found)
        weights_mark_used(index, found);
    return found;
}

bool source_bind(const model_source *self, weight_files from, const char *name, parameter *target,
                 osp_error *error) {
    const stored_tensor *found = take(from.index, name, &target->shape, error);
    if (found)
        target->source =
            tensor_in_file(source_file_of(self, from, found), found->offset, found->form.type,
                           target->shape.rows, target->shape.columns);
    return found;
}

bool source_compare(const model_source *self, weight_files from, const char *const names[2],
                    const parameter_shape *shape, int64_t memory_bytes,
                    const osp_observer *observer, bool *equal, osp_error *error) {
    const stored_tensor *one = take(from.index, names[0], shape, error);
    const stored_tensor *other = one ? take(from.index, names[1], shape, error) : NULL;
    return other && tensors_compare(self->io, (open_tensor){source_file_of(self, from, one), one},
                                    (open_tensor){source_file_of(self, from, other), other},
                                    memory_bytes, observer, equal, error);
}
