#include "jobs/training.h"

#include "base/random.h"
#include "base/sizes.h"
#include "jobs/destinations.h"
#include "jobs/parameters.h"
#include "placing/reading.h"

#include <xxhash.h>

void training_open(training_session *self, placed_model *placed) {
    *self =
        (training_session){.runtime = placed->runtime, .loaded = placed->loaded, .placed = placed};
}

// ---- Beginning

static bool may_train(const training_session *self) {
    return self->phase != TRAINING_ENDED && self->phase != TRAINING_RULED_OUT;
}

// A value that was set before training is stored anew as a master weight, as it would be from a
// checkpoint, or a resumed run would round differently. It stands in as the source, from which a
// write of no rows copies them all.
static bool split_earlier_value(training_session *self, parameter *target, osp_error *error) {
    tensor source = target->source, earlier = target->weight;
    target->weight = (tensor){0};
    if (!target->has_value)
        return true;
    target->source = earlier;
    target->has_value = false;
    model_make_room(&self->loaded->model, target, false);
    bool done = placed_ensure_access(self->placed, 0, error) &&
                model_write(&self->loaded->model, &(row_transfer){.target = target}, error) &&
                placed_release(self->placed, error);
    target->source = source;
    return done || loaded_give_up(self->loaded, error);
}

static bool check_same_recipe(training_session *self, const recipe *how, osp_error *error) {
    if (!self->runtime->comm)
        return true;
    json_object *fields = recipe_to_json(how);
    const char *text = fields ? json_object_to_json_string(fields) : NULL;
    uint64_t hash = text ? random_derive(XXH3_64bits(text, strlen(text)),
                                         (uint64_t)self->runtime->settings.zero_stage)
                         : 0;
    json_object_put(fields);
    return (text || FAIL_MEMORY(error)) &&
           runtime_check_same(self->runtime, hash, "their training settings", SAME_FLAGS, error);
}

// This comes before the weights are downloaded.
static bool check_trainable(const loaded_model *loaded, osp_error *error) {
    return !loaded->source.gguf || loaded->runtime->options.lora.rank ||
           *loaded_adapter_place(loaded) ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s is a GGUF file, over which only LoRA can be trained; add --lora-rank, or "
                "fine-tune the original safetensors model",
                loaded->source.name.data);
}

// Refuses LoRA and quantization flags that do not go with each other, or with a loaded adapter.
static bool check_lora(const training_session *self, const recipe *how, osp_error *error) {
    const osp_options *options = &self->runtime->options;
    const char *adapter = loaded_adapter_place(self->loaded);
    int rank = self->loaded->adapter.config.rank;
    if (rank && how->lora.rank && how->lora.rank != rank)
        return FAIL(error, OSP_ERROR_USAGE,
                    "--lora-rank is %lld, but the adapter to go on from has rank %d",
                    (long long)how->lora.rank, rank);
    const lora_settings *asked = &options->lora;
    if (*adapter &&
        (asked->alpha || asked->dropout || *asked->target_modules || *asked->target_parameters))
        notify(&self->runtime->observer, "%s keeps its own alpha, dropout and target modules",
               *options->adapter ? options->adapter : adapter);
    return !dtype_is_quantized(how->frozen_type) || rank || how->lora.rank ||
           FAIL(error, OSP_ERROR_USAGE,
                "--quantize is for frozen weights, and full training changes them all; add "
                "--lora-rank, or leave out --quantize");
}

// A recipe has no targets for "all-linear", which asks for more than the default does.
static bool add_adapter(training_session *self, lora_settings lora, osp_error *error) {
    memcpy(lora.target_modules, self->runtime->options.lora.target_modules,
           sizeof lora.target_modules);
    return loaded_add_adapter(self->loaded, &lora, error);
}

// Chooses the parameters to train, and the form in which their state is kept.
static bool mark_trained(training_session *self, const recipe *how, osp_error *error) {
    const runtime *shared = self->runtime;
    model *whole = &self->loaded->model;
    // A copy in f16 takes two bytes more, and pays only where it crosses a bus.
    whole->split_type = how->compute_type;
    whole->split_masters =
        how->compute_type == DTYPE_BF16 || (how->compute_type == DTYPE_F16 && shared->device->gpu);
    whole->shards_state = shared->comm && shared->settings.zero_stage;
    whole->packs_moments = how->adam.moments == MOMENTS_8BIT;
    for (int i = 0; i < whole->parameter_count; i++) {
        parameter *each = &whole->parameters[i];
        each->trainable =
            !each->shape.constant &&
            (!loaded_has_adapter(self->loaded) || loaded_holding(self->loaded, i) == HELD_TRAINED);
        if ((model_splits_master(whole, each) || model_shards(whole, each)) &&
            !split_earlier_value(self, each, error))
            return false;
        if (!each->source.rows)
            model_make_room(whole, each, false);
    }
    return true;
}

bool training_begin(training_session *self, osp_error *error) {
    loaded_model *loaded = self->loaded;
    if (!may_train(self))
        return FAIL(error, OSP_ERROR_USAGE,
                    "the optimizer has been freed, so this engine trains no more");
    if (training_has_begun(self)) // preparing for training again would reset the recipe
        return loaded_prepare(loaded, SETTINGS_FOR_INFERENCE, error);
    if (!check_trainable(loaded, error) || !loaded_prepare(loaded, SETTINGS_FOR_TRAINING, error) ||
        !placed_release(self->placed, error))
        return false;
    recipe *how = &self->runtime->settings.recipe;
    how->max_length = loaded_max_length(loaded);
    how->frozen_type = loaded->asked.quantize;
    bool adds_adapter = how->lora.rank && !loaded_has_adapter(loaded);
    if (!check_lora(self, how, error) || !loaded_hold_export_sources(loaded, error) ||
        !check_same_recipe(self, how, error) ||
        (adds_adapter && !add_adapter(self, how->lora, error)) || !mark_trained(self, how, error))
        return false;
    self->trainer = trainer_begin(how);
    loaded_name_inputs(loaded, &self->inputs);
    self->placed->trainer = &self->trainer;
    self->phase = TRAINING_BEGUN;
    return true;
}

bool training_settle(training_session *self, int64_t sample_count, osp_error *error) {
    bool settled = recipe_settle(&self->trainer.recipe, sample_count, error);
    self->phase = settled ? TRAINING_SETTLED : TRAINING_BEGUN;
    return settled;
}

// The lowest of the ids that is not known yet, or INT32_MAX.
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

bool training_learn_end_tokens(training_session *self, osp_error *error) {
    int32_t ids[EOS_ID_LIMIT + 1];
    int count = encoder_turn_ends(self->loaded->text.encoder, ids);
    // That of --tokenizer ends plain rows with a token that the model may not list.
    if (*self->loaded->asked.tokenizer)
        ids[count++] = tokenizer_describe(self->loaded->text.tokenizer)->eos;
    end_tokens *known = &self->trainer.ends;
    while (known->count < EOS_ID_LIMIT) {
        int64_t negated = -next_end_token(known, ids, count);
        if (!comm_most(self->runtime->comm, "end tokens", &negated, 1, error))
            return false;
        if (negated == -INT32_MAX)
            break;
        known->ids[known->count++] = (int32_t)-negated;
    }
    return loaded_add_end_tokens(self->loaded, known, error);
}

workload training_workload(const training_session *self, const samples *all, int64_t step_samples) {
    int64_t count = min64(step_samples, all->count);
    return (workload){.kind = JOB_TRAIN,
                      .rows = min64(count * all->most_rows, all->facts.rows),
                      .tokens = min64(count * all->most_tokens, all->facts.tokens),
                      .longest = all->facts.longest_row,
                      .usual_tokens = divide_up(all->facts.tokens, all->count) * count,
                      .steps = self->trainer.recipe.total_steps,
                      .recompute = self->runtime->options.gradient_checkpointing};
}

run_state training_run_state(training_session *self, uint64_t data_hash) {
    return (run_state){&self->loaded->model,
                       &self->trainer,
                       data_hash,
                       self->runtime->io,
                       placed_buffer_bytes(self->placed),
                       .config = self->loaded->source.config,
                       .inputs = &self->inputs};
}

// ---- From a callback

bool training_check_no_run(const training_session *self, osp_error *error) {
    return !self->run_folder ||
           FAIL(error, OSP_ERROR_USAGE,
                "during a run, a callback may only generate, evaluate, read parameters and save");
}

bool training_check_destination(const training_session *self, const char *folder,
                                osp_error *error) {
    if (!self->run_folder)
        return true;
    if (path_is_within(folder, self->run_folder) && path_is_within(self->run_folder, folder))
        return FAIL(error, OSP_ERROR_USAGE,
                    "cannot write %s: the run itself saves there; choose another folder, such as "
                    "one within it",
                    folder);
    return destination_check_free(folder, self->run_folder, error);
}

// ---- A step at a time

static bool begin_unless_dry_run(training_session *self, osp_error *error) {
    if (self->runtime->options.dry_run)
        return FAIL(error, OSP_ERROR_USAGE,
                    "a dry run can only plan osp_fit, osp_generate or osp_evaluate");
    return training_begin(self, error);
}

// Where the caller brings the batches, nothing tells the run's length but the options.
static bool begin_stepping(training_session *self, osp_error *error) {
    return begin_unless_dry_run(self, error) &&
           (self->phase == TRAINING_SETTLED || training_settle(self, 0, error));
}

// A new placement moves all resident state through the disk, so it leaves room for larger batches.
static bool place_for_batch(training_session *self, const samples *own, int64_t *rows_before,
                            osp_error *error) {
    enum { ROWS, TOKENS, LONGEST };
    int64_t most[] = {own->count, own->facts.tokens, own->facts.longest_row};
    if (!comm_most(self->runtime->comm, "the size of a batch", most, COUNT_OF(most), error))
        return false;
    if (!most[ROWS])
        return FAIL(error, OSP_ERROR_INPUT, "no rank has a row with a target token");
    for (int rank = 0; rank < comm_rank(self->runtime->comm); rank++)
        *rows_before += comm_note(self->runtime->comm, rank)->counts[ROWS];
    samples all = {
        .facts = {.rows = most[ROWS], .longest_row = most[LONGEST], .tokens = most[TOKENS]},
        .count = most[ROWS],
        .most_rows = 1,
        .most_tokens = most[LONGEST]};
    workload exact = training_workload(self, &all, all.count), larger = exact;
    bool again = self->loaded->model.job.kind == JOB_TRAIN;
    larger.rows = max64(exact.rows, again ? self->loaded->model.job.rows : 0);
    larger.longest =
        max64(min64(round_up(exact.longest * 5 / 4, 64), self->trainer.recipe.max_length),
              again ? self->loaded->model.job.longest : 0);
    larger.tokens = larger.rows * larger.longest;
    exact = placed_workload(self->placed, exact);
    larger = placed_workload(self->placed, larger);
    return placed_ensure(self->placed, &exact, &larger, error);
}

bool training_step(training_session *self, const osp_rows *rows, osp_step *step, osp_error *error) {
    samples all = {0};
    int64_t rows_before = 0;
    placed_begin_job(self->placed);
    bool done =
        begin_stepping(self, error) && placed_read_own_samples(self->placed, rows, &all, error) &&
        loaded_check_same_tokenizer(self->loaded, error) &&
        training_learn_end_tokens(self, error) && place_for_batch(self, &all, &rows_before, error);
    batch_clear(&self->placed->batch);
    self->placed->batch.next_place = rows_before;
    for (int64_t i = 0; done && i < all.count; i++)
        done = batch_add(&self->placed->batch, all.data, i, error);
    samples_close(&all);
    return done &&
           trainer_step(&self->trainer, &self->loaded->model, &self->placed->batch, step, error);
}

bool training_leave(training_session *self, osp_error *error) {
    job_kind kind = self->loaded->model.job.kind;
    return (kind != JOB_TRAIN && kind != JOB_ACCESS) || placed_release(self->placed, error);
}

bool training_free_optimizer(training_session *self, osp_error *error) {
    if (self->loaded->model.workspace && !model_flush(&self->loaded->model, error))
        return false;
    store_disown(self->loaded->store, STATE_MOMENTS);
    self->phase = training_has_begun(self) ? TRAINING_ENDED : TRAINING_RULED_OUT;
    if (!placed_release(self->placed, error))
        return false;
    model_forget_moments(&self->loaded->model);
    return true;
}

// ---- Checkpoints

static path_text without_final_slashes(const char *folder) {
    size_t length = strlen(folder);
    while (length > 1 && folder[length - 1] == '/')
        length--;
    return path_format("%.*s", (int)length, folder);
}

bool training_save_checkpoint(training_session *self, const char *folder, osp_error *error) {
    bool done = training_check_destination(self, folder, error) && begin_stepping(self, error) &&
                placed_ensure_access(self->placed, 0, error);
    run_state run = training_run_state(self, 0);
    return done &&
           (!runtime_is_leader(self->runtime) ||
            (loaded_check_destination(self->loaded, folder, error) &&
             loaded_fingerprint_weights(self->loaded, &run.weights_hash, error))) &&
           checkpoint_check_replaceable(&run, folder, error) &&
           checkpoint_save(&run, without_final_slashes(folder).text, error);
}

// A checkpoint can give a frozen weight a value, or take one back, so no placement outlasts it.
static bool load_verified(training_session *self, const char *folder, osp_error *error) {
    int64_t vocabulary = 0;
    if ((runtime_is_leader(self->runtime) &&
         !checkpoint_vocabulary(&self->loaded->model, folder, &vocabulary, error)) ||
        !comm_share(self->runtime->comm, "a vocabulary", &vocabulary, sizeof vocabulary, error) ||
        !vocabulary_resize(self->placed, vocabulary, true, error) ||
        !placed_release(self->placed, error) ||
        !checkpoint_make_room(&self->loaded->model, folder, error) ||
        !placed_ensure_access(self->placed, 0, error))
        return false;
    run_state run = training_run_state(self, 0);
    if (checkpoint_load(&run, folder, error) && placed_release(self->placed, error))
        return loaded_add_end_tokens(self->loaded, &self->trainer.ends, error);
    return error->status == OSP_ERROR_SYSTEM && loaded_give_up(self->loaded, error);
}

bool training_load_checkpoint(training_session *self, const char *folder, osp_error *error) {
    path_text path = without_final_slashes(folder);
    if (!begin_unless_dry_run(self, error))
        return false;
    run_state run = training_run_state(self, 0);
    recipe before = self->trainer.recipe;
    self->trainer.recipe = self->runtime->settings.recipe;
    if ((!runtime_is_leader(self->runtime) ||
         (checkpoint_recover(io_queue_calls(self->runtime->io), path.text, error) &&
          checkpoint_verify(&run, path.text, error) &&
          checkpoint_settle(&self->trainer.recipe, path.text, error))) &&
        comm_share(self->runtime->comm, "a recipe", &self->trainer.recipe, sizeof(recipe), error) &&
        load_verified(self, path.text, error)) {
        self->phase = TRAINING_SETTLED;
        return true;
    }
    self->trainer.recipe = before;
    return false;
}
