// A second model that guesses tokens: an engine of its own, on a share of the budget.
#include "base/sizes.h"
#include "engine/engine.h"

#include <stdlib.h>

enum {
    // With more rows than this, a pass has no time to spare for guesses.
    DRAFTED_ROWS = 16,
    // Models that share a tokenizer pad their vocabularies differently, but not by more.
    VOCABULARY_SLACK = 2048,
};

static osp_engine *open_named(osp_engine *self, osp_error *error) {
    osp_options *options = osp_options_new(error);
    if (!options)
        return NULL;
    bool is_self = !strcmp(self->options.draft, "self");
    options->dry_run = self->options.dry_run;
    options->quantize = is_self ? DTYPE_INT4 : DTYPE_F32;
    snprintf(options->offload_dir, sizeof options->offload_dir, "%.*s", OPTION_PATH_BYTES - 1,
             self->spill_folder.text);
    osp_engine *draft =
        engine_open_draft(self, is_self ? self->folder.text : self->options.draft, options, error);
    osp_options_free(options);
    if (draft && is_self)
        draft->adapter_folder = self->adapter_folder;
    return draft;
}

bool draft_open(osp_engine *self, osp_error *error) {
    const char *name = self->options.draft;
    if (self->draft || !*name || !strcmp(name, "none"))
        return true;
    osp_engine *draft = open_named(self, error);
    bool usable = draft && engine_load_model(draft, SETTINGS_FOR_INFERENCE, error);
    if (usable &&
        llabs(draft->model.shape.vocabulary - self->model.shape.vocabulary) > VOCABULARY_SLACK)
        usable =
            FAIL(error, OSP_ERROR_INPUT,
                 "it knows %lld tokens and the model %lld; a draft needs the model's tokenizer",
                 (long long)draft->model.shape.vocabulary, (long long)self->model.shape.vocabulary);
    if (!usable) {
        osp_close(draft);
        return FAIL_WITHIN(error, "--draft %s", name);
    }
    self->draft = draft;
    return true;
}

bool draft_plan(osp_engine *self, const workload *job, int64_t budget_bytes, osp_error *error) {
    osp_engine *draft = self->draft;
    int64_t longest = min64(job->longest, draft->model.shape.context);
    int64_t rows =
        min64(job->most_batch ? min64(job->most_batch, job->rows) : job->rows, DRAFTED_ROWS);
    workload part = engine_workload(draft, (workload){.kind = JOB_GENERATE,
                                                      .rows = rows,
                                                      .tokens = min64(job->tokens, rows * longest),
                                                      .longest = longest,
                                                      .steps = job->steps,
                                                      .other_bytes_per_prompt = kv_cache_bytes(
                                                          divide_up(longest, PAGE_TOKENS))});
    draft->budget_bytes = budget_bytes;
    if (engine_plan(draft, &part, error))
        return true;
    draft->budget_bytes = draft->plan.minimum_bytes;
    return budget_bytes < draft->budget_bytes && engine_plan(draft, &part, error);
}
