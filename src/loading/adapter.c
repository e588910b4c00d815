// Putting a LoRA adapter on the model: its factors, and the tensors that it holds whole.
#include "base/sizes.h"
#include "formats/hub.h"
#include "loading/internal.h"

#include <stdlib.h>
#include <strings.h>

// A hub repository's weights often have its adapter merged in already, so there transformers
// applies the adapter to the base that it names.
static bool go_to_base(loaded_model *self, const osp_observer *observer, osp_error *error) {
    path_text base, repository = path_format("%s", self->source.name.data);
    if (!adapter_read_base(self->source.folder.text, &base, error))
        return false;
    size_t bytes = strcspn(repository.text, "@");
    if (!*base.text ||
        (bytes == strcspn(base.text, "@") && !strncasecmp(base.text, repository.text, bytes)))
        return true;
    notify(observer, "the adapter in %s names %s as its base, so the weights are that model's",
           repository.text, base.text);
    buffer_truncate(&self->source.name, 0);
    buffer_append_text(&self->source.name, base.text);
    return buffer_check(&self->source.name, error) &&
           (hub_resolve(base.text, HUB_WITHOUT_WEIGHTS, &self->runtime->observer,
                        &self->source.folder, error) ||
            FAIL_WITHIN(error, "the base of the adapter in %s", repository.text));
}

bool loaded_find_adapter(loaded_model *self, osp_error *error) {
    const char *name = self->source.name.data, *given = self->asked.adapter;
    if (*given &&
        !hub_resolve(given, HUB_ADAPTER, &self->runtime->observer, &self->adapter.folder, error))
        return false;
    const char *folder = self->source.folder.text;
    if (!path_exists(path_join(folder, ADAPTER_CONFIG_FILE).text) ||
        !path_exists(path_join(folder, "config.json").text))
        return true;
    const osp_observer *observer = self->asked.is_draft ? NULL : &self->runtime->observer;
    if (!*given) {
        self->adapter.folder = self->source.folder;
        notify(observer, "%s also holds an adapter, which is applied, as transformers does", name);
    } else if (!path_is_same(self->adapter.folder.text, folder)) {
        notify(observer, "--adapter takes the place of the adapter in %s", name);
    }
    return !source_is_from_hub(&self->source) || go_to_base(self, observer, error);
}

static adapter_naming own_naming(const loaded_model *self) {
    return self->model.shape.wrapper ? NAMING_MULTIMODAL : NAMING_TEXT;
}

// ---- Factors

static bool is_target(loaded_model *self, int index) {
    const parameter_shape *shape = &self->model.parameters[index].shape;
    return !shape->vector && adapter_targets(&self->adapter.config, shape->name,
                                             model_is_projection(&self->model, index));
}

static bool has_targets(loaded_model *self) {
    for (int i = 0; i < self->model.shape.parameter_count; i++)
        if (is_target(self, i))
            return true;
    return false;
}

static bool refuse_target(const char *name, osp_error *error) {
    return FAIL(error, OSP_ERROR_UNSUPPORTED,
                "LoRA on %s is not supported: only the blocks' projections can be targets", name);
}

static bool check_targets(loaded_model *self, osp_error *error) {
    const model *whole = &self->model;
    if (adapter_targets(&self->adapter.config, HEAD_NAME, false))
        return refuse_target(HEAD_NAME, error);
    for (int i = 0; i < whole->shape.parameter_count; i++)
        if (!model_is_projection(whole, i) && is_target(self, i))
            return refuse_target(whole->parameters[i].shape.name, error);
    bool any = has_targets(self);
    return adapter_check_targets(&self->adapter.config, error) &&
           (any || FAIL(error, OSP_ERROR_USAGE,
                        "LoRA's target modules match none of this model's, such as that of %s",
                        model_main_weight(whole)->shape.name));
}

static void name_factor(const loaded_model *self, parameter *factor, const parameter *weight,
                        const char *part) {
    snprintf(factor->shape.name, sizeof factor->shape.name, "%.*s", PARAMETER_NAME_BYTES - 1,
             adapter_tensor_name(own_naming(self), weight->shape.name, part).text);
}

static bool add_factors(loaded_model *self, osp_error *error) {
    model *whole = &self->model;
    if (!check_targets(self, error))
        return false;
    for (int i = 0; i < whole->shape.parameter_count; i++) {
        parameter *weight = &whole->parameters[i];
        if (!is_target(self, i))
            continue;
        model_adapt(whole, weight, self->adapter.config.rank);
        name_factor(self, weight->down, weight, ".lora_A");
        name_factor(self, weight->up, weight, ".lora_B");
    }
    whole->lora_scale = (float)adapter_scale(&self->adapter.config);
    whole->lora_dropout = (float)self->adapter.config.dropout;
    self->adapter.config.base_on_hub = source_is_from_hub(&self->source);
    return true;
}

// On a multimodal model, PEFT would find "q_proj" in the vision tower too, and miss its factors. So
// there, and wherever the modules came under other names, the config lists each by its whole name.
static bool spell_out_modules(loaded_model *self, osp_error *error) {
    adapter_naming naming = own_naming(self);
    if (naming == NAMING_TEXT && self->adapter.config.naming == NAMING_TEXT)
        return true;
    // PEFT may be given the wrapper, or the text model that transformers takes out of it.
    const wrapper *outer = self->model.shape.wrapper;
    const adapter_naming listed = outer && outer->loads_as_text ? NAMING_ENDS : naming;
    module_set targets = {0}, saved = {0};
    for (int i = 0; i < self->model.shape.parameter_count; i++) {
        const parameter *each = &self->model.parameters[i];
        if (each->down)
            adapter_list_module(&targets, listed, each->shape.name);
        if (loaded_holding(self, i) == HELD_TRAINED && path_has_suffix(each->shape.name, ".weight"))
            adapter_list_module(&saved, listed, each->shape.name);
    }
    FOR_EACH_KEPT(each, &self->adapter.towers) {
        adapter_list_tower_module(&self->adapter.config, &targets, &saved, each->stored.form.name);
    }
    return adapter_replace_modules(&self->adapter.config, naming, targets, saved, error) ||
           loaded_give_up(self, error);
}

static bool adapt(loaded_model *self, osp_error *error) {
    self->adapter.config.naming = own_naming(self);
    if (!has_targets(self))
        self->adapter.config.naming = NAMING_TEXT; // as osp_parameter_at names them
    return add_factors(self, error) && spell_out_modules(self, error);
}

bool loaded_add_adapter(loaded_model *self, const lora_settings *lora, osp_error *error) {
    if (lora->rank > ADAPTER_RANK_LIMIT)
        return FAIL(error, OSP_ERROR_USAGE, "--lora-rank is %lld, but must be at most %d",
                    (long long)lora->rank, ADAPTER_RANK_LIMIT);
    adapter_config config;
    const char *targets = *lora->target_modules ? lora->target_modules : "all-linear";
    if (!adapter_config_new(&config, targets, self->model.shape.family, error))
        return false;
    config.rank = (int)lora->rank;
    config.alpha = lora->alpha;
    config.dropout = lora->dropout;
    self->adapter.config = config;
    if (adapt(self, error))
        return true;
    adapter_config_free(&self->adapter.config);
    self->adapter.config.rank = 0;
    return false;
}

// ---- Whole tensors

static adapter_name name_in_adapter(const loaded_model *self, const char *name, const char *part) {
    return adapter_tensor_name(own_naming(self), name, part);
}

// PEFT names an adapted weight MODULE.base_layer.weight, and likewise the bias that follows it.
static adapter_name whole_name(const loaded_model *self, int index) {
    const parameter *each = &self->model.parameters[index];
    const parameter *weight = path_has_suffix(each->shape.name, ".bias") ? each - 1 : each;
    return name_in_adapter(self, each->shape.name, weight->down ? ".base_layer" : "");
}

static const char *embedding_name(const loaded_model *self) {
    return self->model.parameters[self->model.shape.embedding.tokens].shape.name;
}

// The adapter was trained after resize_token_embeddings, which can also shrink a padded table.
static bool take_vocabulary(loaded_model *self, const weights *index, osp_error *error) {
    adapter_name embedding = name_in_adapter(self, embedding_name(self), ""),
                 head = name_in_adapter(self, HEAD_NAME, "");
    const stored_tensor *tables[] = {weights_first(index, embedding.text),
                                     weights_first(index, head.text)};
    const stored_tensor *found = tables[0] ? tables[0] : tables[1];
    if (!found || found->form.rows == self->model.shape.vocabulary)
        return true;
    if (!loaded_is_tied(self) && !(tables[0] && tables[1]))
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s has %lld tokens and the model %lld, but there is no %s to go with it; save "
                    "the adapter with save_embedding_layers=True",
                    found->form.name, (long long)found->form.rows,
                    (long long)self->model.shape.vocabulary, (tables[0] ? head : embedding).text);
    encoder_close(self->text.encoder); // it knows the old size
    self->text.encoder = NULL;
    json_object *text = self->model.shape.wrapper
                            ? json_object_object_get(self->source.config, "text_config")
                            : self->source.config;
    return loaded_reshape(self, text, "vocab_size", json_object_new_int64(found->form.rows),
                          error) ||
           FAIL_WITHIN(error, "%s", found->form.name);
}

// PEFT trains a copy of each of the modules_to_save, which unties a tied pair.
static bool shape_model(loaded_model *self, const weights *index, osp_error *error) {
    adapter_config *config = &self->adapter.config;
    config->keeps_tying = config->keeps_tying && loaded_is_tied(self);
    bool unties = loaded_is_tied(self) && !config->keeps_tying &&
                  (adapter_saves(config, embedding_name(self)) || adapter_saves(config, HEAD_NAME));
    return (!unties || loaded_untie(self, error)) && take_vocabulary(self, index, error);
}

// Any tensor that has a parameter's name replaces it, as in PEFT. Of a tied pair the head comes
// last, and so wins.
static bool bind_whole(loaded_model *self, weight_files from, int index, osp_error *error) {
    parameter *target = &self->model.parameters[index];
    bool tied = loaded_is_tied(self) && index == self->model.shape.head.weight;
    bool trained = adapter_saves(&self->adapter.config, target->shape.name) ||
                   (tied && self->adapter.config.keeps_tying);
    adapter_name name = whole_name(self, index), head = name_in_adapter(self, HEAD_NAME, "");
    bool by_name = trained || weights_has(from.index, name.text);
    bool by_head = tied && weights_has(from.index, head.text);
    self->adapter.holdings[index] = trained              ? HELD_TRAINED
                                    : by_name || by_head ? HELD_FROZEN
                                                         : NOT_HELD;
    // PEFT may also store the two halves of its wrapper, and computes with neither.
    static const char *const halves[] = {".original_module", ".modules_to_save"};
    for (int i = 0; trained && i < 2 * COUNT_OF(halves); i++) {
        const char *owner = tied && i % 2 ? HEAD_NAME : target->shape.name;
        const stored_tensor *half =
            weights_first(from.index, name_in_adapter(self, owner, halves[i / 2]).text);
        if (half)
            weights_mark_used(from.index, half);
    }
    return (!by_name || source_bind(&self->source, from, name.text, target, error)) &&
           (!by_head || source_bind(&self->source, from, head.text, target, error));
}

adapter_holding loaded_holding(const loaded_model *self, int index) {
    return self->model.parameters[index].is_factor ? HELD_TRAINED
           : self->adapter.holdings                ? self->adapter.holdings[index]
                                                   : NOT_HELD;
}

int loaded_adapter_names(const loaded_model *self, int index, adapter_name names[2]) {
    const parameter *each = &self->model.parameters[index];
    if (loaded_holding(self, index) == NOT_HELD)
        return 0;
    if (each->is_factor)
        snprintf(names[0].text, sizeof names[0].text, "%s", each->shape.name);
    else
        names[0] = whole_name(self, index);
    names[1] = name_in_adapter(self, HEAD_NAME, "");
    return loaded_is_tied(self) && index == self->model.shape.head.weight ? 2 : 1;
}

// ---- An adapter's folder

static adapter_naming naming_in(const weights *index) {
    adapter_naming naming = NAMING_TEXT;
    for (int64_t i = 0; naming == NAMING_TEXT && i < weights_count(index); i++)
        naming = adapter_naming_of(weights_at(index, i)->form.name);
    return naming;
}

// Text neither uses nor trains what an adapter has for a tower, so exports take it from the file.
static bool keep_towers(loaded_model *self, weight_files from, osp_error *error) {
    for (int64_t i = 0; i < weights_count(from.index); i++) {
        const stored_tensor *stored = weights_at(from.index, i);
        const char *path = wrapper_tower_path(stored->form.name);
        if (!path)
            continue;
        weights_mark_used(from.index, stored);
        if (!kept_add(&self->adapter.towers, stored, source_file_of(&self->source, from, stored),
                      path_format("base_model.model.model.%s", path).text,
                      &self->source.index_bytes, error))
            return false;
    }
    if (self->adapter.towers.size && !self->asked.is_draft)
        notify(&self->runtime->observer,
               "%s also adapts a vision or audio tower, which text does not pass through",
               weights_file_path(from.index, 0));
    return true;
}

static bool refuse_leftovers(const weights *index, osp_error *error) {
    const char *path = weights_file_path(index, 0);
    buffer names = {0};
    weights_name_unused(index, &names);
    bool done = buffer_check(&names, error) &&
                (!names.size || FAIL(error, OSP_ERROR_UNSUPPORTED,
                                     "%s holds tensors that have no place in this model, as "
                                     "adapter_config.json adapts it: %s",
                                     path, names.data));
    buffer_free(&names);
    return done;
}

static bool bind_tensors(loaded_model *self, weights *index, osp_error *error) {
    model *whole = &self->model;
    weight_files from;
    self->adapter.config.naming = naming_in(index);
    if (!source_open_files(&self->source, index, &from, error) ||
        !(shape_model(self, index, error) ||
          FAIL_WITHIN(error, "%s", weights_file_path(index, 0))) ||
        !add_factors(self, error))
        return false;
    if (!(self->adapter.holdings =
              calloc((size_t)whole->shape.parameter_count, sizeof *self->adapter.holdings)))
        return FAIL_MEMORY(error);
    for (int i = 0; i < whole->parameter_count; i++) {
        parameter *each = &whole->parameters[i];
        if (!(each->is_factor ? source_bind(&self->source, from, each->shape.name, each, error)
                              : bind_whole(self, from, i, error)))
            return false;
    }
    return keep_towers(self, from, error) && refuse_leftovers(index, error) &&
           spell_out_modules(self, error);
}

bool loaded_bind_adapter(loaded_model *self, osp_error *error) {
    const char *folder = self->adapter.folder.text;
    if (!adapter_config_read(&self->adapter.config, folder, self->model.shape.family, error))
        return false;
    path_text path = path_join(folder, ADAPTER_WEIGHTS_FILE),
              pickled = path_join(folder, "adapter_model.bin");
    if (!path_exists(path.text) && path_exists(pickled.text))
        path = pickled;
    // Matching records any fault in the target modules, which is reported before a missing file.
    (void)has_targets(self);
    weights *index = adapter_check_targets(&self->adapter.config, error)
                         ? weights_open_file(path.text, error)
                         : NULL;
    bool done = index && bind_tensors(self, index, error);
    weights_close(index);
    return done;
}
