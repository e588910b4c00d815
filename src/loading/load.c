// Loading a model, step by step. Each step is done once.
#include "base/machine.h"
#include "formats/model_folder.h"
#include "loading/internal.h"

// `origin` is the file that the config came from.
static bool open_model(loaded_model *self, const char *origin, osp_error *error) {
    architecture shape;
    if (!architecture_read_for(&shape, self->source.config, self->source.layout, error))
        return FAIL_WITHIN(error, "%s", origin);
    if (!model_open(&self->model, &shape, self->store, self->runtime->device, error))
        return false;
    if (self->model.shape.cpu_only && self->runtime->device->gpu)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "%s has no CUDA kernel yet; run this model with --device cpu",
                    self->model.shape.cpu_only);
    self->model.comm = self->asked.is_draft ? NULL : self->runtime->comm;
    return true;
}

static bool open_gguf_model(loaded_model *self, osp_error *error) {
    return loaded_read_gguf_config(&self->source, error) &&
           open_model(self, path_format("%s, as a config.json", self->source.folder.text).text,
                      error);
}

// Any GGUF file can still tokenize, and so can a folder with only a tokenizer.
static bool read_config(loaded_model *self, osp_error *error) {
    const char *folder = self->source.folder.text;
    if (self->source.gguf) {
        if (open_gguf_model(self, &self->unusable))
            return loaded_find_text(self, error);
        json_object_put(self->source.config);
        self->source.config = NULL;
        return true;
    }
    const path_text path = path_join(folder, "config.json");
    if (model_folder_read_config(folder, &self->source.config, &self->unusable))
        return open_model(self, path.text, error) && loaded_find_text(self, error);
    *error = self->unusable;
    return path_exists(path_join(folder, "tokenizer.json").text) && !path_exists(path.text);
}

bool loaded_open(loaded_model *self, runtime *shared, const char *name, load_request asked,
                 osp_error *error) {
    *self = (loaded_model){.runtime = shared, .asked = asked, .source.io = shared->io};
    return source_locate(&self->source, name, &shared->observer, error) &&
           loaded_find_base(self, error) && loaded_find_given_tokenizer(self, error) &&
           (self->store =
                store_open(shared->io, shared->device, shared->spill_folder.text, error)) &&
           read_config(self, error);
}

static bool quantize_frozen(loaded_model *self, osp_error *error) {
    // An error in the head goes straight into the logits, so it keeps 8 bits.
    if (!model_quantize(&self->model, self->asked.quantize, DTYPE_INT8, error))
        return false;
    for (int i = 0; i < self->model.parameter_count; i++)
        if (loaded_holding(self, i) == HELD_TRAINED)
            self->model.parameters[i].quantized = (tensor){0};
    const parameter *largest = model_main_weight(&self->model);
    if (dtype_is_quantized(largest->source.type) && !largest->quantized.rows)
        notify(loaded_listener(self),
               "--quantize %s leaves the weights in %s as they are, as it would hardly make them "
               "smaller",
               dtype_name(self->asked.quantize), dtype_name(largest->source.type));
    return true;
}

// Some of a GGUF model's config lies among its tensors, so what its header gave is not final.
static bool replace_header(loaded_model *self, osp_error *error) {
    if (!self->source.gguf || !gguf_is_header(self->source.gguf) || self->runtime->options.dry_run)
        return true;
    if (!source_fetch_gguf(&self->source, &self->runtime->observer, error))
        return false;
    json_object_put(self->source.config);
    self->source.config = NULL;
    return (loaded_set_model_aside(self, error) && open_gguf_model(self, error)) ||
           loaded_give_up(self, error);
}

static bool bind_all(loaded_model *self, settings_purpose purpose, osp_error *error) {
    if (!replace_header(self, error) || !loaded_read_generation_config(self, error) ||
        !(self->source.gguf ? loaded_bind_gguf : loaded_bind_weights)(self, error))
        return false;
    if (!loaded_bind_checkpoints(self, false, purpose, error) ||
        (*self->adapter.folder.text && !loaded_bind_adapter(self, error)) ||
        !loaded_bind_checkpoints(self, true, purpose, error) ||
        (dtype_is_quantized(self->asked.quantize) && !quantize_frozen(self, error))) {
        self->unusable = *error; // half an adapter is no model to go on with
        return false;
    }
    release_free_heap();
    return true;
}

// Turing has tensor cores for f16, and none for bf16.
static bool prefers_f16(const loaded_model *self) {
    const backend *device = self->runtime->device;
    return device->gpu && device->flops[DTYPE_F16] > device->flops[DTYPE_BF16] &&
           !self->model.shape.overflows_f16;
}

dtype loaded_default_type(const loaded_model *self) {
    const dtype stored = self->source.stored_type;
    return stored == DTYPE_BF16 && prefers_f16(self) ? DTYPE_F16 : stored;
}

bool loaded_prepare(loaded_model *self, settings_purpose purpose, osp_error *error) {
    if (self->unusable.status != OSP_OK) {
        *error = self->unusable;
        return false;
    }
    if (!runtime_resolve_settings(self->runtime, purpose, error))
        return false;
    if (purpose == SETTINGS_FOR_TRAINING && prefers_f16(self))
        settings_train_in_f16_by_default(&self->runtime->settings, &self->runtime->opened_with);
    if (self->phase == LOADING_OPENED && bind_all(self, purpose, error))
        self->phase = LOADING_BOUND;
    if (self->phase == LOADING_BOUND && loaded_check_same_model(self, error))
        self->phase = LOADING_READY;
    return self->phase == LOADING_READY;
}

bool loaded_prepare_for_access(loaded_model *self, osp_error *error) {
    return self->runtime->options.dry_run
               ? FAIL(error, OSP_ERROR_USAGE, "a dry run reads no weights")
               : loaded_prepare(self, SETTINGS_FOR_INFERENCE, error);
}
