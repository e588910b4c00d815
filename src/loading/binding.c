// Tying each of the model's parameters to its place in the weight files.
#include "base/sizes.h"
#include "formats/hub.h"
#include "formats/model_folder.h"
#include "loading/internal.h"
#include "loading/scaled.h"
#include "model/embedding.h"

#include <stdlib.h>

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
    if (!equal)
        notify(loaded_listener(self),
               "config.json ties the head to the embedding, but the stored " HEAD_NAME
               " differs, so it is used and the two are not tied");
    return equal || loaded_untie(self, error);
}

// Layers that predict further tokens, which transformers does not load either.
static bool is_draft_tensor(const architecture *shape, const char *name) {
    static const char layers[] = "model.layers.";
    if (!strncmp(name, "mtp.", 4) || strstr(name, ".mtp."))
        return true;
    long layer =
        strncmp(name, layers, strlen(layers)) ? -1 : strtol(name + strlen(layers), NULL, 10);
    return layer >= shape->layers && layer < shape->layers + shape->draft_layers;
}

// An export has draft layers again, and of a multimodal model all that the text model left.
static bool keep_unused(loaded_model *self, weight_files from, osp_error *error) {
    const architecture *shape = &self->model.shape;
    model_source *source = &self->source;
    for (int64_t i = 0; i < weights_count(from.index); i++) {
        const stored_tensor *stored = weights_at(from.index, i);
        const char *name = stored->form.name;
        const bool drafts = is_draft_tensor(shape, name);
        if (scaled_is_scale(&shape->quantization, name)) // an export has none
            weights_mark_used(from.index, stored);
        if (stored->used || !(drafts || shape->wrapper))
            continue;
        if (drafts || wrapper_tower_path(name))
            weights_mark_used(from.index, stored);
        kept_tensor *kept = kept_add(&source->kept, stored, source_file_of(source, from, stored),
                                     name, &source->index_bytes, error);
        if (!kept ||
            !scaled_find_scales(source, &shape->quantization, from, stored, &kept->scales, error))
            return false;
    }
    return true;
}

// What a stored name has before `ending`.
static stored_name stem_of(const stored_tensor *stored, const char *ending) {
    stored_name stem = {""};
    if (stored && path_has_suffix(stored->form.name, ending))
        snprintf(stem.text, sizeof stem.text, "%.*s",
                 (int)(strlen(stored->form.name) - strlen(ending)), stored->form.name);
    return stem;
}

// A head that is not stored goes where transformers would look for it.
static void find_stems(loaded_model *self, const weights *index) {
    model_source *source = &self->source;
    const char *name =
        self->model.shape.parameters[self->model.shape.blocks[0]->first_parameter].name;
    const stored_tensor *head = weights_first(index, HEAD_NAME);
    source->text_stem = stem_of(weights_first(index, name), name + strlen("model."));
    source->head_stem = stem_of(head, HEAD_NAME);
    if (!head && !strncmp(source->text_stem.text, "language_model.", strlen("language_model.")))
        source->head_stem = (stored_name){"language_model."};
}

static void notify_of_unused(loaded_model *self, weights *index) {
    // Buffers that transformers once stored, and now computes.
    static const char *const harmless[] = {"*rotary_emb.*_cached", "*rotary_emb*.inv_freq",
                                           "*position_ids", "*.attn.bias", "*.attn.masked_bias"};
    static const char *const borrowed[] = {"*.self_attn.k_proj.*", "*.self_attn.v_proj.*",
                                           "*.self_attn.k_norm.*"};
    for (int i = 0; i < COUNT_OF(harmless); i++)
        weights_mark_matching(index, harmless[i]);
    // Gemma 4's layers that borrow keys and values are published with weights for their own.
    if (!strncmp(self->model.shape.family, "gemma4", strlen("gemma4")))
        for (int i = 0; i < COUNT_OF(borrowed); i++)
            weights_mark_matching(index, borrowed[i]);
    const tensor_names unused = weights_unused(index);
    if (*unused.text)
        notify(loaded_listener(self),
               "%s holds tensors that the model in its config.json does not use: %s",
               self->source.folder.text, unused.text);
}

static const stored_naming *find_naming(const architecture *shape, const weights *index) {
    for (int i = 0; i < shape->parameter_count; i++)
        if (shape->parameters[i].experts)
            return stored_naming_find(index, shape->parameters[i].name);
    return NULL;
}

// The first part tells the size of all.
static void find_parts(model *whole, const weights *index) {
    for (table_kind kind = TABLE_NGRAMS; kind < TABLES && table_of(whole, kind); kind++) {
        parameter_shape *shape = &table_of(whole, kind)->shape;
        const stored_tensor *first = weights_first(index, stored_part_name(shape->name, 0).text);
        const int64_t least = divide_up(shape->rows, max64(weights_count(index), 1));
        shape->part_rows = first ? min64(max64(first->form.rows, least), shape->rows) : 0;
    }
}

static bool bind_stored(loaded_model *self, weights *index, osp_error *error) {
    weight_files from;
    if (!source_open_files(&self->source, index, &from, error) ||
        !untie_own_head(self, from, error))
        return false;
    self->source.naming = find_naming(&self->model.shape, index);
    find_parts(&self->model, index);
    for (int i = 0; i < self->model.shape.parameter_count; i++) {
        parameter *each = &self->model.parameters[i];
        // Of two tied tensors, some writers keep only the head.
        bool as_head = i == self->model.shape.head.weight &&
                       !weights_has(index, each->shape.name) && weights_has(index, HEAD_NAME);
        if (!(as_head
                  ? source_bind(&self->source, from, HEAD_NAME, each, error)
                  : scaled_bind(&self->source, &self->model.shape.quantization, from, each, error)))
            return false;
    }
    if (self->model.shape.wrapper)
        find_stems(self, index);
    kept_free(&self->source.kept);
    if (!loaded_read_ngram_hashes(self, from, error) || !keep_unused(self, from, error))
        return false;
    notify_of_unused(self, index);
    return true;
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
    for (int i = 0; i < self->model.parameter_count; i++) {
        parameter *each = &self->model.parameters[i];
        parameter_set_source(each, NULL, 0, self->model.shape.config_type);
        if (model_is_block_weight(&self->model, i) &&
            !scaled_assume(&self->source, &self->model.shape.quantization, each, error))
            return false;
    }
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
    return done && source_settle_types(&self->source, &self->model, error);
}
