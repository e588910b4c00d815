// The tokenizer and the chat template. Each is that of --tokenizer, else the adapter's if it has
// one, else the model's.
#include "base/machine.h"
#include "base/sizes.h"
#include "formats/hub.h"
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
    return *self->asked.tokenizer ? self->text.given.text
           : adapter_has_it       ? self->adapter.folder.text
                                  : self->source.folder.text;
}

const char *loaded_tokenizer_folder(const loaded_model *self) {
    return choose_folder(self, self->text.adapter_has_tokenizer);
}

const char *loaded_template_folder(const loaded_model *self) {
    return choose_folder(self, self->text.adapter_has_template);
}

bool loaded_find_given_tokenizer(loaded_model *self, osp_error *error) {
    return !*self->asked.tokenizer ||
           hub_resolve(self->asked.tokenizer, HUB_TOKENIZER, &self->runtime->observer,
                       &self->text.given, error) ||
           FAIL_WITHIN(error, "--tokenizer");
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

// Rows of input_ids need no tokenizer, so one that is not understood fails only those of text.
static bool load_models_own(loaded_model *self, osp_error *error) {
    if (self->text.refusal.status != OSP_OK ||
        tokenizer_load_gguf(self->source.gguf, loaded_reading_limit(self), &self->text.tokenizer,
                            error))
        return true;
    if (error->status != OSP_ERROR_UNSUPPORTED)
        return false;
    self->text.refusal = *error;
    notify(
        &self->runtime->observer,
        "the model's tokenizer cannot be used, so only input_ids are read, and no text is written");
    return true;
}

static bool load_tokenizer(loaded_model *self, const char *place, osp_error *error) {
    const int64_t limit_bytes = loaded_reading_limit(self);
    if (self->source.gguf && !*self->asked.tokenizer && !self->text.adapter_has_tokenizer)
        return load_models_own(self, error);
    if (!gguf_recognize(place))
        return tokenizer_load(place, limit_bytes, &self->text.tokenizer, error);
    gguf_file *file = gguf_open(place, error);
    const bool done = file && tokenizer_load_gguf(file, limit_bytes, &self->text.tokenizer, error);
    self->source.index_bytes += done ? gguf_memory_bytes(file) : 0;
    gguf_close(file);
    return done;
}

bool loaded_open_tokenizer(loaded_model *self, osp_error *error) {
    const char *place = loaded_tokenizer_folder(self);
    if (self->text.tokenizer)
        return true;
    if (!load_tokenizer(self, place, error))
        return false;
    release_free_heap();
    if (self->text.tokenizer && tokenizer_describe(self->text.tokenizer)->guesses_splits)
        notify(&self->runtime->observer,
               "%s names no pre-tokenizer, so text is split by llama.cpp's guess; for the ids that "
               "the model was trained on, name the original model as --tokenizer",
               place);
    return self->text.tokenizer || !*self->asked.tokenizer ||
           FAIL(error, OSP_ERROR_INPUT,
                "--tokenizer %s is no folder with a tokenizer, nor a GGUF file with one", place);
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
    self->text.encoder =
        encoder_open(loaded_template_folder(self), self->text.tokenizer, vocabulary, error);
    if (self->text.encoder)
        encoder_set_columns(self->text.encoder, &self->runtime->options.columns);
    if (self->text.encoder && self->text.refusal.status != OSP_OK)
        encoder_explain_no_tokenizer(self->text.encoder, &self->text.refusal);
    return self->text.encoder;
}
