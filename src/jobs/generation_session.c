#include "jobs/generation_session.h"

#include "placing/reading.h"

void generation_open(generation_session *self, placed_model *placed, const char *model_name) {
    *self = (generation_session){.runtime = placed->runtime,
                                 .loaded = placed->loaded,
                                 .placed = placed,
                                 .model_name = path_format("%s", model_name)};
}

bool generation_begin(generation_session *self, request_defaults *defaults,
                      const osp_observer *told, osp_error *error) {
    const loaded_model *loaded = self->loaded;
    *defaults = (request_defaults){0};
    placed_begin_job(self->placed);
    return loaded_prepare(self->loaded, SETTINGS_FOR_INFERENCE, error) &&
           settings_resolve_requests(defaults, &self->runtime->options,
                                     loaded->text.generation_config, loaded->source.config,
                                     loaded->model.shape.vocabulary, told, error) &&
           placed_open_draft(self->placed, error);
}

scheduler_setup generation_setup(const generation_session *self) {
    draft_model *draft = self->placed->draft;
    return (scheduler_setup){
        .target = {&self->loaded->model, &self->placed->cache},
        .speculates = strcmp(self->runtime->options.draft, "none") != 0,
        .draft = {draft ? &draft->loaded.model : NULL, draft ? &draft->placed.cache : NULL},
        .clock = monotonic_seconds,
        .tokenizer = self->loaded->text.tokenizer,
        .observer = &self->runtime->observer};
}

// The smaller Qwen3.5 models come without a generation_config.json, and their text_config lists
// only the end of a document. The end of a turn is the tokenizer's EOS.
static void add_end_of_turn(const loaded_model *loaded, bool is_chat, sampling *rules) {
    const bool is_unstated = loaded->model.shape.wrapper && !loaded->text.generation_config;
    if (!loaded->text.tokenizer || !(is_chat || is_unstated))
        return;
    const int32_t eos = tokenizer_describe(loaded->text.tokenizer)->eos;
    if (eos != TOKEN_NONE && eos < loaded->model.shape.vocabulary &&
        !sampling_ends_row(rules, eos) && rules->eos_count < EOS_ID_LIMIT)
        rules->eos_ids[rules->eos_count++] = eos;
}

bool generation_complete_defaults(const generation_session *self, bool is_chat,
                                  request_defaults *defaults, osp_error *error) {
    const loaded_model *loaded = self->loaded;
    const request_rules *usual = &defaults->rules;
    defaults->words = loaded->text.tokenizer;
    defaults->encoder = loaded->text.encoder;
    add_end_of_turn(loaded, is_chat, &defaults->rules.sampling);
    if (defaults->words || (!usual->stops.count && !usual->schema))
        return true;
    if (usual->sampling.stop_strings)
        return FAIL(
            error, OSP_ERROR_INPUT,
            "the model's stop_strings need a tokenizer, and it has none; give --tokenizer, or "
            "--ignore-generation-keys stop_strings");
    return FAIL(error, OSP_ERROR_USAGE, "--%s needs a tokenizer, and %s has none",
                usual->schema ? "json-schema" : "stop", loaded->source.folder.text);
}

bool generation_check_reply_format(generation_session *self, osp_error *error) {
    const reply_format *format = encoder_reply_format(self->loaded->text.encoder, error);
    const osp_error *ignored = format ? &reply_format_describe(format)->ignored : NULL;
    if (ignored && ignored->status != OSP_OK && !self->placed->has_generated)
        notify(&self->runtime->observer, "%s", ignored->message);
    return format;
}

bool generation_open_defaults(generation_session *self, request_defaults *defaults,
                              const osp_observer *told, osp_error *error) {
    if (!generation_begin(self, defaults, told, error) || !placed_open_text(self->placed, error))
        return false;
    encoder_set_continuing(self->loaded->text.encoder,
                           self->runtime->options.continue_final_message);
    return generation_complete_defaults(self, true, defaults, error) &&
           (!defaults->words || generation_check_reply_format(self, error));
}
