// Finding what a job needs in the model's folder. No weight is read here.
#include "base/sizes.h"
#include "engine/engine.h"
#include "formats/hub.h"
#include "formats/model_folder.h"
#include "formats/weights.h"

#include <malloc.h>

enum { DEFAULT_MAX_LENGTH = 2048 };

int64_t engine_max_length(const osp_engine *self) {
    int64_t context = self->config ? self->model.shape.context : INT32_MAX;
    return min64(self->options.max_length ? self->options.max_length : DEFAULT_MAX_LENGTH, context);
}

const char *engine_text_folder(const osp_engine *self) {
    return *self->options.tokenizer ? self->options.tokenizer : self->folder.text;
}

bool engine_load_text(osp_engine *self, osp_error *error) {
    if (self->encoder)
        return true;
    const char *folder = engine_text_folder(self);
    if (!self->tokenizer &&
        !tokenizer_load(folder, engine_loading_bytes(self), &self->tokenizer, error))
        return false;
    if (!self->tokenizer && *self->options.tokenizer)
        return FAIL(error, OSP_ERROR_INPUT, "--tokenizer %s is no folder with a tokenizer", folder);
    malloc_trim(0);
    if (self->options.max_length > engine_max_length(self))
        notify(&self->observer, "--max-length is lowered to the model's context, %lld tokens",
               (long long)engine_max_length(self));
    int64_t vocabulary = self->config ? self->model.shape.vocabulary : INT32_MAX;
    return (self->encoder = encoder_open(folder, self->tokenizer, vocabulary, error));
}

static bool choose_spill_folder(osp_engine *self, osp_error *error) {
    if (*self->settings.offload_dir) {
        self->spill_folder = path_format("%s", self->settings.offload_dir);
        return true;
    }
    return default_offload_folder(&self->spill_folder, error);
}

// Opens the index's files, and returns where they begin among the engine's.
static bool open_files(osp_engine *self, const weights *index, int64_t *first, osp_error *error) {
    *first = BUFFER_COUNT(&self->files, io_file *);
    self->index_bytes += weights_memory_bytes(index);
    for (int i = 0; i < weights_file_count(index); i++) {
        const char *path = weights_file_path(index, i);
        int64_t bytes;
        if (!model_file_check(path, &bytes, error))
            return false;
        if (bytes > self->largest_file_bytes) {
            self->largest_file = path_format("%s", path);
            self->largest_file_bytes = bytes;
        }
        io_file *file = io_file_open(self->io, path, error);
        if (!file)
            return false;
        BUFFER_PUSH(&self->files, io_file *, file);
        if (!buffer_check(&self->files, error)) {
            io_file_close(file);
            return false;
        }
    }
    return true;
}

static bool bind(osp_engine *self, const weights *index, int first, int end, osp_error *error) {
    const architecture *shape = &self->model.shape;
    int64_t first_file;
    if (!open_files(self, index, &first_file, error))
        return false;
    for (int i = first; i < end; i++) {
        parameter *each = &self->model.parameters[i];
        const char *name = each->shape.name;
        // Of two tied tensors, some writers keep only the head.
        if (i == shape->head.weight && !weights_has(index, name) &&
            weights_has(index, "lm_head.weight"))
            name = "lm_head.weight";
        const stored_tensor *found = weights_find(index, name, each->shape.rows,
                                                  each->shape.columns, each->shape.vector, error);
        if (!found)
            return false;
        io_file *file = BUFFER_ITEMS(&self->files, io_file *)[first_file + found->file];
        each->source = tensor_in_file(file, found->offset, (dtype)found->form.type,
                                      each->shape.rows, each->shape.columns);
    }
    return true;
}

// A snapshot's folder is named by its commit, so the weights are those that go with the config.
static bool fetch_weights(osp_engine *self, osp_error *error) {
    const char *name = self->name.data;
    if (!strcmp(name, self->folder.text))
        return true;
    path_text pinned =
        path_format("%.*s@%s", (int)strcspn(name, "@"), name, strrchr(self->folder.text, '/') + 1);
    return hub_resolve(pinned.text, HUB_WITH_WEIGHTS, &self->observer, &self->folder, error);
}

static bool bind_weights(osp_engine *self, osp_error *error) {
    model *whole = &self->model;
    if (!self->options.dry_run && !fetch_weights(self, error))
        return false;
    weights *index = weights_open_folder(self->folder.text, error);
    if (!index)
        return false;
    self->has_weights = weights_file_count(index) > 0;
    bool done = self->has_weights
                    ? bind(self, index, 0, whole->shape.parameter_count, error)
                    : self->options.dry_run || FAIL(error, OSP_ERROR_INPUT,
                                                    "%s holds no weights: no model.safetensors, no "
                                                    "pytorch_model.bin, and no shards of either",
                                                    self->folder.text);
    weights_close(index);
    for (int i = 0; !self->has_weights && i < whole->parameter_count; i++) {
        parameter *each = &whole->parameters[i];
        each->source = tensor_in_file(NULL, 0, whole->shape.config_type, each->shape.rows,
                                      each->shape.columns);
    }
    self->stored_type = whole->parameters[whole->shape.blocks[0].output.weight].source.type;
    return done;
}

static void name_factor(parameter *factor, const parameter *weight, char which) {
    char name[ADAPTER_NAME_BYTES];
    adapter_tensor_name(name, weight->shape.name, which);
    snprintf(factor->shape.name, sizeof factor->shape.name, "%.*s", PARAMETER_NAME_BYTES - 1, name);
}

bool engine_adapt(osp_engine *self, osp_error *error) {
    model *whole = &self->model;
    int targets = 0;
    for (int i = 0; i < whole->shape.parameter_count; i++) {
        const parameter_shape *shape = &whole->parameters[i].shape;
        bool adaptable = model_is_projection(whole, i);
        bool targeted = !shape->vector && adapter_targets(&self->adapter, shape->name, adaptable);
        if (targeted && !adaptable)
            return FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "LoRA on %s is not supported: only the blocks' projections can be targets",
                        shape->name);
        targets += targeted;
    }
    if (!adapter_check_targets(&self->adapter, error))
        return false;
    if (!targets)
        return FAIL(error, OSP_ERROR_USAGE,
                    "LoRA's target modules match none of this model's, such as that of %s",
                    whole->parameters[whole->shape.blocks[0].inputs[0].weight].shape.name);
    for (int i = 0; i < whole->shape.parameter_count; i++) {
        parameter *weight = &whole->parameters[i];
        if (model_is_projection(whole, i) &&
            adapter_targets(&self->adapter, weight->shape.name, true)) {
            model_adapt(whole, weight, self->adapter.rank);
            name_factor(weight->down, weight, 'A');
            name_factor(weight->up, weight, 'B');
        }
    }
    whole->lora_scale = (float)adapter_scale(&self->adapter);
    whole->lora_dropout = (float)self->adapter.dropout;
    return true;
}

static bool bind_adapter(osp_engine *self, osp_error *error) {
    model *whole = &self->model;
    path_text folder;
    adapter_config config;
    if (!hub_resolve(self->options.adapter, HUB_ADAPTER, &self->observer, &folder, error) ||
        !adapter_config_read(&config, folder.text, whole->shape.family, error))
        return false;
    self->adapter = config;
    path_text path = path_join(folder.text, ADAPTER_WEIGHTS_FILE),
              pickled = path_join(folder.text, "adapter_model.bin");
    if (!path_exists(path.text) && path_exists(pickled.text))
        path = pickled;
    weights *index = engine_adapt(self, error) ? weights_open_file(path.text, error) : NULL;
    if (!index)
        return false;
    int factors = whole->parameter_count - whole->shape.parameter_count;
    bool done = bind(self, index, whole->shape.parameter_count, whole->parameter_count, error) &&
                (weights_count(index) == factors ||
                 FAIL(error, OSP_ERROR_UNSUPPORTED,
                      "%s holds %lld tensors, of which only %d are LoRA factors for this model",
                      path.text, (long long)weights_count(index), factors));
    weights_close(index);
    return done;
}

static bool bind_all(osp_engine *self, osp_error *error) {
    path_text generation_config = path_join(self->folder.text, "generation_config.json");
    if (!self->generation_config && path_exists(generation_config.text) &&
        !json_read_file(generation_config.text, &self->generation_config, error))
        return false;
    if (!bind_weights(self, error))
        return false;
    // An error in the head goes straight into the logits, so it keeps 8 bits.
    if (dtype_is_quantized(self->options.quantize) &&
        !model_quantize(&self->model, self->options.quantize, DTYPE_INT8, error))
        return false;
    if (*self->options.adapter && !bind_adapter(self, error)) {
        self->no_model = *error; // half an adapter is no model to go on with
        return false;
    }
    malloc_trim(0);
    return true;
}

bool engine_load_model(osp_engine *self, settings_purpose purpose, osp_error *error) {
    if (self->no_model.status != OSP_OK) {
        *error = self->no_model;
        return false;
    }
    if (!self->resolved || (purpose == SETTINGS_FOR_TRAINING && !self->trains)) {
        if (!settings_resolve(&self->settings, &self->opened_with, purpose, &self->observer,
                              error) ||
            !choose_spill_folder(self, error))
            return self->resolved = false;
        self->resolved = true;
    }
    self->bound = self->bound || bind_all(self, error);
    return self->bound &&
           (self->same_everywhere = self->same_everywhere || engine_check_same_model(self, error));
}

bool engine_load_for_access(osp_engine *self, osp_error *error) {
    return self->options.dry_run ? FAIL(error, OSP_ERROR_USAGE, "a dry run reads no weights")
                                 : engine_load_model(self, SETTINGS_FOR_INFERENCE, error);
}
