// Loading the draft model. planning.c gives it its share of the budget.
#include "placing/placed_model.h"

#include <stdlib.h>

// Models that share a tokenizer pad their vocabularies differently, but not by more.
enum { VOCABULARY_SLACK = 2048 };

// "self" is the target again, with its adapter, in 4 bits.
static bool load_draft(loaded_model *draft, const loaded_model *target, const char *name,
                       osp_error *error) {
    bool is_self = !strcmp(name, "self");
    load_request asked = {"", "", "", is_self ? DTYPE_INT4 : DTYPE_F32, .is_draft = true};
    if (!loaded_open(draft, target->runtime, is_self ? target->source.folder.text : name, asked,
                     error))
        return false;
    if (is_self) {
        draft->adapter.folder = target->adapter.folder;
        buffer_append(&draft->checkpoints, buffer_text(&target->checkpoints),
                      target->checkpoints.size);
    }
    if (!buffer_check(&draft->checkpoints, error) ||
        !loaded_prepare(draft, SETTINGS_FOR_INFERENCE, error))
        return false;
    if (is_self && !model_main_weight(&draft->model)->quantized.rows)
        return FAIL(error, OSP_ERROR_USAGE,
                    "the model is stored in %s, so a copy in 4 bits would be no faster; name a "
                    "smaller model",
                    dtype_name(model_main_weight(&draft->model)->source.type));
    long long tokens = draft->model.shape.vocabulary, wanted = target->model.shape.vocabulary;
    return llabs(tokens - wanted) <= VOCABULARY_SLACK ||
           FAIL(error, OSP_ERROR_INPUT,
                "it knows %lld tokens and the model %lld; a draft needs the model's tokenizer",
                tokens, wanted);
}

bool placed_open_draft(placed_model *self, osp_error *error) {
    const char *name = self->runtime->options.draft;
    if (self->draft || !*name || !strcmp(name, "none"))
        return true;
    draft_model *draft = malloc(sizeof *draft);
    if (!draft)
        return FAIL_MEMORY(error);
    if (!load_draft(&draft->loaded, self->loaded, name, error)) {
        loaded_close(&draft->loaded);
        free(draft);
        return FAIL_WITHIN(error, "--draft %s", name);
    }
    placed_open(&draft->placed, &draft->loaded);
    self->draft = draft;
    return true;
}
