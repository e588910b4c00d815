// Tying each of the model's parameters to its place in the weight files.
#include "base/sizes.h"
#include "formats/hub.h"
#include "formats/model_folder.h"
#include "loading/internal.h"

// As in transformers, a stored head is tied to the embedding only if the two are equal.
static bool untie_own_head(loaded_model *self, weight_files from, osp_error *error) {
    const parameter_shape *shape = &self->model.parameters[self->model.shape.head.weight].shape;
    if (!loaded_is_tied(self) || !weights_has(from.index, shape->name) ||
        !weights_has(from.index, HEAD_NAME))
        return true;
    int64_t memory_bytes =
        self->asked.is_draft ? 0 : self->runtime->budget_bytes - loaded_standing_bytes(self);
    bool equal;
    if (!source_compare(&self->source, from, (const char *[]){shape->name, HEAD_NAME}, shape,
                        memory_bytes, &self->runtime->observer, &equal, error))
        return false;
    if (!equal && !self->asked.is_draft)
        notify(&self->runtime->observer,
               "config.json ties the head to the embedding, but the stored " HEAD_NAME
               " differs, so it is used and the two are not tied");
    return equal || loaded_untie(self, error);
}

static bool name_unused(loaded_model *self, weights *index, osp_error *error) {
    // Buffers that transformers once stored, and now computes.
    static const char *const harmless[] = {"*rotary_emb.*_cached", "*rotary_emb*.inv_freq",
                                           "*position_ids", "*.attn.bias", "*.attn.masked_bias"};
    for (int i = 0; i < COUNT_OF(harmless); i++)
        weights_mark_matching(index, harmless[i]);
    if (source_is_multimodal(&self->source))
        weights_mark_vision(index);
    buffer names = {0};
    weights_name_unused(index, &names);
    if (names.size && !self->asked.is_draft)
        notify(&self->runtime->observer,
               "%s holds tensors that the model in its config.json does not use: %s",
               self->source.folder.text, names.data);
    bool done = buffer_check(&names, error);
    buffer_free(&names);
    return done;
}

static const stored_naming *find_naming(const architecture *shape, const weights *index) {
    for (int i = 0; i < shape->parameter_count; i++)
        if (shape->parameters[i].experts)
            return stored_naming_find(index, shape->parameters[i].name);
    return NULL;
}

static bool bind_stored(loaded_model *self, weights *index, osp_error *error) {
    weight_files from;
    if (!source_open_files(&self->source, index, &from, error) ||
        !untie_own_head(self, from, error))
        return false;
    self->source.naming = find_naming(&self->model.shape, index);
    for (int i = 0; i < self->model.shape.parameter_count; i++) {
        parameter *each = &self->model.parameters[i];
        // Of two tied tensors, some writers keep only the head.
        bool as_head = i == self->model.shape.head.weight &&
                       !weights_has(index, each->shape.name) && weights_has(index, HEAD_NAME);
        if (!(as_head ? source_bind(&self->source, from, HEAD_NAME, each, error)
                      : source_bind_stored(&self->source, from, each, error)))
            return false;
    }
    return name_unused(self, index, error);
}

// Only a dry run does without weights.
static bool bind_absent(loaded_model *self, const char *named, osp_error *error) {
    if (!self->runtime->options.dry_run && named)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s has no %s, which its config.json gives as transformers_weights",
                    self->source.folder.text, named);
    if (!self->runtime->options.dry_run)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s holds no weights: no model.safetensors, no pytorch_model.bin, and no "
                    "shards of either",
                    self->source.folder.text);
    for (int i = 0; i < self->model.parameter_count; i++)
        parameter_set_source(&self->model.parameters[i], NULL, 0, self->model.shape.config_type);
    return true;
}

bool loaded_bind_weights(loaded_model *self, osp_error *error) {
    const char *named;
    if (!model_named_weights(self->source.config, &named, error) ||
        (!self->runtime->options.dry_run &&
         !hub_add_weights(self->source.name.data, &self->runtime->observer, &self->source.folder,
                          error)))
        return false;
    weights *index = named ? weights_open_named(self->source.folder.text, named, error)
                           : weights_open_folder(self->source.folder.text, error);
    if (!index)
        return false;
    self->source.has_weights = weights_file_count(index) > 0;
    bool done = self->source.has_weights ? bind_stored(self, index, error)
                                         : bind_absent(self, named, error);
    weights_close(index);
    if (done)
        self->source.stored_type = model_main_weight(&self->model)->source.type;
    return done;
}
