// From MODEL and --adapter to what they lie on. An adapter's folder names a base; a checkpoint
// names its run's model, adapter and tokenizer, of which the first two may be checkpoints again.
#include "formats/gguf/choice.h"
#include "formats/hub.h"
#include "loading/internal.h"
#include "train/checkpoint_origin.h"

enum { CHECKPOINT_DEPTH_LIMIT = 16 };

// As a file, a folder, or FOLDER:TAG.
static bool is_here(const char *name) {
    return path_exists(name) || *hub_local_folder(name).text;
}

static bool check_still_there(const char *path, const char *folder, const char *role,
                              const char *remedy, osp_error *error) {
    return !*path || is_here(path) ||
           FAIL(error, OSP_ERROR_INPUT, "%s was trained with the %s %s, which is gone; %s", folder,
                role, path, remedy);
}

// Leaves nothing to close.
static bool read_origin(const loaded_model *self, const char *folder, checkpoint_origin *origin,
                        osp_error *error) {
    const bool done = checkpoint_origin_read(origin, self->runtime->io, folder, error);
    checkpoint_origin_close(origin);
    return done;
}

// Lists the checkpoint below those that were found before it.
static bool add_checkpoint(loaded_model *self, const char *folder, const checkpoint_origin *origin,
                           osp_error *error) {
    if (BUFFER_COUNT(&self->checkpoints, checkpoint_layer) == CHECKPOINT_DEPTH_LIMIT)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "more than %d checkpoints lie on one another at %s; merge one of them",
                    CHECKPOINT_DEPTH_LIMIT, folder);
    BUFFER_PUSH(&self->checkpoints, checkpoint_layer,
                {path_format("%s", folder), origin->is_adapter});
    if (!buffer_check(&self->checkpoints, error))
        return false;
    if (*self->asked.tokenizer || self->asked.is_draft)
        return true;
    self->text.recorded = origin->inputs.tokenizer;
    self->asked.tokenizer = self->text.recorded.text;
    return check_still_there(self->asked.tokenizer, folder, "tokenizer", "name it with --tokenizer",
                             error);
}

static bool check_adapter_there(const run_inputs *inputs, const char *folder, osp_error *error) {
    return check_still_there(inputs->adapter.text, folder, "adapter",
                             "name the checkpoint as MODEL, and that adapter with --adapter",
                             error);
}

// `name` is an adapter, a checkpoint of one, or empty.
static bool take_adapter(loaded_model *self, const char *name, osp_error *error) {
    path_text *folder = &self->adapter.folder;
    if (*name && !hub_resolve(name, HUB_ADAPTER, &self->runtime->observer, folder, error))
        return false;
    while (checkpoint_recognize(folder->text)) {
        checkpoint_origin origin;
        if (!read_origin(self, folder->text, &origin, error))
            return false;
        if (!origin.is_adapter)
            return FAIL(error, OSP_ERROR_USAGE,
                        "%s is a checkpoint of a whole model, not of LoRA; name it as MODEL",
                        folder->text);
        if (!add_checkpoint(self, folder->text, &origin, error) ||
            !check_adapter_there(&origin.inputs, folder->text, error))
            return false;
        *folder = origin.inputs.adapter;
    }
    return true;
}

static bool is_adapter_alone(const char *folder) {
    return path_exists(path_join(folder, ADAPTER_CONFIG_FILE).text) &&
           !path_exists(path_join(folder, "config.json").text);
}

// Makes the base of the source the source. `recorded` is what that says of its base, or empty.
static bool go_down(loaded_model *self, const char *recorded, osp_error *error) {
    const path_text above = path_format("%s", self->source.name.data);
    const char *given = self->asked.base_model;
    // Where checkpoints lie on one another, --base-model is meant for the lowest.
    const bool obeys = *given && (!checkpoint_recognize(recorded) || checkpoint_recognize(given));
    const char *base = obeys ? given : recorded;
    if (obeys)
        self->asked.base_model = "";
    if (!*base)
        return FAIL(error, OSP_ERROR_USAGE,
                    "%s does not record the model that it was trained on; name that with "
                    "--base-model",
                    above.text);
    if (!obeys && *base == '/' &&
        !check_still_there(base, above.text, "model", "name it with --base-model", error))
        return false;
    if (!source_locate(&self->source, base, &self->runtime->observer, error))
        return FAIL_WITHIN(error, "the base of %s%s", above.text,
                           obeys ? "" : ", for which --base-model can name another place");
    return !is_adapter_alone(self->source.folder.text) ||
           FAIL(error, OSP_ERROR_UNSUPPORTED, "the base of %s is %s, which is an adapter too",
                above.text, base);
}

static bool is_local_model(const char *name) {
    const path_text folder = hub_local_folder(name);
    if (!*folder.text)
        return path_exists(name) && gguf_recognize(name);
    buffer files = {0};
    gguf_list_files(folder.text, 1, &files);
    const bool has_gguf = gguf_lists_model(&files);
    buffer_free(&files);
    return has_gguf || path_exists(path_join(folder.text, "config.json").text) ||
           checkpoint_recognize(folder.text);
}

// A relative path is from the working directory, as in PEFT. Failing that, it is from the one in
// which the adapter was trained, which is likely to be above it.
static path_text place_base(const loaded_model *self, path_text base) {
    const char *revision = strrchr(base.text, '@'); // which PEFT ignores for a folder
    const path_text bare =
        path_format("%.*s", revision ? (int)(revision - base.text) : PATH_MAX, base.text);
    if (!*base.text || is_here(base.text))
        return base;
    if (path_exists(bare.text))
        return bare;
    if (*base.text == '/' || self->source.from_hub)
        return base;
    for (path_text above = path_resolve(self->source.folder.text); above.text[1];) {
        above = path_parent(above.text);
        const path_text path = path_join(above.text, base.text);
        if (is_local_model(path.text))
            return path;
    }
    return base;
}

static bool open_adapter_as_model(loaded_model *self, osp_error *error) {
    path_text base;
    const path_text name = path_format("%s", self->source.name.data);
    if (*self->asked.adapter)
        return FAIL(error, OSP_ERROR_USAGE,
                    "%s is an adapter, and --adapter names another; only one can be applied",
                    name.text);
    self->adapter.folder = self->source.folder;
    if (!adapter_read_base(self->adapter.folder.text, &base, error) ||
        !go_down(self, place_base(self, base).text, error))
        return false;
    notify(loaded_listener(self), "%s is an adapter, and is applied to %s", name.text,
           self->source.name.data);
    return true;
}

// Under a checkpoint of LoRA, --adapter is the one that its run began with. One of a whole model is
// left as the source, like any base.
static bool open_checkpoint_as_model(loaded_model *self, osp_error *error) {
    const char *folder = self->source.folder.text, *given = self->asked.adapter;
    checkpoint_origin origin;
    const run_inputs *inputs = &origin.inputs;
    if (!read_origin(self, folder, &origin, error))
        return false;
    if (!origin.is_adapter)
        return take_adapter(self, given, error);
    if (*given && *inputs->model.text && !*inputs->adapter.text)
        return FAIL(
            error, OSP_ERROR_USAGE,
            "%s is a checkpoint of LoRA, and --adapter names another; only one can be applied",
            folder);
    return add_checkpoint(self, folder, &origin, error) &&
           (*given || check_adapter_there(inputs, folder, error)) &&
           take_adapter(self, *given ? given : inputs->adapter.text, error) &&
           go_down(self, inputs->model.text, error);
}

static bool open_checkpoint_as_base(loaded_model *self, osp_error *error) {
    const char *folder = self->source.folder.text;
    checkpoint_origin origin;
    return read_origin(self, folder, &origin, error) &&
           (!origin.is_adapter ||
            FAIL(error, OSP_ERROR_USAGE, "%s is a checkpoint of LoRA, which cannot be a base",
                 folder)) &&
           add_checkpoint(self, folder, &origin, error) &&
           go_down(self, origin.inputs.model.text, error);
}

static bool open_plain_model(loaded_model *self, osp_error *error) {
    const char *base = self->asked.base_model, *name = self->source.name.data;
    if (*base && strcmp(base, name) != 0 && !path_is_same(base, name))
        return FAIL(error, OSP_ERROR_USAGE,
                    "--base-model is for a MODEL that is a checkpoint or an adapter, and %s is "
                    "neither",
                    name);
    return take_adapter(self, self->asked.adapter, error) &&
           loaded_find_adapter_beside(self, error);
}

bool loaded_find_base(loaded_model *self, osp_error *error) {
    const char *folder = self->source.folder.text;
    bool done = checkpoint_recognize(folder) ? open_checkpoint_as_model(self, error)
                : is_adapter_alone(folder)   ? open_adapter_as_model(self, error)
                                             : open_plain_model(self, error);
    while (done && checkpoint_recognize(folder))
        done = open_checkpoint_as_base(self, error);
    return done;
}
