// Tying each parameter to its place in a weight file.
#include "base/sizes.h"
#include "engine/engine.h"
#include "formats/hub.h"
#include "formats/model_folder.h"
#include "formats/tensor_comparison.h"
#include "formats/weights.h"

bool engine_is_from_hub(const osp_engine *self) {
    return strcmp(self->name.data, self->folder.text) != 0;
}

bool engine_is_multimodal(const osp_engine *self) {
    const char *type = json_object_get_string(json_object_object_get(self->config, "model_type"));
    return type && !strcmp(type, "gemma3");
}

bool engine_is_tied(const osp_engine *self) {
    return self->model.shape.head.weight == self->model.shape.embedding.tokens;
}

bool engine_open_files(osp_engine *self, weights *index, weight_files *opened, osp_error *error) {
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

static io_file *file_of(const osp_engine *self, weight_files from, const stored_tensor *stored) {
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

bool engine_bind(osp_engine *self, weight_files from, const char *name, parameter *target,
                 osp_error *error) {
    const stored_tensor *found = take(from.index, name, &target->shape, error);
    if (found)
        target->source = tensor_in_file(file_of(self, from, found), found->offset, found->form.type,
                                        target->shape.rows, target->shape.columns);
    return found;
}

// ---- Where the files know better than the config

bool engine_reshape(osp_engine *self, json_object *section, const char *key, json_object *value,
                    osp_error *error) {
    if (!value || !json_put(section, key, value))
        return FAIL_MEMORY(error);
    architecture shape;
    if (!architecture_read(&shape, self->config, error))
        return false;
    // The caller may still hold the names of the earlier model's parameters.
    model *earlier = buffer_extend(&self->earlier_models, sizeof *earlier);
    if (!earlier) {
        architecture_free(&shape);
        return FAIL_MEMORY(error);
    }
    self->index_bytes += self->model.parameter_count *
                         (int64_t)(3 * sizeof(parameter) + 4 * sizeof(parameter_shape));
    *earlier = self->model;
    if (!model_open(&self->model, &shape, self->store, self->device, error))
        return engine_give_up(self, error);
    self->model.comm = earlier->comm;
    for (int i = 0; i < self->model.parameter_count; i++)
        self->model.parameters[i].source =
            earlier->parameters[i < earlier->parameter_count ? i : earlier->shape.head.weight]
                .source;
    return true;
}

bool engine_untie(osp_engine *self, osp_error *error) {
    return engine_reshape(self, self->config, "tie_word_embeddings", json_object_new_boolean(false),
                          error);
}

// As in transformers, a stored head is tied to the embedding only if the two are equal.
static bool untie_own_head(osp_engine *self, weight_files from, osp_error *error) {
    const parameter_shape *shape = &self->model.parameters[self->model.shape.head.weight].shape;
    if (!engine_is_tied(self) || !weights_has(from.index, shape->name) ||
        !weights_has(from.index, HEAD_NAME))
        return true;
    const stored_tensor *embedding = take(from.index, shape->name, shape, error);
    const stored_tensor *head = embedding ? take(from.index, HEAD_NAME, shape, error) : NULL;
    bool equal;
    if (!head ||
        !tensors_compare(self->io, (open_tensor){file_of(self, from, embedding), embedding},
                         (open_tensor){file_of(self, from, head), head},
                         self->budget_bytes - engine_standing_bytes(self), &self->observer, &equal,
                         error))
        return false;
    if (!equal && !self->is_draft)
        notify(&self->observer,
               "config.json ties the head to the embedding, but the stored " HEAD_NAME
               " differs, so it is used and the two are not tied");
    return equal || engine_untie(self, error);
}

// ---- The model's own weights

static bool name_unused(osp_engine *self, weights *index, osp_error *error) {
    // Buffers that transformers once stored, and now computes.
    static const char *const harmless[] = {"*rotary_emb.*_cached", "*rotary_emb*.inv_freq",
                                           "*position_ids", "*.attn.bias", "*.attn.masked_bias"};
    for (int i = 0; i < COUNT_OF(harmless); i++)
        weights_mark_matching(index, harmless[i]);
    if (engine_is_multimodal(self))
        weights_mark_vision(index);
    buffer names = {0};
    weights_name_unused(index, &names);
    if (names.size && !self->is_draft)
        notify(&self->observer,
               "%s holds tensors that the model in its config.json does not use: %s",
               self->folder.text, names.data);
    bool done = buffer_check(&names, error);
    buffer_free(&names);
    return done;
}

static bool bind_stored(osp_engine *self, weights *index, osp_error *error) {
    weight_files from;
    if (!engine_open_files(self, index, &from, error) || !untie_own_head(self, from, error))
        return false;
    for (int i = 0; i < self->model.shape.parameter_count; i++) {
        parameter *each = &self->model.parameters[i];
        // Of two tied tensors, some writers keep only the head.
        bool as_head = i == self->model.shape.head.weight &&
                       !weights_has(index, each->shape.name) && weights_has(index, HEAD_NAME);
        if (!engine_bind(self, from, as_head ? HEAD_NAME : each->shape.name, each, error))
            return false;
    }
    return name_unused(self, index, error);
}

// Only a dry run does without weights.
static bool bind_absent(osp_engine *self, const char *named, osp_error *error) {
    if (!self->options.dry_run && named)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s has no %s, which its config.json gives as transformers_weights",
                    self->folder.text, named);
    if (!self->options.dry_run)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s holds no weights: no model.safetensors, no pytorch_model.bin, and no "
                    "shards of either",
                    self->folder.text);
    for (int i = 0; i < self->model.parameter_count; i++) {
        parameter *each = &self->model.parameters[i];
        each->source = tensor_in_file(NULL, 0, self->model.shape.config_type, each->shape.rows,
                                      each->shape.columns);
    }
    return true;
}

bool engine_bind_weights(osp_engine *self, osp_error *error) {
    const char *named;
    if (!model_named_weights(self->config, &named, error) ||
        (!self->options.dry_run &&
         !hub_add_weights(self->name.data, &self->observer, &self->folder, error)))
        return false;
    weights *index = named ? weights_open_named(self->folder.text, named, error)
                           : weights_open_folder(self->folder.text, error);
    if (!index)
        return false;
    self->has_weights = weights_file_count(index) > 0;
    bool done =
        self->has_weights ? bind_stored(self, index, error) : bind_absent(self, named, error);
    weights_close(index);
    if (done)
        self->stored_type = model_main_weight(&self->model)->source.type;
    return done;
}
