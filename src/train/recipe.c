#include "train/recipe.h"

#include "base/decimal.h"
#include "base/random.h"
#include "base/range.h"
#include "base/sizes.h"

#include <math.h>

bool recipe_keep_batch(recipe *self, int64_t rank_rows, int64_t step_rows) {
    if (rank_rows != recipe_rank_rows(self) || step_rows == self->step_rows ||
        !range_holds(RANGE_COUNT, (double)step_rows))
        return false;
    self->step_rows = step_rows;
    return true;
}

bool recipe_settle(recipe *self, int64_t rows, osp_error *error) {
    self->unsettled = self->schedule;
    self->total_steps =
        self->max_steps ? self->max_steps : schedule_run_steps(rows, self->step_rows, self->epochs);
    return schedule_settle(&self->schedule, self->total_steps, error);
}

double recipe_clip_factor(const recipe *self, double norm) {
    return self->max_grad_norm > 0 ? fmin(1, self->max_grad_norm / (norm + 1e-6)) : 1;
}

adam_step recipe_adam_step(const recipe *self, int64_t update, double gradient_scale, bool vector) {
    double rate = schedule_rate(&self->schedule, update);
    adam_step step = adam_step_at(&self->adam, update, rate, gradient_scale, vector);
    step.salt = (uint32_t)random_derive((uint64_t)self->seed, (uint64_t)update);
    return step;
}

static json_object *real(double value) {
    return json_object_new_double_s(value, decimal_format(value).text);
}

json_object *recipe_to_json(const recipe *self) {
    const adam_settings *adam = &self->adam;
    const schedule *rates = &self->schedule;
    const loss_scale_settings *scale = &self->loss_scale;
    const struct {
        const char *key;
        json_object *value;
    } fields[] = {
        {"dtype", json_object_new_string(dtype_name(self->compute_type))},
        {"train_batch_size", json_object_new_int64(self->step_rows)},
        {"max_steps", json_object_new_int64(self->total_steps)},
        {"num_train_epochs", real(self->max_steps ? 0 : self->epochs)},
        {"max_grad_norm", real(self->max_grad_norm)},
        {"optim", json_object_new_string(adam->moments == MOMENTS_8BIT ? "adamw_8bit" : "adamw")},
        {"adam_beta1", real(adam->beta1)},
        {"adam_beta2", real(adam->beta2)},
        {"adam_epsilon", real(adam->epsilon)},
        {"adam_w_mode", json_object_new_boolean(!adam->coupled_decay)},
        {"bias_correction", json_object_new_boolean(adam->bias_correction)},
        {"weight_decay", real(adam->weight_decay)},
        {"decay_biases_and_norms",
         json_object_new_boolean(adam->weight_decay > 0 && !adam->exempt_vectors)},
        {"learning_rate", real(rates->peak_rate)},
        {"lr_scheduler_type", json_object_new_string(schedule_name(rates->kind))},
        {"warmup_steps", json_object_new_int64(rates->warmup_steps)},
        {"warmup_type", json_object_new_string(rates->logarithmic ? "log" : "linear")},
        {"warmup_min_lr", real(rates->first_rate)},
        {"cosine_min_lr", real(rates->last_rate)},
        {"total_num_steps", json_object_new_int64(rates->total_steps)},
        {"last_batch_iteration", json_object_new_int64(rates->steps_ahead - 1)},
        {"dynamic_loss_scale", json_object_new_boolean(scale->dynamic)},
        {"initial_loss_scale", real(scale->initial)},
        {"min_loss_scale", real(scale->minimum)},
        {"loss_scale_window", json_object_new_int64(scale->window)},
        {"hysteresis", json_object_new_int64(scale->hysteresis)},
        {"consecutive_hysteresis", json_object_new_boolean(scale->consecutive_hysteresis)},
        {"lora_rank", json_object_new_int64(self->lora.rank)},
        {"lora_alpha", real(self->lora.alpha)},
        {"lora_dropout", real(self->lora.dropout)},
        {"lora_target_modules", json_object_new_string(self->lora.target_modules)},
        {"lora_target_parameters", json_object_new_string(self->lora.target_parameters)},
        {"quantize", json_object_new_string(dtype_is_quantized(self->frozen_type)
                                                ? dtype_name(self->frozen_type)
                                                : "none")},
        {"shuffle", json_object_new_boolean(self->shuffle)},
        {"packing", json_object_new_boolean(self->packing)},
        {"seed", json_object_new_int64(self->seed)},
        {"max_length", json_object_new_int64(self->max_length)},
    };
    json_object *object = json_object_new_object();
    for (int i = 0; i < COUNT_OF(fields); i++) {
        if (json_put_new(object, fields[i].key, fields[i].value))
            continue;
        json_object_put(object);
        object = NULL;
    }
    return object;
}

recipe recipe_at_saved_length(const recipe *self, json_object *saved) {
    recipe then = *self;
    then.total_steps = json_object_get_int64(json_object_object_get(saved, "max_steps"));
    then.epochs = json_object_get_double(json_object_object_get(saved, "num_train_epochs"));
    then.max_steps = then.epochs > 0 ? 0 : then.total_steps;
    then.schedule = self->unsettled;
    bool has_length = then.total_steps > 0 && then.total_steps <= INT64_MAX / 2;
    return has_length && schedule_settle(&then.schedule, then.total_steps, &(osp_error){0}) ? then
                                                                                            : *self;
}

// A real such as 1.0 is written as 1, and read back as an integer.
static bool same_value(json_object *now, json_object *before) {
    if (json_object_is_type(now, json_type_double) && json_object_is_type(before, json_type_int))
        return json_object_get_double(now) == json_object_get_double(before);
    return json_object_equal(now, before);
}

bool recipe_check_unchanged(const recipe *self, json_object *saved, osp_error *error) {
    json_object *current = recipe_to_json(self);
    if (!current)
        return FAIL_MEMORY(error);
    buffer changes = {0};
    json_object_object_foreach(current, key, now) {
        json_object *before = json_object_object_get(saved, key);
        // A checkpoint of an earlier version lacks the settings that came later.
        if (before && !same_value(now, before))
            buffer_format(&changes, "%s%s was %s and is now %s", changes.size ? "; " : "", key,
                          json_object_to_json_string(before), json_object_to_json_string(now));
    }
    bool ok =
        buffer_check(&changes, error) &&
        (!changes.size || FAIL(error, OSP_ERROR_INPUT, "the recipe differs: %s", changes.data));
    buffer_free(&changes);
    json_object_put(current);
    return ok;
}
