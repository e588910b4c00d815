// The public calls that run a job.
#include "engine/engine.h"
#include "jobs/evaluation.h"
#include "jobs/export_job.h"
#include "jobs/fit.h"
#include "jobs/parameters.h"
#include "jobs/tokenizing.h"
#include "placing/reading.h"

// Any job may place the model anew, under the feet of requests.
static bool take_turn(osp_engine *self, osp_error *error) {
    return serving_stop(&self->serving, error);
}

// For a call that changes the weights or the optimizer.
static bool take_turn_to_change(osp_engine *self, osp_error *error) {
    return training_check_no_run(&self->training, error) && take_turn(self, error);
}

// Gives the call the same result on all ranks.
static bool conclude(osp_engine *self, bool succeeded, osp_error *error) {
    return runtime_conclude(&self->runtime, succeeded, store_disk_bytes(self->loaded.store), error);
}

bool osp_prepare(osp_engine *self, bool to_train, osp_error *error) {
    if (!take_turn(self, error))
        return false;
    bool done = to_train ? training_begin(&self->training, error)
                         : loaded_prepare(&self->loaded, SETTINGS_FOR_INFERENCE, error);
    return conclude(self, done, error);
}

// ---- Inference

bool osp_tokenize(osp_engine *self, const osp_rows *rows, const osp_sink *sink, osp_error *error) {
    return take_turn(self, error) && tokenize_to_sink(&self->placed, rows, false, sink, error);
}

bool osp_show_rows(osp_engine *self, const osp_rows *rows, const osp_sink *sink, osp_error *error) {
    return take_turn(self, error) && tokenize_to_sink(&self->placed, rows, true, sink, error);
}

bool osp_evaluate(osp_engine *self, const osp_rows *rows, osp_score *score, osp_error *error) {
    return osp_evaluate_rows(self, rows, NULL, score, error);
}

bool osp_evaluate_rows(osp_engine *self, const osp_rows *rows, const osp_sink *sink,
                       osp_score *score, osp_error *error) {
    return take_turn(self, error) &&
           conclude(self, evaluate_rows(&self->placed, rows, sink, score, error), error);
}

static bool conclude_generation(osp_engine *self, bool succeeded, osp_error *error) {
    if (conclude(self, succeeded, error))
        return true;
    generation_recover(&self->generation);
    return false;
}

bool osp_generate(osp_engine *self, const osp_rows *rows, const osp_sink *sink, osp_error *error) {
    bool done = take_turn(self, error) && generation_to_sink(&self->generation, rows, sink, error);
    return conclude_generation(self, done, error);
}

bool osp_generate_file(osp_engine *self, const osp_rows *rows, const char *path, bool resume,
                       osp_error *error) {
    bool done =
        take_turn(self, error) && training_check_destination(&self->training, path, error) &&
        generation_to_file(&self->generation, rows, path, resume, osp_steps_taken(self), error);
    return conclude_generation(self, done, error);
}

bool osp_wants_chat_template(osp_engine *self, const char *text, bool *wants, osp_error *error) {
    bool done = take_turn(self, error) && placed_open_text(&self->placed, error) &&
                encoder_wants_template(self->loaded.text.encoder, text, wants, error);
    return conclude(self, done, error);
}

bool osp_plan_chat(osp_engine *self, size_t *most_bytes, osp_error *error) {
    return take_turn(self, error) &&
           conclude(self, generation_plan_chat(&self->generation, most_bytes, error), error);
}

bool osp_prepare_chat(osp_engine *self, osp_error *error) {
    bool done = take_turn(self, error) && loaded_open_text(&self->loaded, error) &&
                encoder_check_chat(self->loaded.text.encoder, error) &&
                loaded_prepare(&self->loaded, SETTINGS_FOR_INFERENCE, error);
    return conclude(self, done, error);
}

// ---- Training

void osp_set_callbacks(osp_engine *engine, const osp_callbacks *callbacks) {
    engine->training.callbacks = callbacks ? *callbacks : (osp_callbacks){0};
}

bool osp_fit(osp_engine *self, const osp_rows *rows, const osp_rows *eval_rows,
             const char *output_dir, osp_error *error) {
    return take_turn_to_change(self, error) &&
           conclude(self, fit_run(&self->training, rows, eval_rows, output_dir, error), error);
}

bool osp_train_batch(osp_engine *self, const osp_rows *rows, osp_step *step, osp_error *error) {
    if (!take_turn_to_change(self, error))
        return false;
    const osp_observer *observer = &self->runtime.observer;
    double start = monotonic_seconds();
    if (!conclude(self, training_step(&self->training, rows, step, error), error))
        return false;
    step->seconds = monotonic_seconds() - start;
    if (observer->step)
        observer->step(observer->context, step);
    const osp_callbacks *callbacks = &self->training.callbacks;
    const osp_logged_step logged = trainer_describe_step(&self->training.trainer, step, 0);
    if (callbacks->step)
        callbacks->step(callbacks->context, &logged);
    return true;
}

bool osp_save_checkpoint(osp_engine *self, const char *folder, osp_error *error) {
    return take_turn(self, error) &&
           conclude(self, training_save_checkpoint(&self->training, folder, error), error);
}

bool osp_load_checkpoint(osp_engine *self, const char *folder, osp_error *error) {
    return take_turn_to_change(self, error) &&
           conclude(self, training_load_checkpoint(&self->training, folder, error), error);
}

bool osp_leave_training(osp_engine *self, osp_error *error) {
    return take_turn(self, error) && training_leave(&self->training, error);
}

bool osp_free_optimizer(osp_engine *self, osp_error *error) {
    return take_turn_to_change(self, error) && training_free_optimizer(&self->training, error);
}

// ---- Parameters and exports

bool osp_get_parameter(osp_engine *self, const char *name, int64_t first_row, int64_t rows,
                       float *values, osp_error *error) {
    bool done = take_turn(self, error) &&
                parameter_get_rows(&self->placed, name, first_row, rows, values, error);
    return conclude(self, done, error);
}

bool osp_set_parameter(osp_engine *self, const char *name, int64_t first_row, int64_t rows,
                       const float *values, osp_error *error) {
    bool done = take_turn_to_change(self, error) &&
                parameter_set_rows(&self->placed, name, first_row, rows, values, error);
    return conclude(self, done, error);
}

bool osp_resize_vocabulary(osp_engine *self, int64_t tokens, osp_error *error) {
    if (!take_turn_to_change(self, error))
        return false;
    bool begun = training_has_begun(&self->training);
    return conclude(self, vocabulary_resize(&self->placed, tokens, begun, error), error);
}

static bool export_to(osp_engine *self, const char *folder, export_kind kind, osp_error *error) {
    if (!take_turn(self, error))
        return false;
    bool begun = training_has_begun(&self->training);
    bool done = training_check_destination(&self->training, folder, error) &&
                export_job_run(&self->placed, folder, kind, begun, error);
    return conclude(self, done, error);
}

bool osp_save_pretrained(osp_engine *self, const char *folder, osp_error *error) {
    return export_to(self, folder, EXPORT_ON_REQUEST, error);
}

bool osp_merge(osp_engine *self, const char *output_dir, osp_error *error) {
    return export_to(self, output_dir, EXPORT_OF_MERGE, error);
}
