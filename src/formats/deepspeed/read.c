#include "formats/deepspeed.h"

#include "base/decimal.h"
#include "base/sizes.h"
#include "base/spelling.h"
#include "formats/deepspeed/keys.h"
#include "formats/hjson.h"

#include <math.h>
#include <string.h>
#include <strings.h>

// json-c takes some 300 bytes for each byte of "{},{},...", and that has to fit the least budget.
enum { FILE_LIMIT_BYTES = 64 * 1024, PATH_BYTES = 160, LISTED_BYTES = 1500 };

typedef struct {
    deepspeed_config *config;
    bool training, for_module;
    buffer unneeded, unknown, remarks; // parts of the notice
    osp_error *error;
} reader;

static const char *text_of(json_object *value) {
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : "";
}

static bool is_auto(json_object *value) {
    return !strcasecmp(text_of(value), "auto");
}

// Numbers and switches may stand in quotes, as DeepSpeed's typed blocks allow.
static double number_of(json_object *value) {
    if (json_object_is_type(value, json_type_double))
        return json_object_get_double(value);
    char *end;
    double number = decimal_parse(text_of(value), &end);
    return *text_of(value) && !*end ? number : NAN;
}

// 1, 0, or anything else if the value is no switch.
static double truth_of(json_object *value) {
    if (json_object_is_type(value, json_type_boolean))
        return json_object_get_boolean(value);
    if (!strcasecmp(text_of(value), "true"))
        return 1;
    return !strcasecmp(text_of(value), "false") ? 0 : number_of(value);
}

// A block's own "enabled" decides; without one, that of any block inside it.
static bool is_enabled(json_object *value, bool outermost) {
    json_object *enabled;
    if (!json_object_is_type(value, json_type_object))
        return outermost && value && !is_auto(value) && truth_of(value) != 0;
    if (json_object_object_get_ex(value, "enabled", &enabled))
        return is_enabled(enabled, true);
    json_object_object_foreach(value, key, inner) {
        if (key && is_enabled(inner, false))
            return true;
    }
    return false;
}

static bool is_empty(json_object *value) {
    return !value || truth_of(value) == 0 ||
           (json_object_is_type(value, json_type_object) && !json_object_object_length(value));
}

static bool refuse(reader *self, osp_status status, const char *path, json_object *value,
                   const char *complaint, const char *detail) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    return FAIL(self->error, status, "%s is %.120s%s, but %s%s", path, text,
                strlen(text) > 120 ? "..." : "", complaint, detail);
}

static bool breaks_rule(reader *self, const key_rule *rule, json_object *value, const char *must) {
    return refuse(self, OSP_ERROR_INPUT, rule->path, value, "must be ", must);
}

// Each name follows a space and has a comma after it, so that a search finds it whole.
static void list_key(buffer *list, const char *name, const char *hint) {
    char entry[2 * PATH_BYTES];
    snprintf(entry, sizeof entry, " %.120s%s,", name, hint);
    if (list->size < LISTED_BYTES && !strstr(buffer_text(list), entry))
        buffer_append_text(list, entry);
}

static bool set_key(reader *self, const key_rule *rule, deepspeed_key *key, double value) {
    if (key->state == KEY_SET && key->value != value) {
        if (key->path == rule->path)
            return FAIL(self->error, OSP_ERROR_INPUT,
                        "%s is given in two spellings, with different values", rule->path);
        return FAIL(self->error, OSP_ERROR_INPUT, "%s contradicts %s", rule->path, key->path);
    }
    *key = (deepspeed_key){KEY_SET, value, rule->path};
    return true;
}

static bool read_number(reader *self, const key_rule *rule, deepspeed_key *key,
                        json_object *value) {
    if (is_auto(value)) {
        *key = (deepspeed_key){KEY_AUTO, 0, rule->path};
        return true;
    }
    if (rule->role == KEY_SWITCH)
        return truth_of(value) == 0 || truth_of(value) == 1
                   ? set_key(self, rule, key, truth_of(value))
                   : breaks_rule(self, rule, value, "true, false or \"auto\"");
    return range_holds(rule->range, number_of(value))
               ? set_key(self, rule, key, number_of(value))
               : breaks_rule(self, rule, value, range_rule(rule->range));
}

static bool read_betas(reader *self, const key_rule *rule, deepspeed_key *keys,
                       json_object *value) {
    bool pair = json_object_is_type(value, json_type_array) && json_object_array_length(value) == 2;
    for (size_t i = 0; i < 2; i++)
        if ((!pair && !is_auto(value)) ||
            !read_number(self, rule, &keys[i], pair ? json_object_array_get_idx(value, i) : value))
            return breaks_rule(self, rule, value, "a list of two numbers from 0 to below 1");
    return true;
}

static bool read_choice(reader *self, const key_rule *rule, deepspeed_key *key,
                        json_object *value) {
    const deepspeed_config *config = self->config;
    bool is_type = key == &config->optimizer || key == &config->scheduler;
    if (!is_type && is_auto(value))
        return true;
    char names[80] = "";
    for (int i = 0; rule->choices[i]; i++) {
        if (!strcasecmp(text_of(value), rule->choices[i]))
            return set_key(self, rule, key, i);
        const char *joint = !i ? "" : rule->choices[i + 1] ? ", " : " or ";
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", joint,
                 rule->choices[i]);
    }
    if (key == &config->warmup_type) {
        buffer_format(&self->remarks, "; %s is unknown, which DeepSpeed takes for \"log\"",
                      rule->path);
        return true;
    }
    if (is_type)
        return refuse(self, OSP_ERROR_UNSUPPORTED, rule->path, value, "Overspill needs ", names);
    return breaks_rule(self, rule, value, names);
}

static bool read_path(reader *self, const key_rule *rule, char *path, json_object *value) {
    size_t bytes = strlen(text_of(value));
    if (!json_object_is_type(value, json_type_string) ||
        bytes != (size_t)json_object_get_string_len(value) ||
        bytes >= sizeof self->config->offload_param.nvme_path)
        return breaks_rule(self, rule, value, "the path of a folder");
    if (!is_auto(value) && strcasecmp(text_of(value), "none") != 0) // what accelerate writes
        memcpy(path, text_of(value), bytes + 1);
    return true;
}

static bool read_block(reader *self, const char *block, json_object *object);

static bool read_nested(reader *self, const key_rule *rule, json_object *value) {
    if (json_object_is_type(value, json_type_object))
        return read_block(self, rule->path, value);
    // The oldest spelling of stage 1 is "zero_optimization": true.
    if (!strcmp(rule->path, "zero_optimization") && json_object_is_type(value, json_type_boolean))
        return set_key(self, rule, &self->config->zero_stage, truth_of(value));
    return breaks_rule(self, rule, value, "an object");
}

static bool read_unobeyed(reader *self, const key_rule *rule, const char *name,
                          json_object *value) {
    if ((rule->role == KEY_REFUSED_IF_ON && is_enabled(value, true)) ||
        (rule->role == KEY_REFUSED_IF_OFF && truth_of(value) == 0) ||
        (rule->role == KEY_REFUSED && !is_empty(value)))
        return refuse(self, OSP_ERROR_UNSUPPORTED, rule->path, value,
                      "that changes the result in a way that Overspill does not support", "");
    list_key(&self->unneeded, name, "");
    return true;
}

static bool read_known(reader *self, const key_rule *rule, const char *name, json_object *value) {
    void *field = (char *)self->config + rule->offset;
    if (!self->training && !rule->for_inference) {
        list_key(&self->unneeded, name, "");
        return true;
    }
    switch (rule->role) {
    case KEY_NUMBER:
    case KEY_SWITCH:
        return read_number(self, rule, field, value);
    case KEY_BETAS:
        return read_betas(self, rule, field, value);
    case KEY_CHOICE:
        return read_choice(self, rule, field, value);
    case KEY_PATH:
        return read_path(self, rule, field, value);
    case KEY_OLD_OFFLOAD:
        return !is_enabled(value, true) || set_key(self, rule, field, DEEPSPEED_CPU);
    case KEY_BLOCK:
        return read_nested(self, rule, value);
    default:
        return read_unobeyed(self, rule, name, value);
    }
}

// The rest of `path` if it names a key directly in `block`, which is "" for the top; else NULL.
static const char *name_within(const char *path, const char *block) {
    size_t bytes = strlen(block);
    if (bytes && (strncmp(path, block, bytes) != 0 || path[bytes++] != '.'))
        return NULL;
    return strchr(path + bytes, '.') ? NULL : path + bytes;
}

static const char *modern_spelling(const char *block, const char *name) {
    if (!strcmp(block, "zero_optimization") && !strncmp(name, "stage3_", strlen("stage3_")))
        return name + strlen("stage3_");
    return !*block && !strcmp(name, "bfloat16") ? "bf16" : name;
}

static bool has_type(const char *block) {
    return !strcmp(block, "optimizer") || !strcmp(block, "scheduler");
}

static bool read_member(reader *self, const char *block, const char *name, json_object *value) {
    spelling suggestion = {.typed = modern_spelling(block, name)};
    for (const key_rule *rule = deepspeed_keys; rule->path; rule++) {
        if (rule->for_module && !self->for_module)
            continue;
        const char *known = name_within(rule->path, block);
        if (known && !strcmp(known, suggestion.typed))
            return !value || read_known(self, rule, name, value);
        if (known)
            spelling_consider(&suggestion, known);
    }
    char path[PATH_BYTES], hint[PATH_BYTES] = "";
    snprintf(path, sizeof path, "%s%s%s", block, *block ? "." : "", name);
    if (suggestion.meant)
        snprintf(hint, sizeof hint, " (did you mean %s?)", suggestion.meant);
    if (*block && !has_type(block) && self->training) // where DeepSpeed refuses it too
        return refuse(self, OSP_ERROR_INPUT, path, value, "there is no such key", hint);
    list_key(&self->unknown, path, hint);
    return true;
}

static bool read_block(reader *self, const char *block, json_object *object) {
    // "type" is read first, since an unsupported type explains any trouble with its parameters.
    bool typed = has_type(block);
    json_object *type = json_object_object_get(object, "type");
    if (typed && !type && json_object_object_length(object))
        return FAIL(self->error, OSP_ERROR_INPUT, "%s.type is missing", block);
    if (typed && !read_member(self, block, "type", type))
        return false;
    json_object_object_foreach(object, name, value) {
        if (!read_member(self, block, name, value))
            return false;
    }
    return true;
}

static bool check_scheduler(const deepspeed_config *config, osp_error *error) {
    if (!config->scheduler.state)
        return true;
    int type = (int)config->scheduler.value;
    bool cosine = type == DEEPSPEED_WARMUP_COSINE;
    const deepspeed_key foreign[] = {
        cosine ? config->warmup_min_lr : config->warmup_min_ratio,
        cosine ? config->warmup_max_lr : config->cos_min_ratio,
        type == DEEPSPEED_WARMUP ? config->total_num_steps : (deepspeed_key){0},
    };
    for (int i = 0; i < COUNT_OF(foreign); i++)
        if (foreign[i].state == KEY_SET)
            return FAIL(error, OSP_ERROR_INPUT, "%s is %s, but this scheduler.type has no such key",
                        foreign[i].path, decimal_format(foreign[i].value).text);
    return true;
}

static bool check_together(const deepspeed_config *config, osp_error *error) {
    if (key_or(config->fp16, 0) && key_or(config->bf16, 0))
        return FAIL(error, OSP_ERROR_INPUT,
                    "fp16.enabled and bf16.enabled are both true, but at most one may be");
    return check_scheduler(config, error);
}

static void give_notice(reader *self, const char *name, const osp_observer *observer) {
    if (self->unknown.size)
        buffer_format(&self->remarks, "; unknown and ignored:%.*s", (int)self->unknown.size - 1,
                      self->unknown.data);
    if (self->unneeded.size)
        buffer_format(&self->remarks, "; not needed:%.*s", (int)self->unneeded.size - 1,
                      self->unneeded.data);
    if (self->remarks.size)
        notify(observer, "%s:%s", name, self->remarks.data + 1);
}

static bool read_text(const char *path, buffer *text, osp_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return FAIL_SYSTEM(error, "cannot open it");
    buffer_append_file(text, file, FILE_LIMIT_BYTES);
    bool ok = (!ferror(file) || FAIL_SYSTEM(error, "cannot read it")) && buffer_check(text, error);
    fclose(file);
    if (ok && text->size > FILE_LIMIT_BYTES)
        return FAIL(error, OSP_ERROR_INPUT, "it is longer than %s",
                    size_format(FILE_LIMIT_BYTES).text);
    return ok && (strlen(text->data) == text->size ||
                  FAIL(error, OSP_ERROR_INPUT, "it is not UTF-8 text"));
}

static bool is_inline(const char *source) {
    return source[strspn(source, " \t\r\n")] == '{';
}

const char *deepspeed_source_name(const char *source) {
    return is_inline(source) ? "the DeepSpeed configuration" : source;
}

// Finds a key that would change the result on several ranks. In DeepSpeed, a "sum" leaves the
// ranks' gradients unaveraged, and autotp_size shrinks the batch.
static const char *key_for_one_rank(json_object *root) {
    const char *op = json_object_get_string(json_object_object_get(root, "gradient_allreduce_op"));
    json_object *parallel = json_object_object_get(root, "tensor_parallel");
    if (op && !strcmp(op, "sum"))
        return "gradient_allreduce_op";
    return json_object_get_int64(json_object_object_get(parallel, "autotp_size")) > 1
               ? "tensor_parallel.autotp_size"
               : NULL;
}

bool deepspeed_read(deepspeed_config *config, const char *source, bool training, bool for_module,
                    const osp_observer *observer, osp_error *error) {
    *config = (deepspeed_config){0};
    reader self = {
        .config = config, .training = training, .for_module = for_module, .error = error};
    buffer text = {0};
    json_object *root = NULL;
    bool ok = (is_inline(source) || read_text(source, &text, error)) &&
              hjson_parse(text.data ? text.data : source, &root, error) &&
              read_block(&self, "", root) && check_together(config, error);
    config->only_for_one_rank = key_for_one_rank(root);
    if (ok)
        give_notice(&self, deepspeed_source_name(source), observer);
    json_object_put(root);
    buffer_free(&text);
    buffer_free(&self.unneeded);
    buffer_free(&self.unknown);
    buffer_free(&self.remarks);
    return ok || FAIL_WITHIN(error, "%s", deepspeed_source_name(source));
}
