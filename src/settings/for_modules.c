// A DeepSpeed configuration for a model that another framework runs: the osp_deepspeed calls.
#include "base/sizes.h"
#include "settings/settings.h"

#include <stdlib.h>

struct osp_deepspeed {
    osp_options options;
    deepspeed_config file;
    settings merged;
};

static deepspeed_type type_of(deepspeed_key key) {
    return (deepspeed_type)((int)key.value % DEEPSPEED_TYPES);
}

// As in DeepSpeed and in Trainer, a 16-bit type has to be asked for: "auto" alone is off.
static void choose_type(deepspeed_config *file) {
    deepspeed_key named = file->inference_type;
    if (file->fp16.state == KEY_AUTO)
        file->fp16.state = KEY_MISSING;
    if (file->bf16.state == KEY_AUTO)
        file->bf16.state = KEY_MISSING;
    if (named.state == KEY_SET) {
        file->fp16 = (deepspeed_key){KEY_SET, type_of(named) == DEEPSPEED_F16, named.path};
        file->bf16 = (deepspeed_key){KEY_SET, type_of(named) == DEEPSPEED_BF16, named.path};
    }
}

static const char *key_not_obeyed(const osp_deepspeed *self) {
    const recipe *wanted = &self->merged.recipe;
    const deepspeed_config *file = &self->file;
    if (wanted->adam.coupled_decay && wanted->adam.weight_decay > 0)
        return file->adam_w_mode.path;
    if (!wanted->adam.bias_correction)
        return file->bias_correction.path;
    bool wider_sums = file->gradient_type.state == KEY_SET &&
                      type_of(file->gradient_type) == DEEPSPEED_F32 &&
                      wanted->compute_type != DTYPE_F32;
    return wider_sums && wanted->accumulation_steps > 1 ? file->gradient_type.path : NULL;
}

static bool read_and_merge(osp_deepspeed *self, bool to_train, const osp_observer *observer,
                           osp_error *error) {
    const char *source = self->options.deepspeed;
    if (!*source)
        return FAIL(error, OSP_ERROR_USAGE, "no DeepSpeed configuration is given");
    if (!deepspeed_read(&self->file, source, to_train, true, observer, error))
        return false;
    choose_type(&self->file);
    if (!settings_merge(&self->merged, &self->options, &self->file,
                        to_train ? SETTINGS_FOR_TRAINING : SETTINGS_FOR_INFERENCE, observer, error))
        return false;
    const char *key = to_train ? key_not_obeyed(self) : NULL;
    return !key || FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "%s: %s changes the result in a way that only Overspill's own engine "
                        "supports; remove it",
                        deepspeed_source_name(source), key);
}

osp_deepspeed *osp_deepspeed_open(const osp_options *options, bool to_train, int ranks,
                                  const osp_observer *observer, osp_error *error) {
    osp_deepspeed *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    if (options)
        self->options = *options;
    self->options.ranks = ranks;
    if (read_and_merge(self, to_train, observer, error))
        return self;
    free(self);
    return NULL;
}

void osp_deepspeed_close(osp_deepspeed *config) {
    free(config);
}

osp_deepspeed_settings osp_deepspeed_describe(const osp_deepspeed *config) {
    const deepspeed_config *file = &config->file;
    const settings *merged = &config->merged;
    const recipe *wanted = &merged->recipe;
    loss_scale first = loss_scale_begin(&wanted->loss_scale);
    return (osp_deepspeed_settings){
        .offload_dir = merged->offload_dir,
        .has_type = merged->dtype != DTYPE_F32 || file->inference_type.state == KEY_SET ||
                    OPTION_GIVEN(&config->options, dtype),
        .type = merged->dtype == DTYPE_F32   ? OSP_F32
                : merged->dtype == DTYPE_F16 ? OSP_F16
                                             : OSP_BF16,
        .casts_inputs = merged->dtype == DTYPE_F16 && key_or(file->auto_cast, false),
        .micro_batch_rows = wanted->micro_batch_rows,
        .accumulation_steps = wanted->accumulation_steps,
        .steps_at_every_call = !key_or(file->managed_accumulation, true),
        .zero_stage = (int)max64(merged->zero_stage, 0),
        .max_grad_norm = wanted->max_grad_norm,
        .has_optimizer = file->optimizer.state,
        .has_scheduler = file->scheduler.state,
        .learning_rate = merged->optimizer_rate,
        .beta1 = wanted->adam.beta1,
        .beta2 = wanted->adam.beta2,
        .epsilon = wanted->adam.epsilon,
        .weight_decay = wanted->adam.weight_decay,
        .loss_scale = {.scale = first.scale, .hysteresis_left = first.hysteresis_left},
    };
}

bool osp_deepspeed_schedule(const osp_deepspeed *config, int64_t update, int64_t run_steps,
                            double *rate, osp_error *error) {
    if (!config->file.scheduler.state)
        return true;
    schedule rates = config->merged.recipe.schedule;
    if (!run_steps && !rates.total_steps && rates.kind != SCHEDULE_WARMUP_LR)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s: scheduler.params.total_num_steps must be a number, since the run's "
                    "length is not known",
                    deepspeed_source_name(config->options.deepspeed));
    settings_follow_rate(&rates, &config->file, *rate);
    if (!schedule_settle(&rates, run_steps, error))
        return false;
    *rate = schedule_rate(&rates, update);
    return true;
}

bool osp_deepspeed_rescale(const osp_deepspeed *config, osp_loss_scale *state, bool skipped,
                           osp_error *error) {
    loss_scale next = {state->scale, state->hysteresis_left, state->clean_steps};
    int64_t skipped_in_a_row = state->skipped_in_a_row;
    bool goes_on = loss_scale_judge(&next, &config->merged.recipe.loss_scale, skipped,
                                    &skipped_in_a_row, error);
    *state = (osp_loss_scale){next.scale, next.hysteresis_left, next.clean_steps, skipped_in_a_row};
    return goes_on;
}
