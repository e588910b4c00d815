// The tokenizer, the chat template and the end tokens. Each is that of --tokenizer, else the
// adapter's if it has one, else the model's.
#include "base/machine.h"
#include "base/sizes.h"
#include "engine/engine.h"
#include "formats/text_settings.h"

enum { DEFAULT_MAX_LENGTH = 2048 };

int64_t engine_max_length(const osp_engine *self) {
    int64_t context = self->config ? self->model.shape.context : INT32_MAX;
    return min64(self->options.max_length ? self->options.max_length : DEFAULT_MAX_LENGTH, context);
}

static const char *choose_folder(const osp_engine *self, bool adapter_has_it) {
    return *self->options.tokenizer ? self->options.tokenizer
           : adapter_has_it         ? self->adapter_folder.text
                                    : self->folder.text;
}

const char *engine_text_folder(const osp_engine *self) {
    return choose_folder(self, self->adapter_has_tokenizer);
}

const char *engine_template_folder(const osp_engine *self) {
    return choose_folder(self, self->adapter_has_template);
}

// A token is written as its text, or as an object that has it.
static const char *token_text(json_object *token) {
    json_object *content = json_object_object_get(token, "content");
    return json_object_get_string(content ? content : token);
}

static bool check_token(const osp_engine *self, const char *key, json_object *adapters,
                        json_object *models, osp_error *error) {
    return !adapters || !models || !strcmp(token_text(adapters), token_text(models)) ||
           FAIL(error, OSP_ERROR_INPUT,
                "%s/tokenizer_config.json changes the model's %s to %.80s, but has no tokenizer "
                "beside it; copy the adapter's tokenizer.json there, or name a --tokenizer",
                self->adapter_folder.text, key, token_text(adapters));
}

// Settings without a vocabulary can give a template, but cannot be laid over the model's tokenizer.
static bool check_lone_settings(const osp_engine *self, const text_settings *adapters,
                                osp_error *error) {
    if (adapters->has_vocabulary || !(adapters->bos_token || adapters->eos_token))
        return true;
    text_settings models;
    bool done = text_settings_read(&models, self->folder.text, error) &&
                check_token(self, "bos_token", adapters->bos_token, models.bos_token, error) &&
                check_token(self, "eos_token", adapters->eos_token, models.eos_token, error);
    text_settings_free(&models);
    return done;
}

bool engine_find_text(osp_engine *self, osp_error *error) {
    const char *folder = self->adapter_folder.text;
    if (!*folder || *self->options.tokenizer || self->is_draft)
        return true;
    text_settings found;
    bool done =
        text_settings_read(&found, folder, error) && check_lone_settings(self, &found, error);
    // A mere copy is read in the model's folder, whose config.json may be what names its class.
    self->adapter_has_tokenizer =
        found.has_vocabulary && !tokenizer_files_are_same(folder, self->folder.text);
    self->adapter_has_template = found.has_template_file || found.chat_template;
    text_settings_free(&found);
    return done;
}

static bool load_tokenizer(osp_engine *self, osp_error *error) {
    const char *folder = engine_text_folder(self);
    if (!self->tokenizer &&
        !tokenizer_load(folder, engine_loading_bytes(self), &self->tokenizer, error))
        return false;
    release_free_heap();
    return self->tokenizer || !*self->options.tokenizer ||
           FAIL(error, OSP_ERROR_INPUT, "--tokenizer %s is no folder with a tokenizer", folder);
}

bool engine_load_text(osp_engine *self, osp_error *error) {
    if (self->encoder)
        return true;
    if (!load_tokenizer(self, error))
        return false;
    if (self->options.max_length > engine_max_length(self))
        notify(&self->observer, "--max-length is lowered to the model's context, %lld tokens",
               (long long)engine_max_length(self));
    int64_t vocabulary = self->config ? self->model.shape.vocabulary : INT32_MAX;
    return (self->encoder =
                encoder_open(engine_template_folder(self), self->tokenizer, vocabulary, error));
}

// ---- End tokens

#define EOS_KEY "eos_token_id"

static bool read_generation_config(const char *folder, json_object **config, osp_error *error) {
    path_text path = path_join(folder, "generation_config.json");
    return !path_exists(path.text) || json_read_file(path.text, config, error);
}

// Takes over `ids`. An older model has its defaults in config.json, which the new object would
// hide.
static bool set_end_tokens(osp_engine *self, json_object *ids, osp_error *error) {
    static const char *const defaults[] = {"bos_token_id",
                                           "pad_token_id",
                                           "do_sample",
                                           "temperature",
                                           "top_k",
                                           "top_p",
                                           "typical_p",
                                           "max_length",
                                           "min_length",
                                           "max_new_tokens",
                                           "num_beams",
                                           "bad_words_ids",
                                           "suppress_tokens",
                                           "repetition_penalty",
                                           "no_repeat_ngram_size",
                                           "begin_suppress_tokens",
                                           "forced_bos_token_id",
                                           "forced_eos_token_id"};
    bool is_new = !self->generation_config, done = true;
    self->has_own_end_tokens = true;
    if (is_new)
        self->generation_config = json_object_new_object();
    for (int i = 0; is_new && done && i < COUNT_OF(defaults); i++) {
        json_object *value = json_object_object_get(self->config, defaults[i]);
        done = !value || json_put(self->generation_config, defaults[i], json_object_get(value));
    }
    return (json_put(self->generation_config, EOS_KEY, ids) && done) || FAIL_MEMORY(error);
}

static json_object *models_end_tokens(const osp_engine *self) {
    json_object *files[] = {self->generation_config, self->config,
                            json_object_object_get(self->config, "text_config")};
    json_object *ids = NULL;
    for (int i = 0; !ids && i < COUNT_OF(files); i++)
        ids = json_object_object_get(files[i], EOS_KEY);
    return ids;
}

static bool lists(json_object *ids, int32_t id) {
    for (int64_t i = 0; i < sampling_list_count(ids); i++)
        if (json_object_get_int64(sampling_list_item(ids, i)) == id)
            return true;
    return false;
}

static bool add_end_token(osp_engine *self, int32_t id, osp_error *error) {
    json_object *earlier = models_end_tokens(self);
    if (lists(earlier, id) || sampling_list_count(earlier) >= EOS_ID_LIMIT)
        return true;
    json_object *ids = json_object_new_array(), *last = json_object_new_int(id);
    bool done = last;
    for (int64_t i = 0; done && i < sampling_list_count(earlier); i++)
        done = json_push(ids, json_object_get(sampling_list_item(earlier, i)));
    done = done && json_push(ids, json_object_get(last));
    json_object_put(last);
    if (done)
        return set_end_tokens(self, ids, error);
    json_object_put(ids);
    return FAIL_MEMORY(error);
}

bool engine_add_end_tokens(osp_engine *self, const end_tokens *ends, osp_error *error) {
    for (int i = 0; i < ends->count; i++)
        if (!add_end_token(self, ends->ids[i], error))
            return false;
    return true;
}

// PEFT saves no generation_config.json, so there only the tokenizer tells what ends a text.
static bool add_tokenizers_end(osp_engine *self, osp_error *error) {
    if (!load_tokenizer(self, error))
        return false;
    int32_t eos = self->tokenizer ? tokenizer_describe(self->tokenizer)->eos : TOKEN_NONE;
    if (eos == TOKEN_NONE)
        return true;
    json_object *earlier = models_end_tokens(self), *ids = json_object_new_array();
    json_object *first = json_object_new_int(eos);
    bool is_list = json_object_is_type(earlier, json_type_array);
    bool done = first && json_push(ids, first);
    for (size_t i = 0; done && i < (is_list ? json_object_array_length(earlier) : !!earlier); i++) {
        json_object *id = is_list ? json_object_array_get_idx(earlier, i) : earlier;
        done = json_object_equal(id, first) || json_push(ids, json_object_get(id));
    }
    if (done)
        return set_end_tokens(self, ids, error);
    json_object_put(ids);
    return FAIL_MEMORY(error);
}

bool engine_read_generation_config(osp_engine *self, osp_error *error) {
    const char *folder = self->adapter_folder.text, *given = self->options.tokenizer;
    if (!self->generation_config &&
        !read_generation_config(self->folder.text, &self->generation_config, error))
        return false;
    if (!*folder || (*given && !path_is_same(given, folder)))
        return true;
    json_object *adapters = NULL;
    if (!read_generation_config(folder, &adapters, error))
        return false;
    json_object *ids = json_object_get(json_object_object_get(adapters, EOS_KEY));
    json_object_put(adapters);
    if (ids)
        return set_end_tokens(self, ids, error);
    return !(self->adapter_has_tokenizer || *given) || add_tokenizers_end(self, error);
}
