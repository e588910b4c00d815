// Putting a LoRA adapter on the model: its factors, and the tensors that it holds whole.
#include "base/sizes.h"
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
    return source_locate(&self->source, base.text, &self->runtime->observer, error) ||
           FAIL_WITHIN(error, "the base of the adapter in %s", repository.text);
}

bool loaded_find_adapter_beside(loaded_model *self, osp_error *error) {
    const char *name = self->source.name.data, *given = self->asked.adapter;
    const char *folder = self->source.folder.text;
    if (!path_exists(path_join(folder, ADAPTER_CONFIG_FILE).text) ||
        !path_exists(path_join(folder, "config.json").text))
        return true;
    const osp_observer *observer = loaded_listener(self);
    if (!*given) {
        self->adapter.folder = self->source.folder;
        notify(observer, "%s also holds an adapter, which is applied, as transformers does", name);
    } else if (!path_is_same(self->adapter.folder.text, folder)) {
        notify(observer, "--adapter takes the place of the adapter in %s", name);
    }
    return !self->source.from_hub || go_to_base(self, observer, error);
}

// That of the model which PEFT will be given: what AutoModelForCausalLM loads, unless the adapter
// was made on the wrapper.
static adapter_naming own_naming(const loaded_model *self) {
    const wrapper *outer = self->model.shape.wrapper;
    return outer && (!outer->loads_as_text || self->adapter.made_on_wrapper) ? NAMING_MULTIMODAL
                                                                             : NAMING_TEXT;
}

// ---- Factors

static bool is_module_target(loaded_model *self, int index) {
    const parameter_shape *shape = &self->model.parameters[index].shape;
    return !shape->vector && !shape->stored.leads &&
           adapter_targets(&self->adapter.config, shape->name,
                           model_is_projection(&self->model, index));
}

static bool is_parameter_target(loaded_model *self, int index) {
    return adapter_targets_parameter(&self->adapter.config,
                                     self->model.parameters[index].shape.name);
}

static bool is_target(loaded_model *self, int index) {
    return is_module_target(self, index) || is_parameter_target(self, index);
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

static const char *first_projection(const model *whole) {
    int index = whole->shape.blocks[0]->first_parameter;
    while (!model_is_projection(whole, index))
        index++;
    return whole->parameters[index].shape.name;
}

static bool check_targets(loaded_model *self, osp_error *error) {
    const model *whole = &self->model;
    if (adapter_targets(&self->adapter.config, HEAD_NAME, false))
        return refuse_target(HEAD_NAME, error);
    for (int i = 0; i < whole->shape.parameter_count; i++) {
        const char *name = whole->parameters[i].shape.name;
        if (model_is_routed(whole, i) && is_module_target(self, i))
            return FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "%s is no linear layer's weight, so it can be among LoRA's target "
                        "parameters, but its module cannot be among the target modules",
                        name);
        if (!model_is_projection(whole, i) && is_module_target(self, i))
            return refuse_target(name, error);
        if (!model_is_routed(whole, i) && is_parameter_target(self, i))
            return FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "%s cannot be among LoRA's target parameters, which are the weights of "
                        "experts and routers; a projection goes among the target modules",
                        name);
    }
    bool any = has_targets(self);
    return adapter_check_targets(&self->adapter.config, error) &&
           (any ||
            FAIL(error, OSP_ERROR_USAGE,
                 "LoRA's target modules match none of this model's, such as that of %s%s",
                 first_projection(whole),
                 whole->shape.experts ? "; experts are named by --lora-target-parameters" : ""));
}

// Whether a later parameter of the same module is a target too.
static bool is_inner(loaded_model *self, int index) {
    const char *name = self->model.parameters[index].shape.name;
    const size_t bytes = (size_t)(strrchr(name, '.') + 1 - name);
    for (int i = index + 1; i < self->model.shape.parameter_count &&
                            !strncmp(self->model.parameters[i].shape.name, name, bytes);
         i++)
        if (is_parameter_target(self, i))
            return true;
    return false;
}

static void name_factor(loaded_model *self, parameter *factor, int index, const char *part) {
    const char *weight = self->model.parameters[index].shape.name;
    snprintf(factor->shape.name, sizeof factor->shape.name, "%.*s", PARAMETER_NAME_BYTES - 1,
             adapter_factor_name(own_naming(self), weight, is_inner(self, index), part).text);
}

static bool add_factors(loaded_model *self, osp_error *error) {
    model *whole = &self->model;
    adapter_config *config = &self->adapter.config;
    if (!check_targets(self, error))
        return false;
    for (int i = 0; i < whole->shape.parameter_count; i++) {
        parameter *weight = &whole->parameters[i];
        if (!is_target(self, i))
            continue;
        factor_form form =
            adapter_factor_form(config, weight->shape.name, model_is_routed(whole, i));
        model_adapt(whole, weight, form.rank, (float)form.scale);
        name_factor(self, weight->down, i, ".lora_A");
        name_factor(self, weight->up, i, ".lora_B");
    }
    whole->lora_scale = (float)adapter_scale(config);
    whole->lora_dropout = (float)config->dropout;
    config->base_on_hub = self->source.from_hub && loaded_base_name(self) == self->source.name.data;
    return adapter_check_targets(config, error);
}

// On a multimodal model, PEFT would find "q_proj" in the vision tower too, and miss its factors. On
// a mixture, it would take "down_proj" or "all-linear" to mean the experts too. So there, and
// wherever the modules came under other names, the config lists each by its whole name.
static bool spell_out_modules(loaded_model *self, osp_error *error) {
    adapter_config *config = &self->adapter.config;
    adapter_naming naming = own_naming(self);
    if (!self->model.shape.wrapper && config->naming == NAMING_TEXT && !self->model.shape.experts)
        return true;
    module_set targets = {0}, parameters = {0}, saved = {0};
    for (int i = 0; i < self->model.shape.parameter_count; i++) {
        const parameter *each = &self->model.parameters[i];
        if (each->down && model_is_routed(&self->model, i))
            adapter_list_parameter(&parameters, naming, each->shape.name);
        else if (each->down)
            adapter_list_module(&targets, naming, each->shape.name);
        if (loaded_holding(self, i) == HELD_TRAINED &&
            (path_has_suffix(each->shape.name, ".weight") ||
             (each->shape.experts && path_has_suffix(each->shape.name, ".down_proj"))))
            adapter_list_module(&saved, naming, each->shape.name);
    }
    FOR_EACH_KEPT(each, &self->adapter.towers) {
        adapter_list_tower_module(config, &targets, &saved, each->stored.form.name);
    }
    return adapter_replace_modules(config, naming, targets, parameters, saved, error) ||
           loaded_give_up(self, error);
}

static bool has_parameter(loaded_model *self, const char *ending) {
    for (int i = 0; i < self->model.shape.parameter_count; i++) {
        const char *name = self->model.parameters[i].shape.name;
        if (is_parameter_target(self, i) &&
            path_has_suffix(adapter_tensor_name(self->adapter.config.naming, name, "").text,
                            path_format(".%s", ending).text))
            return true;
    }
    return false;
}

// A slip in one of the two flags would otherwise go unseen, as long as the other matches.
static bool check_flags(loaded_model *self, const lora_settings *lora, osp_error *error) {
    FOR_EACH_NAME(name, &self->adapter.config.parameters.text) {
        if (!has_parameter(self, name))
            return FAIL(error, OSP_ERROR_USAGE,
                        "--lora-target-parameters names %s, which this model does not have; %s",
                        name,
                        self->model.shape.experts ? "its experts are gate_up_proj and down_proj"
                                                  : "it is no mixture of experts");
    }
    bool any = !*lora->target_parameters || !strcmp(lora->target_modules, "none");
    for (int i = 0; !any && i < self->model.shape.parameter_count; i++)
        any = is_module_target(self, i);
    return any || FAIL(error, OSP_ERROR_USAGE,
                       "--lora-target-modules matches no module of this model; to adapt only the "
                       "target parameters, make it none");
}

// These once were the modules of single experts, and PEFT still takes them for the experts.
static void notify_of_experts(loaded_model *self, const lora_settings *lora) {
    static const char *const parts[] = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"};
    const parameter_shape *bank = &model_main_weight(&self->model)->shape;
    bool named = false;
    for (int i = 0; i < COUNT_OF(parts) && self->model.shape.experts; i++)
        named |= adapter_targets(&self->adapter.config,
                                 path_format("%s.0.%s.weight", bank->name, parts[i]).text, false);
    if (named && !*lora->target_parameters)
        notify(&self->runtime->observer,
               "--lora-target-modules does not reach the routed experts; "
               "for those, add --lora-target-parameters gate_up_proj,down_proj");
}

static bool adapt(loaded_model *self, const lora_settings *lora, osp_error *error) {
    self->adapter.config.naming = self->model.shape.wrapper ? NAMING_MULTIMODAL : NAMING_TEXT;
    if (!has_targets(self))
        self->adapter.config.naming = NAMING_TEXT; // as osp_parameter_at names them
    if (!check_flags(self, lora, error) || !add_factors(self, error))
        return false;
    notify_of_experts(self, lora);
    return spell_out_modules(self, error);
}

// llama.cpp's converter cannot turn the factors of kv_b_proj as it turns that weight. So over a
// GGUF file it is a target only if it is asked for, which "all-linear" does.
static bool spare_latents(loaded_model *self, const lora_settings *lora, osp_error *error) {
    module_set *exclusions = &self->adapter.config.exclusions;
    if (!self->source.gguf || *lora->target_modules)
        return true;
    for (int i = 0; i < self->model.shape.parameter_count; i++) {
        const parameter_shape *shape = &self->model.parameters[i].shape;
        if (path_has_suffix(shape->name, ".kv_b_proj.weight") && !shape->stored.leads)
            adapter_list_module(exclusions, NAMING_TEXT, shape->name);
    }
    return buffer_check(&exclusions->text, error);
}

bool loaded_add_adapter(loaded_model *self, const lora_settings *lora, osp_error *error) {
    if (lora->rank > ADAPTER_RANK_LIMIT)
        return FAIL(error, OSP_ERROR_USAGE, "--lora-rank is %lld, but must be at most %d",
                    (long long)lora->rank, ADAPTER_RANK_LIMIT);
    adapter_config config;
    const char *targets = *lora->target_modules ? lora->target_modules : "all-linear";
    if (!adapter_config_new(&config, targets, lora->target_parameters, self->model.shape.family,
                            error))
        return false;
    config.rank = (int)lora->rank;
    config.alpha = lora->alpha;
    config.dropout = lora->dropout;
    self->adapter.config = config;
    if (spare_latents(self, lora, error) && adapt(self, lora, error))
        return true;
    adapter_config_free(&self->adapter.config);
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
    return loaded_set_vocabulary(self, found->form.rows, error) ||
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
    return (!by_name || loaded_bind_held(self, from, name.text, target, error)) &&
           (!by_head || source_bind(&self->source, from, head.text, target, error));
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
    if (self->adapter.towers.size)
        notify(loaded_listener(self),
               "%s also adapts a vision or audio tower, which text does not pass through",
               weights_file_path(from.index, 0));
    return true;
}

// An export keeps them as they are, and knows only the text model's targets.
static bool check_patterns(const loaded_model *self, osp_error *error) {
    const adapter_config *config = &self->adapter.config;
    return !(config->ranks.values || config->alphas.values) ||
           (config->naming == own_naming(self) && !self->adapter.towers.size) ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s has a rank_pattern or an alpha_pattern, and also a tower's factors or another "
                "model's names; merge it with PEFT's merge_and_unload, and use the result",
                self->adapter.folder.text);
}

static bool refuse_leftovers(const weights *index, osp_error *error) {
    const tensor_names unused = weights_unused(index);
    return !*unused.text || FAIL(error, OSP_ERROR_UNSUPPORTED,
                                 "%s holds tensors that have no place in this model, as "
                                 "adapter_config.json adapts it: %s",
                                 weights_file_path(index, 0), unused.text);
}

static bool bind_tensors(loaded_model *self, weights *index, osp_error *error) {
    model *whole = &self->model;
    weight_files from;
    self->adapter.config.naming = naming_in(index);
    self->adapter.made_on_wrapper = self->adapter.config.naming != NAMING_TEXT;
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
        if (!(each->is_factor ? loaded_bind_held(self, from, each->shape.name, each, error)
                              : bind_whole(self, from, i, error)))
            return false;
    }
    return keep_towers(self, from, error) && check_patterns(self, error) &&
           refuse_leftovers(index, error) && loaded_sort_held(self, error) &&
           spell_out_modules(self, error);
}

bool loaded_bind_adapter(loaded_model *self, osp_error *error) {
    const char *folder = self->adapter.folder.text;
    if (!adapter_config_read(&self->adapter.config, folder, self->model.shape.family, error))
        return false;
    path_text path = path_join(folder, ADAPTER_WEIGHTS_FILE),
              pickled = path_join(folder, ADAPTER_PICKLE_FILE);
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
