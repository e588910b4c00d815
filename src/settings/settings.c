// Without a DeepSpeed configuration every key is missing, and the same code gives Trainer's recipe.
#include "settings/settings.h"

#include "base/decimal.h"
#include "base/range.h"
#include "base/sizes.h"

#include <math.h>

typedef struct {
    const osp_options *options;
    const deepspeed_config *file;
    const osp_observer *observer;
    osp_error *error;
    bool failed; // the first error stands, and values from then on do not matter
} merger;

typedef struct {
    const char *name;
    double value;
    bool given;
} flag;

#define FLAG(self, field)                                                                          \
    (flag) {                                                                                       \
        option_name(offsetof(osp_options, field)), (double)(self)->options->field,                 \
            OPTION_GIVEN((self)->options, field)                                                   \
    }

#define REJECT(self, ...) ((self)->failed = (self)->failed || !FAIL((self)->error, __VA_ARGS__))

static const char *source_name(const merger *self) {
    return deepspeed_source_name(self->options->deepspeed);
}

static double merge(merger *self, deepspeed_key key, flag option) {
    if (key.state == KEY_SET && option.given && key.value != option.value)
        REJECT(self, OSP_ERROR_USAGE,
               "%s: %s is %s, but --%s is %s; drop the flag, or write \"auto\"", source_name(self),
               key.path, decimal_format(key.value).text, option.name,
               decimal_format(option.value).text);
    return key_or(key, option.value);
}

// For a key whose default in DeepSpeed is not the flag's.
static double merge_or(merger *self, deepspeed_key key, flag option, double deepspeed_default) {
    return key.state == KEY_MISSING && !option.given ? deepspeed_default : merge(self, key, option);
}

// ---- Precision: each flag and key narrows a set of types ----

enum { F32 = 1 << DTYPE_F32, BF16 = 1 << DTYPE_BF16, F16 = 1 << DTYPE_F16, ANY = F32 | BF16 | F16 };

static int allowed_by(bool given, bool on, int type) {
    return !given ? ANY : on ? type : ANY & ~type;
}

static int allowed_by_flags(merger *self) {
    const osp_options *options = self->options;
    int types = allowed_by(OPTION_GIVEN(options, dtype), true, 1 << options->dtype) &
                allowed_by(OPTION_GIVEN(options, bf16), options->bf16, BF16) &
                allowed_by(OPTION_GIVEN(options, fp16), options->fp16, F16);
    if (!types)
        REJECT(self, OSP_ERROR_USAGE, "--dtype, --bf16 and --fp16 ask for different types");
    return types;
}

static int restrict_types(merger *self, int types, deepspeed_key key, int type) {
    int left = types & allowed_by(key.state == KEY_SET, key.value, type);
    if (!left)
        REJECT(self, OSP_ERROR_USAGE,
               "%s: %s is %s, but --dtype, --bf16 or --fp16 says otherwise; drop the flag, or "
               "write \"auto\"",
               source_name(self), key.path, key.value ? "true" : "false");
    return left;
}

static void merge_precision(merger *self, bool training, settings *result) {
    const deepspeed_config *file = self->file;
    int types = restrict_types(self, restrict_types(self, allowed_by_flags(self), file->fp16, F16),
                               file->bf16, BF16);
    bool left_to_flags =
        !*self->options->deepspeed || file->fp16.state == KEY_AUTO || file->bf16.state == KEY_AUTO;
    result->dtype_chosen = training || (types & (F32 | BF16)) != (F32 | BF16);
    if (types & BF16 && (left_to_flags || types == BF16))
        result->dtype = DTYPE_BF16;
    else // a file that turns on neither half type means f32
        result->dtype = types & F32 ? DTYPE_F32 : DTYPE_F16;
}

static loss_scale_settings merge_loss_scale(const merger *self, dtype type) {
    const deepspeed_config *file = self->file;
    double fixed = type == DTYPE_F16 ? key_or(file->loss_scale, 0) : 1;
    if (fixed)
        return (loss_scale_settings){.initial = fixed};
    // At stage 0 DeepSpeed uses a simpler scaler.
    bool zero = !*self->options->deepspeed || key_or(file->zero_stage, 0) > 0;
    return (loss_scale_settings){
        .dynamic = true,
        .initial = exp2(key_or(file->initial_scale_power, 16)),
        .minimum = fmax(key_or(file->min_loss_scale, 1), 0x1p-24),
        .window = (int64_t)key_or(file->loss_scale_window, 1000),
        .hysteresis = zero ? (int64_t)key_or(file->hysteresis, 2) : 1,
        .consecutive_hysteresis = zero && key_or(file->consecutive_hysteresis, 0),
        .fatal_at_minimum = zero,
    };
}

void settings_train_in_f16_by_default(settings *self, const osp_options *options) {
    merger state = {.options = options, .file = &(deepspeed_config){0}, .error = &(osp_error){0}};
    if (*options->deepspeed || allowed_by_flags(&state) != ANY)
        return;
    self->dtype = self->recipe.compute_type = DTYPE_F16;
    self->recipe.loss_scale = merge_loss_scale(&state, DTYPE_F16);
}

// ---- The recipe ----

static void merge_batch(merger *self, recipe *result) {
    const deepspeed_config *file = self->file;
    flag rows_flag = FLAG(self, per_device_train_batch_size);
    flag steps_flag = FLAG(self, gradient_accumulation_steps);
    double rows = merge(self, file->micro_batch_size, rows_flag);
    double steps = merge(self, file->accumulation_steps, steps_flag);
    double ranks = (double)max64(self->options->ranks, 1);
    double total = key_or(file->train_batch_size, rows * steps * ranks);
    if (file->micro_batch_size.state != KEY_SET && !rows_flag.given)
        rows = fmax(1, floor(total / steps / ranks));
    else if (file->accumulation_steps.state != KEY_SET && !steps_flag.given)
        steps = fmax(1, floor(total / rows / ranks));
    if (total != rows * steps * ranks)
        REJECT(self, OSP_ERROR_INPUT,
               "%s: train_batch_size is %.0f, but must be train_micro_batch_size_per_gpu (%.0f) "
               "times gradient_accumulation_steps (%.0f) times the number of ranks (%.0f)",
               source_name(self), total, rows, steps, ranks);
    if (!range_holds(RANGE_COUNT, total))
        REJECT(self, OSP_ERROR_USAGE, "a step has %.0f rows, but that must be %s", total,
               range_rule(RANGE_COUNT));
    result->micro_batch_rows = (int64_t)rows;
    result->accumulation_steps = (int64_t)steps;
    result->step_rows = (int64_t)total;
}

static adam_settings merge_adam(merger *self) {
    const deepspeed_config *file = self->file;
    bool coupled = key_or(file->optimizer, DEEPSPEED_ADAMW) == DEEPSPEED_ADAM &&
                   !key_or(file->adam_w_mode, true);
    bool torch_adamw = key_or(file->torch_adam, false) && !coupled;
    adam_settings adam = {.coupled_decay = coupled,
                          .bias_correction = key_or(file->bias_correction, true),
                          .exempt_vectors = !file->optimizer.state,
                          .moments = self->options->optim};
    adam.beta1 = merge(self, file->betas[0], FLAG(self, adam_beta1));
    adam.beta2 = merge(self, file->betas[1], FLAG(self, adam_beta2));
    adam.epsilon = merge(self, file->eps, FLAG(self, adam_epsilon));
    adam.weight_decay =
        merge_or(self, file->weight_decay, FLAG(self, weight_decay), torch_adamw ? 0.01 : 0);
    return adam;
}

// Steps, or below 1 a share of the run.
static flag warmup_flag(const merger *self) {
    flag steps = FLAG(self, warmup_steps), ratio = FLAG(self, warmup_ratio);
    return steps.value > 0 || !ratio.given ? steps : ratio;
}

static void merge_warmup(merger *self, schedule *result) {
    const deepspeed_config *file = self->file;
    flag option = warmup_flag(self);
    double warmup =
        merge_or(self, file->warmup_num_steps, option, file->scheduler.state ? 1000 : 0);
    bool from_ratio =
        file->warmup_num_steps.state != KEY_SET && option.given && self->options->warmup_steps < 1;
    if (from_ratio)
        result->warmup_ratio = warmup;
    else
        result->warmup_steps = (int64_t)fmin(warmup, INT32_MAX);
}

static void merge_scheduler_type(merger *self, schedule *result) {
    static const struct {
        schedule_kind kind, trainer_likeness;
    } types[] = {
        [DEEPSPEED_WARMUP] = {SCHEDULE_WARMUP_LR, SCHEDULE_CONSTANT_WITH_WARMUP},
        [DEEPSPEED_WARMUP_DECAY] = {SCHEDULE_WARMUP_DECAY_LR, SCHEDULE_LINEAR},
        [DEEPSPEED_WARMUP_COSINE] = {SCHEDULE_WARMUP_COSINE_LR, SCHEDULE_COSINE},
    };
    int type = (int)self->file->scheduler.value;
    if (result->kind != SCHEDULE_DEFAULT && result->kind != types[type].trainer_likeness)
        REJECT(self, OSP_ERROR_USAGE,
               "%s: scheduler.type is \"%s\", but --lr-scheduler-type is %s; drop one of them",
               source_name(self), schedule_name(types[type].kind), schedule_name(result->kind));
    result->kind = types[type].kind;
}

void settings_follow_rate(schedule *rates, const deepspeed_config *file, double optimizer_rate) {
    if (rates->kind == SCHEDULE_WARMUP_COSINE_LR) {
        rates->peak_rate = optimizer_rate;
        rates->first_rate = optimizer_rate * key_or(file->warmup_min_ratio, 0);
        rates->last_rate = optimizer_rate * key_or(file->cos_min_ratio, 1e-4);
    } else if (rates->kind == SCHEDULE_WARMUP_LR ? file->warmup_max_lr.state != KEY_SET
                                                 : file->warmup_max_lr.state == KEY_AUTO) {
        rates->peak_rate = optimizer_rate;
    }
}

static void merge_scheduler(merger *self, schedule *result) {
    const deepspeed_config *file = self->file;
    merge_scheduler_type(self, result);
    result->total_steps = (int64_t)key_or(file->total_num_steps, 0);
    result->logarithmic = key_or(file->warmup_type, DEEPSPEED_LOG) == DEEPSPEED_LOG;
    result->steps_ahead = (int64_t)key_or(file->last_batch_iteration, -1) + 1;
    if (result->kind == SCHEDULE_WARMUP_COSINE_LR) {
        settings_follow_rate(result, file, result->peak_rate);
        return;
    }
    flag rate = FLAG(self, learning_rate);
    rate.value = result->peak_rate;
    double fallback = result->kind == SCHEDULE_WARMUP_DECAY_LR ? 1e-3 : rate.value;
    result->peak_rate = merge_or(self, file->warmup_max_lr, rate, fallback);
    result->first_rate = key_or(file->warmup_min_lr, 0);
    if (file->lr.state == KEY_SET && result->peak_rate != rate.value && !self->failed)
        notify(self->observer,
               "%s: as in DeepSpeed, the learning rate peaks at the scheduler's warmup_max_lr "
               "(%s), not at optimizer.params.lr",
               source_name(self), decimal_format(result->peak_rate).text);
}

static double merge_rate(merger *self) {
    return merge_or(self, self->file->lr, FLAG(self, learning_rate),
                    self->file->optimizer.state ? 1e-3 : self->options->learning_rate);
}

static schedule merge_schedule(merger *self) {
    const osp_options *options = self->options;
    schedule result = {
        .kind = OPTION_GIVEN(options, lr_scheduler_type) ? options->lr_scheduler_type
                                                         : SCHEDULE_DEFAULT,
        .peak_rate = merge_rate(self),
    };
    merge_warmup(self, &result);
    if (self->file->scheduler.state)
        merge_scheduler(self, &result);
    return result;
}

static lora_settings resolve_lora(merger *self) {
    lora_settings lora = self->options->lora;
    if (!lora.rank &&
        (lora.alpha || lora.dropout || *lora.target_modules || *lora.target_parameters))
        REJECT(self, OSP_ERROR_USAGE, "the other --lora flags need --lora-rank");
    if (lora.dropout && *lora.target_parameters)
        REJECT(self, OSP_ERROR_USAGE,
               "--lora-dropout cannot go with --lora-target-parameters: PEFT would not load that");
    if (!lora.alpha)
        lora.alpha = 2 * (double)lora.rank;
    if (!strcmp(lora.target_modules, "all-linear"))
        *lora.target_modules = 0;
    return lora;
}

static void merge_recipe(merger *self, dtype type, recipe *result) {
    const osp_options *options = self->options;
    *result = (recipe){
        .compute_type = type,
        .max_steps = max64(0, options->max_steps),
        .epochs = options->num_train_epochs,
        .loss_scale = merge_loss_scale(self, type),
        .shuffle = !options->no_shuffle,
        .packing = options->packing,
        .seed = options->seed,
        .max_length = options->max_length,
    };
    if (options->ranks > 1 && self->file->only_for_one_rank)
        REJECT(self, OSP_ERROR_UNSUPPORTED,
               "%s: %s would change the result on several ranks, and is not supported; remove it",
               source_name(self), self->file->only_for_one_rank);
    merge_batch(self, result);
    result->max_grad_norm = merge(self, self->file->gradient_clipping, FLAG(self, max_grad_norm));
    result->adam = merge_adam(self);
    result->schedule = merge_schedule(self);
    result->lora = resolve_lora(self);
}

// ---- Placement ----

static void merge_placement(merger *self, settings *result) {
    flag stage = FLAG(self, zero_stage);
    stage.value = stage.given ? stage.value : ZERO_STAGE_BY_PLAN;
    result->zero_stage = (int)merge(self, self->file->zero_stage, stage);
    const deepspeed_offload *optimizer = &self->file->offload_optimizer;
    const deepspeed_offload *parameters = &self->file->offload_param;
    result->optimizer_on_disk = key_or(optimizer->device, DEEPSPEED_NONE) == DEEPSPEED_NVME;
    result->parameters_on_disk = key_or(parameters->device, DEEPSPEED_NONE) == DEEPSPEED_NVME;
    result->optimizer_off_gpu = key_or(optimizer->device, DEEPSPEED_NONE) != DEEPSPEED_NONE;
    result->parameters_off_gpu = key_or(parameters->device, DEEPSPEED_NONE) != DEEPSPEED_NONE &&
                                 !self->options->gpu_memory_bytes;
    result->unpinned =
        key_or(optimizer->pin_memory, 1) == 0 || key_or(parameters->pin_memory, 1) == 0;
    const char *first = result->optimizer_on_disk ? optimizer->nvme_path : "";
    const char *second = result->parameters_on_disk ? parameters->nvme_path : "";
    const char *folder = self->options->offload_dir;
    if (!*folder && *first && *second && strcmp(first, second) != 0)
        notify(self->observer, "%s: all state spills to one folder, offload_optimizer's %s",
               source_name(self), first);
    folder = *folder ? folder : *first ? first : second;
    memcpy(result->offload_dir, folder, strlen(folder) + 1);
}

bool settings_merge(settings *self, const osp_options *options, const deepspeed_config *file,
                    settings_purpose purpose, const osp_observer *observer, osp_error *error) {
    bool training = purpose == SETTINGS_FOR_TRAINING;
    merger state = {.options = options, .file = file, .observer = observer, .error = error};
    *self = (settings){0};
    merge_precision(&state, training, self);
    merge_placement(&state, self);
    if (training) {
        merge_recipe(&state, self->dtype, &self->recipe);
        self->optimizer_rate = merge_rate(&state);
    }
    return !state.failed;
}

bool settings_resolve(settings *self, const osp_options *options, settings_purpose purpose,
                      const osp_observer *observer, osp_error *error) {
    bool training = purpose == SETTINGS_FOR_TRAINING;
    deepspeed_config file = {0};
    *self = (settings){0};
    if (!trainer_arguments_review(options, observer, error))
        return false;
    if (*options->deepspeed &&
        !deepspeed_read(&file, options->deepspeed, training, false, observer, error))
        return false;
    return settings_merge(self, options, &file, purpose, observer, error);
}
