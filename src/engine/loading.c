// Loading a model: its settings, its weights' places and its adapter, each once.
#include "base/machine.h"
#include "engine/engine.h"

static bool choose_spill_folder(osp_engine *self, osp_error *error) {
    if (*self->settings.offload_dir) {
        self->spill_folder = path_format("%s", self->settings.offload_dir);
        return true;
    }
    return default_offload_folder(&self->spill_folder, error);
}

static bool quantize_frozen(osp_engine *self, osp_error *error) {
    // An error in the head goes straight into the logits, so it keeps 8 bits.
    if (!model_quantize(&self->model, self->options.quantize, DTYPE_INT8, error))
        return false;
    for (int i = 0; i < self->model.parameter_count; i++)
        if (engine_holding(self, i) == HELD_TRAINED)
            self->model.parameters[i].quantized = (tensor){0};
    return true;
}

static bool bind_all(osp_engine *self, osp_error *error) {
    if (!engine_read_generation_config(self, error) || !engine_bind_weights(self, error))
        return false;
    if ((*self->adapter_folder.text && !engine_bind_adapter(self, error)) ||
        (dtype_is_quantized(self->options.quantize) && !quantize_frozen(self, error))) {
        self->no_model = *error; // half an adapter is no model to go on with
        return false;
    }
    release_free_heap();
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
