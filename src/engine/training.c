// Training a step at a time, checkpoints on request, and the switch to inference.
#include "base/sizes.h"
#include "engine/engine.h"

static bool add_fresh_adapter(osp_engine *self, const lora_settings *lora, osp_error *error) {
    if (lora->rank > ADAPTER_RANK_LIMIT)
        return FAIL(error, OSP_ERROR_USAGE, "--lora-rank is %lld, but must be at most %d",
                    (long long)lora->rank, ADAPTER_RANK_LIMIT);
    adapter_config config;
    const char *targets = *lora->target_modules ? lora->target_modules : "all-linear";
    if (!adapter_config_new(&config, targets, self->model.shape.family, error))
        return false;
    config.rank = (int)lora->rank;
    config.alpha = lora->alpha;
    config.dropout = lora->dropout;
    self->adapter = config;
    if (engine_adapt(self, error))
        return true;
    adapter_config_free(&self->adapter);
    self->adapter.rank = 0;
    return false;
}

bool engine_give_up(osp_engine *self, const osp_error *error) {
    self->no_model = *error;
    error_prefix(&self->no_model, "this engine can only be closed, after an earlier failure");
    return false;
}

// A value that was set before training takes the form that it would get from a checkpoint, or a
// resumed run would round differently. Writing no rows copies them all from the source.
static bool split_earlier_value(osp_engine *self, parameter *target, osp_error *error) {
    tensor source = target->source, earlier = target->weight;
    target->weight = (tensor){0};
    if (!target->has_value)
        return true;
    target->source = earlier;
    target->has_value = false;
    model_make_room(&self->model, target, false);
    bool done = engine_place_for_access(self, 0, error) &&
                model_write(&self->model, &(row_transfer){.target = target}, error) &&
                engine_unplace(self, error);
    target->source = source;
    return done || engine_give_up(self, error);
}

bool engine_begin_training(osp_engine *self, osp_error *error) {
    if (self->optimizer_freed)
        return FAIL(error, OSP_ERROR_USAGE,
                    "the optimizer has been freed, so this engine trains no more");
    if (!engine_load_model(self, SETTINGS_FOR_TRAINING, error))
        return false;
    if (self->trains)
        return true;
    if (!engine_unplace(self, error))
        return false;
    model *whole = &self->model;
    recipe *how = &self->settings.recipe;
    how->max_length = engine_max_length(self);
    if (self->adapter.rank && how->lora.rank && how->lora.rank != self->adapter.rank)
        return FAIL(error, OSP_ERROR_USAGE,
                    "--lora-rank is %lld, but the adapter to go on from has rank %d",
                    (long long)how->lora.rank, self->adapter.rank);
    const lora_settings *asked = &self->options.lora;
    if (*self->adapter_folder.text && (asked->alpha || asked->dropout || *asked->target_modules))
        notify(&self->observer, "%s keeps its own alpha, dropout and target modules",
               *self->options.adapter ? self->options.adapter : self->adapter_folder.text);
    how->frozen_type = self->options.quantize;
    if (dtype_is_quantized(how->frozen_type) && !self->adapter.rank && !how->lora.rank)
        return FAIL(error, OSP_ERROR_USAGE,
                    "--quantize is for frozen weights, and full training changes them all; add "
                    "--lora-rank, or leave out --quantize");
    if (!engine_hold_sources(self, error) || !engine_check_same_recipe(self, how, error) ||
        (!self->adapter.rank && how->lora.rank && !add_fresh_adapter(self, &how->lora, error)))
        return false;
    // A copy in f16 takes two bytes more, and pays only where it crosses a bus.
    whole->split_type = how->compute_type;
    whole->split_masters =
        how->compute_type == DTYPE_BF16 || (how->compute_type == DTYPE_F16 && self->device->gpu);
    whole->shards_state = self->comm && self->settings.zero_stage;
    whole->packs_moments = how->adam.moments == MOMENTS_8BIT;
    for (int i = 0; i < whole->parameter_count; i++) {
        parameter *each = &whole->parameters[i];
        each->trainable = !self->adapter.rank || engine_holding(self, i) == HELD_TRAINED;
        if ((model_splits_master(whole, each) || model_shards(whole, each)) &&
            !split_earlier_value(self, each, error))
            return false;
        if (!each->source.rows)
            model_make_room(whole, each, false);
    }
    self->trainer = trainer_begin(how);
    return self->trains = true;
}

bool osp_prepare(osp_engine *self, bool to_train, osp_error *error) {
    bool done = to_train ? engine_begin_training(self, error)
                         : engine_load_model(self, SETTINGS_FOR_INFERENCE, error);
    return engine_conclude(self, done, error);
}

// The lowest that the trainer does not have yet, or INT32_MAX.
static int64_t next_end_token(const end_tokens *known, const int32_t *ids, int count) {
    int64_t next = INT32_MAX;
    for (int i = 0; i < count; i++) {
        bool is_new = ids[i] != TOKEN_NONE;
        for (int j = 0; j < known->count; j++)
            is_new = is_new && known->ids[j] != ids[i];
        next = is_new ? min64(next, ids[i]) : next;
    }
    return next;
}

bool engine_learn_end_tokens(osp_engine *self, osp_error *error) {
    int32_t ids[EOS_ID_LIMIT + 1];
    int count = encoder_turn_ends(self->encoder, ids);
    if (*self->options.tokenizer) // it ends plain rows with a token that the model may not list
        ids[count++] = tokenizer_describe(self->tokenizer)->eos;
    end_tokens *known = &self->trainer.ends;
    while (known->count < EOS_ID_LIMIT) {
        int64_t negated = -next_end_token(known, ids, count);
        if (!comm_most(self->comm, "end tokens", &negated, 1, error))
            return false;
        if (negated == -INT32_MAX)
            break;
        known->ids[known->count++] = (int32_t)-negated;
    }
    return engine_add_end_tokens(self, known, error);
}

workload engine_training_workload(const osp_engine *self, const samples *all,
                                  int64_t step_samples) {
    int64_t count = min64(step_samples, all->count);
    return (workload){.kind = JOB_TRAIN,
                      .rows = min64(count * all->most_rows, all->facts.rows),
                      .tokens = min64(count * all->most_tokens, all->facts.tokens),
                      .longest = all->facts.longest_row,
                      .usual_tokens = divide_up(all->facts.tokens, all->count) * count,
                      .steps = self->trainer.recipe.total_steps,
                      .recompute = self->options.gradient_checkpointing};
}

run_state engine_run_state(osp_engine *self, uint64_t data_hash) {
    return (run_state){
        &self->model,          &self->trainer, data_hash, self->io, engine_buffer_bytes(self),
        .config = self->config};
}

static bool begin_real_training(osp_engine *self, osp_error *error) {
    if (self->options.dry_run)
        return FAIL(error, OSP_ERROR_USAGE,
                    "a dry run can only plan osp_fit, osp_generate or osp_evaluate");
    return engine_begin_training(self, error);
}

// Where the caller brings the batches, nothing tells the run's length but the options.
static bool begin_stepping(osp_engine *self, osp_error *error) {
    if (!begin_real_training(self, error))
        return false;
    return self->settled = self->settled || recipe_settle(&self->trainer.recipe, 0, error);
}

// A new placement moves all resident state through the disk, so it leaves room for larger batches.
static bool place_for_batch(osp_engine *self, const samples *own, int64_t *rows_before,
                            osp_error *error) {
    enum { ROWS, TOKENS, LONGEST };
    int64_t most[] = {own->count, own->facts.tokens, own->facts.longest_row};
    if (!comm_most(self->comm, "the size of a batch", most, COUNT_OF(most), error))
        return false;
    if (!most[ROWS])
        return FAIL(error, OSP_ERROR_INPUT, "no rank has a row with a target token");
    for (int rank = 0; rank < comm_rank(self->comm); rank++)
        *rows_before += comm_note(self->comm, rank)->counts[ROWS];
    samples all = {
        .facts = {.rows = most[ROWS], .longest_row = most[LONGEST], .tokens = most[TOKENS]},
        .count = most[ROWS],
        .most_rows = 1,
        .most_tokens = most[LONGEST]};
    workload exact = engine_training_workload(self, &all, all.count), roomy = exact;
    bool again = self->model.job.kind == JOB_TRAIN;
    roomy.rows = max64(exact.rows, again ? self->model.job.rows : 0);
    roomy.longest =
        max64(min64(round_up(exact.longest * 5 / 4, 64), self->trainer.recipe.max_length),
              again ? self->model.job.longest : 0);
    roomy.tokens = roomy.rows * roomy.longest;
    exact = engine_workload(self, exact);
    roomy = engine_workload(self, roomy);
    return engine_place(self, &exact, &roomy, error);
}

bool osp_train_batch(osp_engine *self, const osp_rows *rows, osp_step *step, osp_error *error) {
    double start = monotonic_seconds();
    samples all = {0};
    int64_t rows_before = 0;
    engine_begin_job(self);
    bool done = begin_stepping(self, error) && engine_read_own_samples(self, rows, &all, error) &&
                engine_check_same_tokenizer(self, error) && engine_learn_end_tokens(self, error) &&
                place_for_batch(self, &all, &rows_before, error);
    batch_clear(&self->batch);
    self->batch.next_place = rows_before;
    for (int64_t i = 0; done && i < all.count; i++)
        done = batch_add(&self->batch, all.data, i, error);
    samples_close(&all);
    done = done && trainer_step(&self->trainer, &self->model, &self->batch, step, error);
    if (!engine_conclude(self, done, error))
        return false;
    step->seconds = monotonic_seconds() - start;
    if (self->observer.step)
        self->observer.step(self->observer.context, step);
    return true;
}

int64_t osp_steps_taken(const osp_engine *engine) {
    return engine->trainer.steps;
}

bool osp_leave_training(osp_engine *self, osp_error *error) {
    job_kind kind = self->model.job.kind;
    return (kind != JOB_TRAIN && kind != JOB_ACCESS) || engine_unplace(self, error);
}

bool osp_free_optimizer(osp_engine *self, osp_error *error) {
    if (self->model.workspace && !model_flush(&self->model, error))
        return false;
    store_disown(self->store, STATE_MOMENTS);
    self->optimizer_freed = true;
    if (!engine_unplace(self, error))
        return false;
    model_forget_moments(&self->model);
    return true;
}

static path_text without_final_slashes(const char *folder) {
    size_t length = strlen(folder);
    while (length > 1 && folder[length - 1] == '/')
        length--;
    return path_format("%.*s", (int)length, folder);
}

bool osp_save_checkpoint(osp_engine *self, const char *folder, osp_error *error) {
    bool done = begin_stepping(self, error) && engine_place_for_access(self, 0, error);
    run_state run = engine_run_state(self, 0);
    done = done && checkpoint_save(&run, without_final_slashes(folder).text, error);
    return engine_conclude(self, done, error);
}

// A checkpoint can give a frozen weight a value, or take one back, so no placement outlasts it.
static bool load_verified(osp_engine *self, const char *folder, osp_error *error) {
    int64_t vocabulary = 0;
    if ((engine_leads(self) && !checkpoint_vocabulary(&self->model, folder, &vocabulary, error)) ||
        !comm_share(self->comm, "a vocabulary", &vocabulary, sizeof vocabulary, error) ||
        !engine_resize_vocabulary(self, vocabulary, error) || !engine_unplace(self, error) ||
        !checkpoint_make_room(&self->model, folder, error) ||
        !engine_place_for_access(self, 0, error))
        return false;
    run_state run = engine_run_state(self, 0);
    if (checkpoint_load(&run, folder, error) && engine_unplace(self, error))
        return engine_add_end_tokens(self, &self->trainer.ends, error);
    return error->status == OSP_ERROR_SYSTEM && engine_give_up(self, error);
}

static bool load_checkpoint(osp_engine *self, const char *folder, osp_error *error) {
    path_text path = without_final_slashes(folder);
    if (!begin_real_training(self, error))
        return false;
    run_state run = engine_run_state(self, 0);
    recipe before = self->trainer.recipe;
    self->trainer.recipe = self->settings.recipe;
    if ((!engine_leads(self) || (checkpoint_recover(io_queue_calls(self->io), path.text, error) &&
                                 checkpoint_verify(&run, path.text, error) &&
                                 checkpoint_settle(&self->trainer.recipe, path.text, error))) &&
        comm_share(self->comm, "a recipe", &self->trainer.recipe, sizeof(recipe), error) &&
        load_verified(self, path.text, error))
        return self->settled = true;
    self->trainer.recipe = before;
    return false;
}

bool osp_load_checkpoint(osp_engine *self, const char *folder, osp_error *error) {
    return engine_conclude(self, load_checkpoint(self, folder, error), error);
}
