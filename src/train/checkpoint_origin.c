#include "train/checkpoint_origin.h"

#include "base/fields.h"
#include "formats/adapter.h"
#include "formats/weights.h"
#include "train/checkpoint_state.h"

#include <float.h>
#include <math.h>

// Trainer's checkpoints are model or adapter folders.
bool checkpoint_recognize(const char *folder) {
    return path_is_folder(folder) && !path_exists(path_join(folder, "config.json").text) &&
           !path_exists(path_join(folder, ADAPTER_CONFIG_FILE).text) &&
           (path_exists(path_join(folder, CHECKPOINT_VALUES_FILE).text) ||
            path_exists(path_join(folder, CHECKPOINT_SUMS_FILE).text));
}

static void copy_text(char *to, size_t bytes, const fields *from, const char *key) {
    const char *text = fields_text(from, key, "");
    if (strlen(text) >= bytes)
        fields_reject(from, key, OSP_ERROR_INPUT, "it is too long");
    snprintf(to, bytes, "%s", text);
}

static dtype read_save_type(const fields *state) {
    const char *name = fields_text(state, "save_dtype", NULL);
    for (dtype type = DTYPE_F32; name && dtype_is_compute_type(type); type++)
        if (!strcmp(name, dtype_name(type)))
            return type;
    if (name)
        fields_reject(state, "save_dtype", OSP_ERROR_INPUT, "it must be f32, bf16 or f16");
    return DTYPE_UNKNOWN;
}

static bool read_fields(checkpoint_origin *self, osp_error *error) {
    const fields state = fields_begin(self->state, error), how = fields_child(&state, "recipe");
    run_inputs *inputs = &self->inputs;
    copy_text(inputs->model.text, PATH_MAX, &state, "base_model");
    copy_text(inputs->adapter.text, PATH_MAX, &state, "base_adapter");
    copy_text(inputs->tokenizer.text, PATH_MAX, &state, "tokenizer");
    inputs->save_type = read_save_type(&state);
    lora_settings *lora = &self->lora;
    lora->rank = fields_integer(&how, "lora_rank", 0, 0, ADAPTER_RANK_LIMIT);
    lora->alpha = fields_number(&how, "lora_alpha", 2 * (double)lora->rank, 0, DBL_MAX);
    lora->dropout = fields_number(&how, "lora_dropout", 0, 0, 1);
    copy_text(lora->target_modules, sizeof lora->target_modules, &how, "lora_target_modules");
    copy_text(lora->target_parameters, sizeof lora->target_parameters, &how,
              "lora_target_parameters");
    self->ends = run_state_end_tokens(self->state);
    return fields_ok(&state) || FAIL_WITHIN(error, RUN_STATE_FILE);
}

// An older checkpoint of a run that went on from an adapter shows that only by its tensors.
static bool find_kind(checkpoint_origin *self, const char *folder, osp_error *error) {
    weights *values = weights_open_file(path_join(folder, CHECKPOINT_VALUES_FILE).text, error);
    if (!values)
        return false;
    self->is_adapter = self->lora.rank || *self->inputs.adapter.text ||
                       weights_mark_matching(values, "*.lora_A.weight");
    // A recipe does not tell "all-linear" from the default, which may leave this one out.
    if (!*self->lora.target_modules && weights_mark_matching(values, "*.kv_b_proj.lora_A.weight"))
        strcpy(self->lora.target_modules, "all-linear");
    weights_close(values);
    return true;
}

bool checkpoint_origin_read(checkpoint_origin *self, io_queue *queue, const char *folder,
                            osp_error *error) {
    *self = (checkpoint_origin){0};
    const run_state reader = {.queue = queue, .buffer_bytes = 64 * KIB};
    return (checkpoint_verify_state(&reader, folder, error) &&
            run_state_read(folder, &self->state, error) &&
            run_state_check_format(self->state, error) && read_fields(self, error) &&
            find_kind(self, folder, error)) ||
           FAIL_WITHIN(error, "cannot open the checkpoint %s", folder);
}

void checkpoint_origin_close(checkpoint_origin *self) {
    json_object_put(self->state);
    self->state = NULL;
}

static double number_in(json_object *object, const char *key) {
    return fields_number_of(json_object_object_get(object, key));
}

// By the Cauchy-Schwarz inequality, this bounds the mean gradient over its root mean square, as
// Adam weighs them in update number `count`. It rises with the count.
static double most_adam_ratio(double beta1, double beta2, double count) {
    const double decay = beta1 * beta1 / beta2;
    return (1 - beta1) / (1 - pow(beta1, count)) *
           sqrt((1 - pow(beta2, count)) / (1 - beta2) * (1 - pow(decay, count)) / (1 - decay));
}

weight_reach checkpoint_origin_reach(const checkpoint_origin *self) {
    json_object *how = json_object_object_get(self->state, "recipe");
    const char *optimizer = json_object_get_string(json_object_object_get(how, "optim"));
    // A caller who brings the batches may also have set weights.
    if (hash_agrees(self->state, "data", 0) || !optimizer || strcmp(optimizer, "adamw") != 0 ||
        !json_object_get_boolean(json_object_object_get(how, "bias_correction")))
        return (weight_reach){INFINITY, 0};
    const double updates = number_in(self->state, "updates");
    const double rate = number_in(how, "learning_rate") + number_in(how, "warmup_min_lr") +
                        number_in(how, "cosine_min_lr");
    const double ratio =
        most_adam_ratio(number_in(how, "adam_beta1"), number_in(how, "adam_beta2"), updates);
    const double margin = 1.25; // for rounding
    return (weight_reach){margin * updates * rate * ratio,
                          updates * (rate * number_in(how, "weight_decay") + FLT_EPSILON)};
}
