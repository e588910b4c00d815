#include "formats/adapter.h"

#include "base/fields.h"
#include "base/sizes.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { MATCH_STEP_LIMIT = 100000, MATCH_HEAP_LIMIT_KIB = 1024 }; // for one name

// ---- Sets of modules ----

static void add_name(module_set *set, const char *name, size_t bytes) {
    buffer_append(&set->text, name, bytes);
    buffer_append(&set->text, "", 1);
}

static const char *next_name(const module_set *set, const char *name) {
    name = name ? name + strlen(name) + 1 : set->text.data;
    return name && name < set->text.data + set->text.size ? name : NULL;
}

static void add_names(module_set *set, const char *names) {
    for (names += strspn(names, ", "); *names; names += strspn(names, ", ")) {
        const size_t bytes = strcspn(names, ", ");
        add_name(set, names, bytes);
        names += bytes;
    }
}

static bool set_pattern(module_set *set, const char *expression, osp_error *error) {
    int code;
    PCRE2_SIZE offset;
    buffer_append_text(&set->text, expression);
    set->pattern = pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED,
                                 PCRE2_ANCHORED | PCRE2_ENDANCHORED, &code, &offset, NULL);
    if (set->pattern)
        return true;
    if (code == PCRE2_ERROR_HEAP_FAILED)
        return FAIL_MEMORY(error);
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(code, cause, sizeof cause);
    return FAIL(error, OSP_ERROR_INPUT, "\"%.200s\" is not a regular expression: %s", expression,
                (const char *)cause);
}

static bool matches(module_set *set, const char *module, size_t bytes) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    int outcome = PCRE2_ERROR_NOMEMORY;
    if (match && limits) {
        pcre2_set_match_limit(limits, MATCH_STEP_LIMIT);
        pcre2_set_heap_limit(limits, MATCH_HEAP_LIMIT_KIB);
        outcome = pcre2_match(set->pattern, (PCRE2_SPTR)module, bytes, 0, 0, match, limits);
    }
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    set->fault = outcome < PCRE2_ERROR_NOMATCH ? outcome : 0;
    return outcome >= 0;
}

static bool has_module(module_set *set, const char *module, size_t bytes) {
    if (set->pattern)
        return !set->fault && matches(set, module, bytes);
    for (const char *name = next_name(set, NULL); name; name = next_name(set, name)) {
        const size_t length = strlen(name);
        if (length <= bytes && memcmp(module + bytes - length, name, length) == 0 &&
            (length == bytes || module[bytes - length - 1] == '.'))
            return true;
    }
    return false;
}

static json_object *modules_to_json(const module_set *set) {
    if (set->pattern)
        return json_object_new_string(buffer_text(&set->text));
    json_object *list = set->text.size ? json_object_new_array() : NULL;
    for (const char *name = next_name(set, NULL); list && name; name = next_name(set, name)) {
        json_object *item = json_object_new_string(name);
        if (!item || !json_push(list, item)) {
            json_object_put(list);
            return NULL;
        }
    }
    return list;
}

static void free_modules(module_set *set) {
    pcre2_code_free(set->pattern);
    buffer_free(&set->text);
}

// ---- Ranks and alphas of single targets ----

static void read_pattern(value_pattern *self, const fields *config, const char *key, bool is_rank) {
    const fields values = fields_child(config, key);
    if (!fields_is_set(config, key) || !fields_ok(config))
        return;
    self->values = json_object_get(values.object);
    json_object_iter entry;
    json_object_object_foreachC(values.object, entry) {
        const double value = fields_number_of(entry.val);
        if (!(is_rank ? value >= 1 && value <= ADAPTER_RANK_LIMIT && value == floor(value)
                      : value >= 0 && value <= 1e9))
            fields_reject(config, key, OSP_ERROR_INPUT, "that of %.100s is out of range",
                          entry.key);
        if (!fields_ok(config))
            return;
        buffer whole = {0};
        module_set set = {0};
        buffer_format(&whole, "(.*\\.)?(%s)", entry.key);
        if (buffer_check(&whole, config->error) && set_pattern(&set, whole.data, config->error))
            buffer_append(&self->keys, &set, sizeof set);
        buffer_free(&whole);
        if (!fields_ok(config) || !buffer_check(&self->keys, config->error)) {
            free_modules(&set);
            error_prefix(config->error, "%s", key);
        }
    }
}

// The first key that fits decides.
static double pattern_value(value_pattern *self, const char *name, double fallback) {
    if (!self->values)
        return fallback;
    module_set *key = BUFFER_ITEMS(&self->keys, module_set);
    json_object_iter entry;
    json_object_object_foreachC(self->values, entry) {
        if (has_module(key++, name, strlen(name)))
            return json_object_get_double(entry.val);
    }
    return fallback;
}

static const module_set *find_fault(const value_pattern *self, const module_set *fallback) {
    for (int64_t i = 0; i < BUFFER_COUNT(&self->keys, module_set); i++)
        if (BUFFER_ITEMS(&self->keys, module_set)[i].fault)
            return &BUFFER_ITEMS(&self->keys, module_set)[i];
    return fallback;
}

static void free_pattern(value_pattern *self) {
    for (int64_t i = 0; i < BUFFER_COUNT(&self->keys, module_set); i++)
        free_modules(&BUFFER_ITEMS(&self->keys, module_set)[i]);
    buffer_free(&self->keys);
    json_object_put(self->values);
}

// ---- The config ----

static const char *default_targets(const char *family) {
    return strcmp(family, "gpt2") == 0    ? "c_attn"
           : strcmp(family, "bloom") == 0 ? "query_key_value"
           : strcmp(family, "phi3") == 0  ? "qkv_proj" // PEFT has no default here
                                          : "q_proj,v_proj";
}

static bool finish(adapter_config *self, bool ok, const char *family, osp_error *error) {
    if (ok && !self->all_linear && !self->targets.text.size && !self->parameters.text.size)
        add_names(&self->targets, default_targets(family));
    if (ok && buffer_check(&self->targets.text, error) &&
        buffer_check(&self->parameters.text, error) &&
        buffer_check(&self->exclusions.text, error) && buffer_check(&self->saved.text, error))
        return true;
    adapter_config_free(self);
    return false;
}

bool adapter_config_new(adapter_config *self, const char *targets, const char *parameters,
                        const char *family, osp_error *error) {
    *self = (adapter_config){.all_linear = strcasecmp(targets, "all-linear") == 0};
    add_names(&self->parameters, parameters);
    bool ok = true;
    if (strpbrk(targets, "*+?|()[]{}^$\\"))
        ok = set_pattern(&self->targets, targets, error);
    else if (!self->all_linear)
        add_names(&self->targets, targets);
    if (!ok)
        error->status = OSP_ERROR_USAGE;
    return finish(self, ok, family, error);
}

static void read_modules(module_set *set, const fields *config, const char *key) {
    json_object *value = fields_value(config, key);
    if (!value || !fields_ok(config))
        return;
    if (json_object_is_type(value, json_type_string)) {
        if (!set_pattern(set, json_object_get_string(value), config->error))
            error_prefix(config->error, "%s", key);
        return;
    }
    bool ok = json_object_is_type(value, json_type_array);
    for (size_t i = 0; ok && i < json_object_array_length(value); i++) {
        json_object *name = json_object_array_get_idx(value, i);
        ok = json_object_is_type(name, json_type_string);
        if (ok)
            add_name(set, json_object_get_string(name), strlen(json_object_get_string(name)));
    }
    if (!ok)
        fields_reject(config, key, OSP_ERROR_INPUT, "it must be a string or a list of names");
}

static bool is_among(const char *name, const char *const *names) {
    while (*names && strcmp(name, *names) != 0)
        names++;
    return *names != NULL;
}

// Each variant of LoRA has a key of its own, and PEFT keeps adding them. So every key that is set
// must be one that we obey, or one known to leave a trained adapter's results alone.
static void refuse_variants(const fields *config) {
    static const char *const understood[] = {"r",
                                             "lora_alpha",
                                             "lora_dropout",
                                             "use_rslora",
                                             "target_modules",
                                             "target_parameters",
                                             "rank_pattern",
                                             "alpha_pattern",
                                             "exclude_modules",
                                             "modules_to_save",
                                             "peft_type",
                                             "task_type",
                                             "bias",
                                             "init_lora_weights",
                                             "fan_in_fan_out",
                                             "base_model_name_or_path",
                                             "revision",
                                             "peft_version",
                                             "auto_mapping",
                                             "inference_mode",
                                             "layers_pattern",
                                             "megatron_core",
                                             "qalora_group_size",
                                             "eva_config",
                                             "runtime_config",
                                             "ensure_weight_tying",
                                             "merge_weights",
                                             NULL};
    // Texts of init_lora_weights. Any other makes PEFT rewrite the base model's weights on
    // loading.
    static const char *const harmless_starts[] = {"gaussian", "eva", "orthogonal", NULL};
    // These turn their variant on even when they are empty.
    static const char *const switches[] = {"arrow_config", "kasa_config",   "monteclora_config",
                                           "use_bdlora",   "velora_config", NULL};
    const char *remedy = "Overspill has plain LoRA only; merge this adapter into its model with "
                         "PEFT's merge_and_unload, and use the result";

    if (strcmp(fields_text(config, "peft_type", "LORA"), "LORA") != 0)
        fields_reject(config, "peft_type", OSP_ERROR_UNSUPPORTED, "%s", remedy);
    if (strcmp(fields_text(config, "task_type", "CAUSAL_LM"), "CAUSAL_LM") != 0)
        fields_reject(config, "task_type", OSP_ERROR_UNSUPPORTED, "Overspill runs CAUSAL_LM only");
    if (strcmp(fields_text(config, "bias", "none"), "none") != 0)
        fields_reject(config, "bias", OSP_ERROR_UNSUPPORTED, "%s", remedy);
    json_object *start = fields_value(config, "init_lora_weights");
    if (start && !json_object_is_type(start, json_type_boolean) &&
        !is_among(fields_text(config, "init_lora_weights", ""), harmless_starts))
        fields_reject(config, "init_lora_weights", OSP_ERROR_UNSUPPORTED, "%s", remedy);
    // layer 0 counts as set
    if (json_object_is_type(fields_value(config, "layers_to_transform"), json_type_int))
        fields_reject(config, "layers_to_transform", OSP_ERROR_UNSUPPORTED, "%s", remedy);

    json_object_iter entry;
    json_object_object_foreachC(config->object, entry) {
        bool is_on =
            fields_is_set(config, entry.key) ||
            (is_among(entry.key, switches) && json_object_is_type(entry.val, json_type_object));
        if (is_on && !is_among(entry.key, understood))
            fields_reject(config, entry.key, OSP_ERROR_UNSUPPORTED, "%s", remedy);
    }
}

static void read_names(module_set *set, const fields *config, const char *key) {
    json_object *list = fields_value(config, key);
    if (list && !json_object_is_type(list, json_type_array))
        fields_reject(config, key, OSP_ERROR_INPUT, "it must be a list of names");
    read_modules(set, config, key);
}

static void read_saved_modules(adapter_config *self, const fields *config) {
    read_names(&self->saved, config, "modules_to_save");
    // PEFT knows the tied modules by these two names alone.
    static const char *const tied[] = {"embed_tokens", "lm_head", NULL};
    bool asked = fields_flag(config, "ensure_weight_tying", false);
    for (const char *name = NULL; asked && (name = next_name(&self->saved, name));) {
        const char *dot = strrchr(name, '.');
        self->keeps_tying |= is_among(dot ? dot + 1 : name, tied);
    }
}

static bool read_object(adapter_config *self, json_object *object, osp_error *error) {
    const fields config = fields_begin(object, error);
    refuse_variants(&config);
    self->rank = fields_integer(&config, "r", 8, 1, ADAPTER_RANK_LIMIT);
    self->alpha = fields_number(&config, "lora_alpha", 8, 0, 1e9);
    self->dropout = fields_number(&config, "lora_dropout", 0, 0, 0.99);
    self->rank_stabilized = fields_flag(&config, "use_rslora", false);
    json_object *targets = fields_value(&config, "target_modules");
    self->all_linear = json_object_is_type(targets, json_type_string) &&
                       strcasecmp(json_object_get_string(targets), "all-linear") == 0;
    if (!self->all_linear)
        read_modules(&self->targets, &config, "target_modules");
    read_modules(&self->exclusions, &config, "exclude_modules");
    read_names(&self->parameters, &config, "target_parameters");
    if (self->parameters.text.size && self->dropout > 0)
        fields_reject(&config, "lora_dropout", OSP_ERROR_INPUT,
                      "target_parameters has no dropout, in PEFT or here");
    read_pattern(&self->ranks, &config, "rank_pattern", true);
    read_pattern(&self->alphas, &config, "alpha_pattern", false);
    read_saved_modules(self, &config);
    return fields_ok(&config);
}

bool adapter_config_read(adapter_config *self, const char *folder, const char *family,
                         osp_error *error) {
    *self = (adapter_config){0};
    path_text path = path_join(folder, ADAPTER_CONFIG_FILE);
    json_object *object = NULL;
    const bool ok = json_read_file(path.text, &object, error) &&
                    (read_object(self, object, error) || FAIL_WITHIN(error, "%s", path.text));
    json_object_put(object);
    return finish(self, ok, family, error);
}

bool adapter_read_base(const char *folder, path_text *base, osp_error *error) {
    path_text path = path_join(folder, ADAPTER_CONFIG_FILE);
    json_object *object = NULL;
    if (!json_read_file(path.text, &object, error))
        return false;
    const fields config = fields_begin(object, error);
    const char *name = fields_text(&config, "base_model_name_or_path", "");
    const char *revision = fields_text(&config, "revision", "");
    *base = path_format("%s%s%s", name, *name && *revision ? "@" : "", *name ? revision : "");
    json_object_put(object);
    return fields_ok(&config) || FAIL_WITHIN(error, "%s", path.text);
}

void adapter_config_free(adapter_config *self) {
    free_modules(&self->targets);
    free_modules(&self->exclusions);
    free_modules(&self->saved);
    free_modules(&self->parameters);
    free_pattern(&self->ranks);
    free_pattern(&self->alphas);
    *self = (adapter_config){0};
}

// PEFT declares alpha an integer, and other readers hold it to that.
static json_object *number_to_json(double value) {
    return value == floor(value) ? json_object_new_int64((int64_t)value)
                                 : json_object_new_double(value);
}

bool adapter_config_format(const adapter_config *self, const char *base_model, bool transposed,
                           buffer *text, osp_error *error) {
    const size_t name_bytes = strcspn(base_model, self->base_on_hub ? "@" : "");
    const char *revision = base_model[name_bytes] ? base_model + name_bytes + 1 : NULL;
    json_object *object = json_object_new_object();
    const struct {
        const char *key;
        json_object *value;
        bool is_null;
    } entries[] = {
        {"peft_type", .value = json_object_new_string("LORA")},
        {"task_type", .value = json_object_new_string("CAUSAL_LM")},
        {"base_model_name_or_path",
         .value = json_object_new_string_len(base_model, (int)name_bytes)},
        {"revision", revision ? json_object_new_string(revision) : NULL, !revision},
        {"r", .value = json_object_new_int(self->rank)},
        {"lora_alpha", .value = number_to_json(self->alpha)},
        {"lora_dropout", .value = json_object_new_double(self->dropout)},
        {"use_rslora", .value = json_object_new_boolean(self->rank_stabilized)},
        {"target_modules",
         .value = self->all_linear ? json_object_new_string("all-linear")
                  : self->targets.text.size
                      ? modules_to_json(&self->targets)
                      : json_object_new_array()}, // null would mean PEFT's default
        {"exclude_modules", modules_to_json(&self->exclusions), !self->exclusions.text.size},
        {"modules_to_save", modules_to_json(&self->saved), !self->saved.text.size},
        {"fan_in_fan_out", .value = json_object_new_boolean(transposed)},
        {"bias", .value = json_object_new_string("none")},
        {"inference_mode", .value = json_object_new_boolean(true)},
    };
    for (int i = 0; i < COUNT_OF(entries); i++)
        text->failed |= !(entries[i].value || entries[i].is_null) ||
                        !json_put(object, entries[i].key, entries[i].value);
    // Older PEFT does not know some of these keys.
    const struct {
        const char *key;
        json_object *value;
        bool is_set;
    } rare[] = {
        {"ensure_weight_tying", self->keeps_tying ? json_object_new_boolean(true) : NULL,
         self->keeps_tying},
        {"target_parameters", modules_to_json(&self->parameters), self->parameters.text.size},
        {"rank_pattern", json_object_get(self->ranks.values), self->ranks.values},
        {"alpha_pattern", json_object_get(self->alphas.values), self->alphas.values},
    };
    for (int i = 0; i < COUNT_OF(rare); i++)
        text->failed |= rare[i].is_set && !json_put_new(object, rare[i].key, rare[i].value);
    json_append(text, object, JSON_INDENTED);
    buffer_append_text(text, "\n");
    json_object_put(object);
    return buffer_check(text, error);
}

static double scale_of(const adapter_config *self, double alpha, int rank) {
    return alpha / (self->rank_stabilized ? sqrt(rank) : rank);
}

double adapter_scale(const adapter_config *self) {
    return scale_of(self, self->alpha, self->rank);
}

// ---- Names ----

static adapter_name module_of(adapter_naming naming, const char *parameter_name) {
    const bool nested = naming == NAMING_MULTIMODAL && !strncmp(parameter_name, "model.", 6);
    const char *start = nested                              ? "model.language_model."
                        : naming == NAMING_EARLY_MULTIMODAL ? "language_model."
                                                            : "";
    const char *rest = parameter_name + (nested ? 6 : 0);
    adapter_name module;
    snprintf(module.text, sizeof module.text, "%s%.*s", start, (int)(strrchr(rest, '.') - rest),
             rest);
    return module;
}

static path_text parameter_path(adapter_naming naming, const char *parameter_name) {
    return path_format("%s%s", module_of(naming, parameter_name).text,
                       strrchr(parameter_name, '.'));
}

bool adapter_targets_parameter(adapter_config *self, const char *parameter_name) {
    const path_text path = parameter_path(self->naming, parameter_name);
    return has_module(&self->parameters, path.text, strlen(path.text));
}

factor_form adapter_factor_form(adapter_config *self, const char *weight_name, bool by_parameter) {
    path_text name = parameter_path(self->naming, weight_name);
    if (!by_parameter)
        *strrchr(name.text, '.') = 0;
    const int rank = (int)pattern_value(&self->ranks, name.text, self->rank);
    const double alpha = pattern_value(&self->alphas, name.text, self->alpha);
    return (factor_form){rank, scale_of(self, alpha, rank)};
}

bool adapter_saves(adapter_config *self, const char *parameter_name) {
    const adapter_name module = module_of(self->naming, parameter_name);
    for (size_t bytes = 1; module.text[bytes - 1]; bytes++) // the module, and those around it
        if (strchr(".", module.text[bytes]) && has_module(&self->saved, module.text, bytes))
            return true;
    return false;
}

bool adapter_targets(adapter_config *self, const char *weight_name, bool is_projection) {
    const adapter_name module = module_of(self->naming, weight_name);
    const size_t bytes = strlen(module.text);
    return (self->all_linear ? is_projection : has_module(&self->targets, module.text, bytes)) &&
           !has_module(&self->exclusions, module.text, bytes) && !adapter_saves(self, weight_name);
}

bool adapter_check_targets(const adapter_config *self, osp_error *error) {
    const module_set *set = self->targets.fault ? &self->targets : &self->exclusions;
    set = find_fault(&self->ranks, find_fault(&self->alphas, set));
    if (set->fault == PCRE2_ERROR_NOMEMORY)
        return FAIL_MEMORY(error);
    return !set->fault ||
           FAIL(error, OSP_ERROR_INPUT, "LoRA's regular expression \"%.200s\" backtracks too much",
                set->text.data);
}

adapter_naming adapter_naming_of(const char *tensor_name) {
    return strstr(tensor_name, "language_model.model.") ||
                   strstr(tensor_name, "language_model.lm_head.")
               ? NAMING_EARLY_MULTIMODAL
           : strstr(tensor_name, "language_model.") ? NAMING_MULTIMODAL
                                                    : NAMING_TEXT;
}

void adapter_list_module(module_set *set, adapter_naming naming, const char *parameter_name) {
    const adapter_name module = module_of(naming, parameter_name);
    add_name(set, module.text, strlen(module.text));
}

void adapter_list_parameter(module_set *set, adapter_naming naming, const char *parameter_name) {
    const path_text path = parameter_path(naming, parameter_name);
    add_name(set, path.text, strlen(path.text));
}

void adapter_list_tower_module(adapter_config *self, module_set *targets, module_set *saved,
                               const char *tensor_name) {
    // Versions of transformers differ in the path that leads to the tower's encoder.
    const char *encoder = strstr(tensor_name, ".encoder.");
    const char *path = tensor_name + strlen("base_model.model."),
               *start = encoder ? encoder + 1 : path;
    const char *factor = strstr(start, ".lora_A.");
    if (factor)
        add_name(targets, start, (size_t)(factor - start));
    for (const char *end = strchr(path, '.'); end; end = strchr(end + 1, '.')) {
        const char *begin = end > start ? start : path;
        if (has_module(&self->saved, path, (size_t)(end - path)) &&
            !has_module(saved, path, (size_t)(end - path)))
            add_name(saved, begin, (size_t)(end - begin));
    }
}

bool adapter_replace_modules(adapter_config *self, adapter_naming naming, module_set targets,
                             module_set parameters, module_set saved, osp_error *error) {
    free_modules(&self->parameters);
    free_modules(&self->targets);
    free_modules(&self->exclusions);
    free_modules(&self->saved);
    self->targets = targets;
    self->parameters = parameters;
    self->exclusions = (module_set){0};
    self->saved = saved;
    self->naming = naming;
    self->all_linear = false;
    return buffer_check(&targets.text, error) && buffer_check(&parameters.text, error) &&
           buffer_check(&saved.text, error);
}

adapter_name adapter_tensor_name(adapter_naming naming, const char *parameter_name,
                                 const char *part) {
    adapter_name name;
    snprintf(name.text, sizeof name.text, "base_model.model.%.100s%s%s",
             module_of(naming, parameter_name).text, part, strrchr(parameter_name, '.'));
    return name;
}

adapter_name adapter_factor_name(adapter_naming naming, const char *weight_name, bool inner,
                                 const char *factor) {
    adapter_name name;
    snprintf(name.text, sizeof name.text, "base_model.model.%.100s%s%.16s.weight",
             module_of(naming, weight_name).text, inner ? ".base_layer" : "", factor);
    return name;
}
