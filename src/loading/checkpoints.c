// Putting a checkpoint on the model. The model is first what its run began with, which the hashes
// in state.json confirm. Then the parameters that the checkpoint holds are read from its file,
// where they lie, and are rounded as an export would round them.
#include "base/sizes.h"
#include "loading/internal.h"
#include "model/source_values.h"
#include "train/checkpoint_origin.h"
#include "train/run_identity.h"

#include <math.h>

typedef struct {
    loaded_model *loaded;
    const char *folder;
    checkpoint_origin origin;
    weight_files values;
} overlay;

static bool holds(const overlay *self, const parameter *each) {
    return weights_has(self->values.index, each->shape.name);
}

// ---- The model that the run began with

// The library can grow the vocabulary, after which both tables are in every checkpoint.
static bool grow_vocabulary(const overlay *self, osp_error *error) {
    loaded_model *loaded = self->loaded;
    model *whole = &loaded->model;
    const stored_tensor *table = weights_first(
        self->values.index, whole->parameters[whole->shape.embedding.tokens].shape.name);
    if (!table || table->form.rows <= whole->shape.vocabulary || loaded_has_adapter(loaded))
        return true;
    if (!loaded_set_vocabulary(loaded, table->form.rows, error))
        return false;
    whole->parameters[whole->shape.embedding.tokens].source = (tensor){0};
    whole->parameters[whole->shape.head.weight].source = (tensor){0};
    return true;
}

static bool add_factors(const overlay *self, osp_error *error) {
    if (!self->origin.is_adapter || loaded_has_adapter(self->loaded))
        return true;
    return self->origin.lora.rank
               ? loaded_add_adapter(self->loaded, &self->origin.lora, error)
               : FAIL(error, OSP_ERROR_USAGE,
                      "its run went on from an adapter that it does not record; name the "
                      "checkpoint as MODEL, and that adapter with --adapter");
}

// As f32, at the start of `memory`, which the caller unmaps.
static bool read_first_row(const model *whole, const parameter *each, arena *memory,
                           osp_error *error) {
    const int64_t columns = each->shape.columns;
    const int64_t row_bytes = round_up(columns * (int64_t)sizeof(float), IO_ALIGNMENT);
    const int64_t bytes = max64(decoder_bytes(&each->source, 1), 256 * KIB);
    if (!arena_map(memory, row_bytes + bytes, error))
        return false;
    decoder from = source_decoder(whole, each, 1, memory->base + row_bytes, bytes);
    return source_values(&from, each, 0, matrix_dense(memory->base, DTYPE_F32, 1, columns), error);
}

// What train/checkpoint.c computes from a model that is placed.
static bool hash_frozen(const overlay *self, uint64_t *hash, osp_error *error) {
    const model *whole = &self->loaded->model;
    bool done = true;
    *hash = 0;
    for (const parameter *each = whole->parameters;
         done && each < whole->parameters + whole->parameter_count; each++) {
        if (holds(self, each) || !each->source.rows)
            continue;
        arena row = {0};
        if ((done = read_first_row(whole, each, &row, error)))
            *hash =
                XXH3_64bits_withSeed(row.base, (size_t)each->shape.columns * sizeof(float), *hash);
        arena_unmap(&row);
    }
    return done;
}

static bool check_hashes(const overlay *self, osp_error *error) {
    json_object *state = self->origin.state;
    const model_source *source = &self->loaded->source;
    run_state run = {.config = source->config};
    uint64_t frozen;
    if (!source->has_weights || (source->gguf && gguf_is_header(source->gguf)))
        return true; // a dry run, which has downloaded nothing to compare
    return loaded_fingerprint_weights(self->loaded, &run.weights_hash, error) &&
           run_identity_check_model(&run, state, error) && hash_frozen(self, &frozen, error) &&
           (hash_agrees(state, "frozen_weights", frozen) ||
            FAIL(error, OSP_ERROR_INPUT, OTHER_WEIGHTS));
}

// An older checkpoint that leaves nothing out has no hash of its base. But another model's weights
// are farther from its own than its updates could have taken them.
static bool check_within_reach(const overlay *self, const parameter *before, const parameter *after,
                               osp_error *error) {
    const weight_reach reach = checkpoint_origin_reach(&self->origin);
    if (json_object_object_get(self->origin.state, "model_weights") || !before->source.file ||
        self->origin.is_adapter || !isfinite(reach.fixed))
        return true;
    arena rows[2] = {0};
    bool done = read_first_row(&self->loaded->model, before, &rows[0], error) &&
                read_first_row(&self->loaded->model, after, &rows[1], error);
    const float *first = (float *)(void *)rows[0].base, *last = (float *)(void *)rows[1].base;
    for (int64_t i = 0; done && i < after->shape.columns; i++)
        if (fabsf(last[i] - first[i]) > reach.fixed + reach.share * fabsf(first[i]))
            done = FAIL(error, OSP_ERROR_INPUT, OTHER_WEIGHTS);
    arena_unmap(&rows[0]);
    arena_unmap(&rows[1]);
    return done;
}

// ---- Its values

static bool bind_value(const overlay *self, parameter *target, osp_error *error) {
    const parameter before = *target;
    const parameter_shape *shape = &target->shape;
    const tensor_form form = {shape->name, DTYPE_F32, shape->vector ? 1 : 2, shape->rows,
                              .columns = shape->columns};
    const stored_tensor *found = source_take(self->values, form, error);
    if (!found)
        return false;
    parameter_set_home(target, source_place_of(&self->loaded->source, self->values, found), false);
    return check_within_reach(self, &before, target, error);
}

static bool bind_values(const overlay *self, osp_error *error) {
    model *whole = &self->loaded->model;
    for (parameter *each = whole->parameters; each < whole->parameters + whole->parameter_count;
         each++)
        if ((holds(self, each) || !each->source.rows) && !bind_value(self, each, error))
            return false;
    const tensor_names unused = weights_unused(self->values.index);
    return !*unused.text ||
           FAIL(error, OSP_ERROR_INPUT, "it holds tensors that have no place in this model: %s",
                unused.text);
}

// `asked` is DTYPE_UNKNOWN, or takes the place of the run's own type.
static void round_as_exported(const overlay *self, dtype asked) {
    loaded_model *loaded = self->loaded;
    const bool is_adapter = self->origin.is_adapter;
    dtype type = asked != DTYPE_UNKNOWN ? asked : self->origin.inputs.save_type;
    if (type == DTYPE_UNKNOWN)
        type = is_adapter ? DTYPE_F32 : loaded->source.stored_type;
    if (!is_adapter)
        loaded->source.stored_type = type;
    for (int i = 0; i < loaded->model.parameter_count; i++) {
        parameter *each = &loaded->model.parameters[i];
        if (!each->shape.in_f32 && (!is_adapter || loaded_holding(loaded, i) != NOT_HELD))
            tensor_narrow(&each->source, type);
    }
}

// A draft's damage could change no output.
static bool verify_values(const overlay *self, osp_error *error) {
    const loaded_model *loaded = self->loaded;
    const int64_t spare_bytes = loaded->runtime->budget_bytes - loaded_standing_bytes(loaded);
    const run_state reader = {.queue = loaded->runtime->io,
                              .buffer_bytes = max64(min64(spare_bytes / 2, 16 * MIB), MIB)};
    return loaded->runtime->options.dry_run || loaded->asked.is_draft ||
           checkpoint_verify_values(&reader, self->folder, error) ||
           FAIL_WITHIN(error, "cannot open the checkpoint %s", self->folder);
}

static bool lay_over(overlay *self, weights *index, dtype asked, osp_error *error) {
    loaded_model *loaded = self->loaded;
    if (!source_open_files(&loaded->source, index, &self->values, error) ||
        !verify_values(self, error))
        return false;
    if (!grow_vocabulary(self, error) || !add_factors(self, error) || !check_hashes(self, error) ||
        !bind_values(self, error))
        return FAIL_WITHIN(error, "cannot use %s with %s as its base", self->folder,
                           loaded->source.name.data);
    round_as_exported(self, asked);
    return loaded_add_end_tokens(loaded, &self->origin.ends, error);
}

static bool bind_checkpoint(loaded_model *loaded, const char *folder, dtype asked,
                            osp_error *error) {
    overlay self = {loaded, .folder = folder};
    weights *index = checkpoint_origin_read(&self.origin, loaded->runtime->io, folder, error)
                         ? weights_open_file(path_join(folder, CHECKPOINT_VALUES_FILE).text, error)
                         : NULL;
    const bool done = index && lay_over(&self, index, asked, error);
    weights_close(index);
    checkpoint_origin_close(&self.origin);
    return done;
}

bool loaded_bind_checkpoints(loaded_model *self, bool of_adapter, settings_purpose purpose,
                             osp_error *error) {
    const osp_options *options = &self->runtime->options;
    const int64_t count = BUFFER_COUNT(&self->checkpoints, checkpoint_layer);
    // Merging a whole model's checkpoint with --save-dtype rounds its weights only once.
    const bool is_asked = OPTION_GIVEN(options, save_dtype) && purpose == SETTINGS_FOR_INFERENCE &&
                          !*loaded_adapter_place(self);
    for (int64_t i = count - 1; i >= 0; i--) {
        const checkpoint_layer *each = &BUFFER_ITEMS(&self->checkpoints, checkpoint_layer)[i];
        if (each->is_adapter == of_adapter &&
            !bind_checkpoint(self, each->folder.text,
                             is_asked && !i ? options->save_dtype : DTYPE_UNKNOWN, error))
            return false;
    }
    return true;
}
