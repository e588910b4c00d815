// The tokenizer and the chat template. Each is that of --tokenizer, else the adapter's if it has
// one, else the model's.
#include "base/machine.h"
#include "base/sizes.h"
#include "formats/text_settings.h"
#include "loading/internal.h"

enum { DEFAULT_MAX_LENGTH = 2048 };

int64_t loaded_max_length(const loaded_model *self) {
    int64_t context = self->source.config ? self->model.shape.context : INT32_MAX;
    return min64(self->runtime->options.max_length ? self->runtime->options.max_length
                                                   : DEFAULT_MAX_LENGTH,
                 context);
}

static const char *choose_folder(const loaded_model *self, bool adapter_has_it) {
    return *self->asked.tokenizer ? self->asked.tokenizer
           : adapter_has_it       ? self->adapter.folder.text
                                  : self->source.folder.text;
}

const char *loaded_tokenizer_folder(const loaded_model *self) {
    return choose_folder(self, self->text.adapter_has_tokenizer);
}

const char *loaded_template_folder(const loaded_model *self) {
    return choose_folder(self, self->text.adapter_has_template);
}

// A token is written as its text, or as an object that has it.
static const char *token_text(json_object *token) {
    json_object *content = json_object_object_get(token, "content");
    return json_object_get_string(content ? content : token);
}

static bool check_token(const loaded_model *self, const char *key, json_object *adapters,
                        json_object *models, osp_error *error) {
    return !adapters || !models || !strcmp(token_text(adapters), token_text(models)) ||
           FAIL(error, OSP_ERROR_INPUT,
                "%s/tokenizer_config.json changes the model's %s to %.80s, but has no tokenizer "
                "beside it; copy the adapter's tokenizer.json there, or name a --tokenizer",
                self->adapter.folder.text, key, token_text(adapters));
}

// Settings without a vocabulary can give a template, but cannot be laid over the model's tokenizer.
static bool check_lone_settings(const loaded_model *self, const text_settings *adapters,
                                osp_error *error) {
    if (adapters->has_vocabulary || !(adapters->bos_token || adapters->eos_token))
        return true;
    text_settings models;
    bool done = text_settings_read(&models, self->source.folder.text, error) &&
                check_token(self, "bos_token", adapters->bos_token, models.bos_token, error) &&
                check_token(self, "eos_token", adapters->eos_token, models.eos_token, error);
    text_settings_free(&models);
    return done;
}

bool loaded_find_text(loaded_model *self, osp_error *error) {
    const char *folder = self->adapter.folder.text;
    if (!*folder || *self->asked.tokenizer || self->asked.is_draft)
        return true;
    text_settings found;
    bool done =
        text_settings_read(&found, folder, error) && check_lone_settings(self, &found, error);
    // A mere copy is read in the model's folder, whose config.json may be what names its class.
    self->text.adapter_has_tokenizer =
        found.has_vocabulary && !tokenizer_files_are_same(folder, self->source.folder.text);
    self->text.adapter_has_template = found.has_template_file || found.chat_template;
    text_settings_free(&found);
    return done;
}

bool loaded_open_tokenizer(loaded_model *self, osp_error *error) {
    const char *folder = loaded_tokenizer_folder(self);
    if (!self->text.tokenizer &&
        !tokenizer_load(folder, loaded_reading_limit(self), &self->text.tokenizer, error))
        return false;
    release_free_heap();
    return self->text.tokenizer || !*self->asked.tokenizer ||
           FAIL(error, OSP_ERROR_INPUT, "--tokenizer %s is no folder with a tokenizer", folder);
}

bool loaded_open_text(loaded_model *self, osp_error *error) {
    if (self->text.encoder)
        return true;
    if (!loaded_open_tokenizer(self, error))
        return false;
    if (self->runtime->options.max_length > loaded_max_length(self))
        notify(&self->runtime->observer,
               "--max-length is lowered to the model's context, %lld tokens",
               (long long)loaded_max_length(self));
    int64_t vocabulary = self->source.config ? self->model.shape.vocabulary : INT32_MAX;
    return (self->text.encoder = encoder_open(loaded_template_folder(self), self->text.tokenizer,
                                              vocabulary, error));
}
