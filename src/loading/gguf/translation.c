#include "loading/gguf/translation.h"

#include "model/families/family.h"

#include <stdarg.h>
#include <stdlib.h>

// ---- Reading keys

const char *take_key(translation *self, const char *key) {
    json_object_object_del(self->unread, key);
    return key;
}

static double number_of(json_object *value) {
    return json_object_is_type(value, json_type_boolean) ? json_object_get_boolean(value)
                                                         : fields_number_of(value);
}

static bool is_list(json_object *value) {
    return json_object_is_type(value, json_type_array);
}

// Of a list, whether all of its items are.
static bool is_equal(json_object *value, double number) {
    for (size_t i = 0; is_list(value) && i < json_object_array_length(value); i++)
        if (number_of(json_object_array_get_idx(value, i)) != number)
            return false;
    return is_list(value) || number_of(value) == number;
}

static json_object *take_value(translation *self, const char *key, int layer, bool required) {
    json_object *value = fields_value(&self->keys, take_key(self, key));
    if (!value && required)
        fields_reject(&self->keys, key, OSP_ERROR_INPUT, "this architecture needs it");
    if (!is_list(value))
        return value;
    json_object *item = json_object_array_get_idx(value, (size_t)max64(layer, 0));
    if (!item)
        fields_reject(&self->keys, key, OSP_ERROR_INPUT, "it must have a value for each layer");
    else if (layer == ALL_LAYERS && !is_equal(value, number_of(item)))
        fields_reject(&self->keys, key, OSP_ERROR_UNSUPPORTED,
                      "in this family Overspill takes one value for all layers");
    return item;
}

int take_integer(translation *self, const char *key, int layer, int fallback) {
    json_object *value = take_value(self, key, layer, fallback == REQUIRED);
    const double number = number_of(value);
    const int least = fallback == REQUIRED;
    if (number >= least && number <= INT32_MAX && number == (int)number)
        return (int)number;
    if (value)
        fields_reject(&self->keys, key, OSP_ERROR_INPUT, "it must be a whole number from %d on",
                      least);
    return abs(fallback);
}

void expect_value(translation *self, const char *key, double value) {
    json_object *given = fields_value(&self->keys, take_key(self, key));
    if (given && !is_equal(given, value))
        fields_reject(&self->keys, key, OSP_ERROR_UNSUPPORTED,
                      "for this model Overspill can only compute with %g", value);
}

const stored_tensor *find_tensor(const translation *self, const char *format, ...) {
    ggml_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return weights_first(self->index, name.text);
}

int64_t rows_of_tensor(translation *self, const char *name) {
    const stored_tensor *found = weights_first(self->index, name);
    if (!found && fields_ok(&self->keys))
        error_set(self->keys.error, OSP_ERROR_INPUT, "it has no tensor %s", name);
    return found ? found->form.rows : 1;
}

// ---- Writing the config

static void check_memory(translation *self, bool enough) {
    if (!enough && fields_ok(&self->keys))
        (void)FAIL_MEMORY(self->keys.error);
}

void put_in(translation *self, json_object *object, const char *key, json_object *value) {
    check_memory(self, json_put_new(object, key, value));
}

void put_value(translation *self, const char *key, json_object *value) {
    put_in(self, self->config, key, value);
}

void push_item(translation *self, json_object *list, json_object *value) {
    check_memory(self, value && json_push(list, value));
}

void put_integer(translation *self, const char *key, int64_t value) {
    put_value(self, key, json_object_new_int64(value));
}

void put_flag(translation *self, const char *key, bool value) {
    put_value(self, key, json_object_new_boolean(value));
}

void put_text(translation *self, const char *key, const char *value) {
    put_value(self, key, json_object_new_string(value));
}

void rename_keys(translation *self, const renamed_key *keys) {
    for (; keys && keys->key; keys++) {
        json_object *value = take_value(self, keys->key, ALL_LAYERS, !keys->fallback);
        if (value && (!keys->fallback || fields_number_of(value) != 0))
            put_value(self, keys->in_config, json_object_get(value));
        else if (keys->fallback && !strcmp(keys->fallback, "null"))
            check_memory(self, json_put(self->config, keys->in_config, NULL));
        else if (keys->fallback)
            put_value(self, keys->in_config, json_tokener_parse(keys->fallback));
    }
}

// ---- All architectures

static void translate_sizes(translation *self) {
    const int blocks = take_integer(self, "block_count", ALL_LAYERS, REQUIRED);
    self->layers = blocks - fields_integer(&self->keys, take_key(self, "nextn_predict_layers"), 0,
                                           0, blocks - 1);
    if (self->layers > LAYER_LIMIT) {
        fields_reject(&self->keys, "block_count", OSP_ERROR_UNSUPPORTED,
                      "Overspill takes at most %d layers", LAYER_LIMIT);
        self->layers = 1;
    }
    const int width = take_integer(self, "embedding_length", ALL_LAYERS, REQUIRED);
    const int heads = take_integer(self, "attention.head_count", ALL_LAYERS, REQUIRED);
    self->head_size = take_integer(self, "attention.key_length", ALL_LAYERS, width / heads);
    put_integer(self, "num_hidden_layers", self->layers);
    put_integer(self, "hidden_size", width);
    put_integer(self, "num_attention_heads", heads);
    put_integer(self, "vocab_size", rows_of_tensor(self, "token_embd.weight"));
    check_memory(self, json_put(self->config, "pad_token_id", NULL));
}

// These repeat what the tensors' shapes say, or bear only on images, embeddings or scaled rotaries.
static bool is_harmless(const char *key) {
    static const char *const keys[] = {"vocab_size",
                                       "feed_forward_length",
                                       "expert_feed_forward_length",
                                       "expert_shared_feed_forward_length",
                                       "tensor_data_layout",
                                       "pooling_type",
                                       "deepstack_mapping",
                                       "ple.image_token_id",
                                       "rope.dimension_sections",
                                       "rope.section_order",
                                       "rope.scaling.finetuned",
                                       "rope.scaling.original_context_length"};
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (!strcmp(key, keys[i]))
            return true;
    return false;
}

// The value with which a key changes nothing.
static double neutral_value(const translation *self, const char *key) {
    static const char *const ones[] = {
        "attention.causal",    "attention.rope_pattern",   "expert_gating_func",
        "expert_group_count",  "expert_group_used_count",  "expert_weights_scale",
        "expert_weights_norm", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"};
    for (int i = 0; i < COUNT_OF(ones); i++)
        if (!strcmp(key, ones[i]))
            return 1;
    return strcmp(key, "attention.value_length") ? 0 : self->head_size;
}

static void refuse_unread(translation *self) {
    json_object_object_foreach(self->unread, key, value) {
        const bool is_unused_count = !strncmp(key, "expert_", 7) && is_equal(value, 0);
        if (!is_harmless(key) && !is_unused_count && !is_equal(value, neutral_value(self, key)))
            fields_reject(&self->keys, key, OSP_ERROR_UNSUPPORTED,
                          "Overspill cannot obey that in this architecture; run the file with "
                          "llama.cpp");
    }
}

static void gather_keys(translation *self, json_object *metadata, const char *prefix) {
    snprintf(self->keys.path, sizeof self->keys.path, "%s.", prefix);
    const size_t bytes = strlen(self->keys.path);
    json_object_object_foreach(metadata, key, value) {
        if (!strncmp(key, "prism.hadamard.", strlen("prism.hadamard.")))
            fields_reject(&(fields){metadata, .error = self->keys.error}, key,
                          OSP_ERROR_UNSUPPORTED,
                          "Overspill has no rotated weights; run the file with llama.cpp");
        if (strncmp(key, self->keys.path, bytes) != 0)
            continue;
        put_in(self, self->keys.object, key + bytes, json_object_get(value));
        put_in(self, self->unread, key + bytes, json_object_get(value));
    }
}

static void translate_all(translation *self, json_object *metadata, const ggml_architecture *kind) {
    gather_keys(self, metadata, kind->name);
    put_text(self, "model_type", kind->model_type);
    translate_sizes(self);
    for (int i = 0; i < COUNT_OF(kind->keys); i++)
        rename_keys(self, kind->keys[i]);
    kind->translate(self);
    refuse_unread(self);
    if (self->wrapper) {
        json_object *text = self->config;
        self->config = json_object_new_object();
        put_text(self, "model_type", self->wrapper);
        put_value(self, "text_config", text);
    }
    put_flag(self, "tie_word_embeddings", !find_tensor(self, "output.weight"));
}

bool gguf_translate(const gguf_file *file, const weights *index, io_queue *io, json_object **config,
                    weight_layout *layout, osp_error *error) {
    const ggml_architecture *kind = ggml_architecture_of(file, error);
    if (!kind)
        return false;
    translation self = {.keys = fields_begin(json_object_new_object(), error),
                        .unread = json_object_new_object(),
                        .index = index,
                        .io = gguf_is_header(file) ? NULL : io,
                        .config = json_object_new_object(),
                        .layout = {.ggml = true, .adjacent_pairs = kind->adjacent_pairs}};
    check_memory(&self, self.keys.object && self.unread && self.config);
    if (fields_ok(&self.keys))
        translate_all(&self, gguf_metadata(file), kind);
    json_object_put(self.keys.object);
    json_object_put(self.unread);
    if (!fields_ok(&self.keys)) {
        json_object_put(self.config);
        return FAIL_WITHIN(error, "%s", gguf_path(file));
    }
    *config = self.config;
    *layout = self.layout;
    return true;
}
