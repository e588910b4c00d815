// The files that a model is read from: no job writes them, and an export copies some.
#include "base/streams.h"
#include "formats/gguf/choice.h"
#include "formats/hub.h"
#include "formats/hub/cache.h"
#include "formats/model_folder.h"
#include "loading/internal.h"
#include "train/checkpoint_origin.h"

static void add_shards(const char *index, buffer *names) {
    buffer shards = {0};
    (void)model_index_shards(index, &shards, &(osp_error){0});
    buffer_append(names, shards.data, shards.size);
    names->failed |= shards.failed;
    buffer_free(&shards);
}

// What a folder is read for. Absent names count too, since making one would change the model.
// Whoever loads the folder says what is wrong with it.
static bool list_read_names(const char *folder, buffer *names, osp_error *error) {
    for (const char *const *name = model_companions; *name; name++)
        names_add(names, *name);
    for (const char *const *name = model_weight_names; *name; name++)
        names_add(names, *name);
    names_add(names, "config.json");
    names_add(names, ADAPTER_CONFIG_FILE);
    names_add(names, ADAPTER_WEIGHTS_FILE);
    names_add(names, ADAPTER_PICKLE_FILE);
    gguf_list_files(folder, 1, names);
    buffer found = {0};
    (void)folder_list(folder, &found, &(osp_error){0});
    FOR_EACH_NAME(name, &found) {
        if (path_has_suffix(name, ".safetensors") || path_has_suffix(name, ".index.json"))
            names_add(names, name);
        if (path_has_suffix(name, ".index.json"))
            add_shards(path_join(folder, name).text, names);
    }
    names->failed |= found.failed;
    buffer_free(&found);
    return buffer_check(names, error);
}

static bool check_folder(const char *path, const char *folder, const char *role, osp_error *error) {
    buffer names = {0};
    bool allowed = list_read_names(folder, &names, error);
    FOR_EACH_NAME(name, &names) {
        if (allowed && path_leads_to(path, path_join(folder, name).text))
            allowed =
                FAIL(error, OSP_ERROR_USAGE,
                     "cannot write %s: it is the %s's %s, which is only read", path, role, name);
    }
    buffer_free(&names);
    return allowed;
}

static bool check_parts(const char *path, const char *file, const char *role, osp_error *error) {
    bool is_input = path_leads_to(path, file);
    for (int part = 1; !is_input && part <= gguf_part_of(file).count; part++)
        is_input = path_leads_to(path, gguf_part_path(file, part).text);
    return !is_input ||
           FAIL(error, OSP_ERROR_USAGE, "cannot write %s: it is the %s's file, which is only read",
                path, role);
}

// A file that is added to a checkpoint would keep its run from removing it.
static bool check_checkpoint(const char *path, const char *folder, osp_error *error) {
    bool is_input = path_is_within(path, folder);
    buffer names = {0};
    (void)folder_list(folder, &names, &(osp_error){0}); // it may have been removed since
    FOR_EACH_NAME(name, &names) {
        is_input |= path_leads_to(path, path_join(folder, name).text);
    }
    buffer_free(&names);
    return !is_input || FAIL(error, OSP_ERROR_USAGE,
                             "cannot write %s: the checkpoint %s is only read", path, folder);
}

// `source` is what hub_resolve takes, or empty. Nothing is fetched.
static bool check_source(const char *path, const char *source, const char *role, osp_error *error) {
    const path_text folder = hub_local_folder(source);
    if (checkpoint_recognize(folder.text))
        return check_checkpoint(path, folder.text, error);
    if (*folder.text)
        return check_folder(path, folder.text, role, error);
    if (path_exists(source))
        return check_parts(path, source, role, error);
    const hub_name name = hub_name_parse(source);
    hub_cache cache;
    if (!*name.repository.text || !hub_cache_locate(&cache, name.repository.text, &(osp_error){0}))
        return true;
    if (path_is_within(path, cache.folder.text))
        return FAIL(error, OSP_ERROR_USAGE, "cannot write %s: it is in the hub's cache of the %s",
                    path, role);
    return !hub_cache_recall(&cache, name.revision.text) ||
           check_folder(path, hub_cache_snapshot(&cache).text, role, error);
}

// What MODEL and --adapter led to, which the options do not name.
static bool check_found(const loaded_model *self, const char *path, osp_error *error) {
    FOR_EACH_CHECKPOINT(each, self) {
        if (!check_checkpoint(path, each->folder.text, error))
            return false;
    }
    return check_source(path, self->adapter.folder.text, "adapter", error) &&
           check_source(path, self->text.recorded.text, "tokenizer", error);
}

bool loaded_check_destination(const loaded_model *self, const char *path, osp_error *error) {
    const osp_options *options = &self->runtime->options;
    if (*options->deepspeed && path_leads_to(path, options->deepspeed))
        return FAIL(error, OSP_ERROR_USAGE,
                    "cannot write %s: it is the DeepSpeed configuration, which is only read", path);
    const char *const files[] = {options->json_schema, options->generation_config,
                                 options->chat_template_kwargs, options->logit_bias};
    for (int i = 0; i < COUNT_OF(files); i++)
        if (*files[i] && strlen(files[i]) < OPTION_PATH_BYTES && path_leads_to(path, files[i]))
            return FAIL(error, OSP_ERROR_USAGE,
                        "cannot write %s: it holds settings of this job, and is only read", path);
    return check_source(path, self->source.name.data, "model", error) &&
           (self->source.gguf || !self->source.from_hub ||
            check_folder(path, self->source.folder.text, "model", error)) &&
           check_source(path, options->adapter, "adapter", error) &&
           check_source(path, options->tokenizer, "tokenizer", error) &&
           check_source(path, options->draft, "draft", error) && check_found(self, path, error);
}

// A file's own name is kept: in the hub's cache it is a link, and it leads to a GGUF model's parts.
static path_text absolute(const char *path) {
    if (!*path)
        return (path_text){""};
    if (path_is_folder(path))
        return path_resolve(path);
    const char *slash = strrchr(path, '/');
    return path_join(path_resolve(path_parent(path).text).text, slash ? slash + 1 : path);
}

void loaded_name_inputs(const loaded_model *self, run_inputs *names) {
    const osp_options *options = &self->runtime->options;
    const char *checkpoint = loaded_full_checkpoint(self);
    names->model = checkpoint ? absolute(checkpoint)
                              : hub_pinned_name(self->source.name.data, self->source.folder.text);
    if (!*names->model.text)
        names->model = absolute(self->source.folder.text);
    names->adapter = absolute(loaded_adapter_place(self));
    names->tokenizer = absolute(self->text.given.text);
    names->save_type = OPTION_GIVEN(options, save_dtype) ? options->save_dtype : DTYPE_UNKNOWN;
}

bool loaded_hold_export_sources(loaded_model *self, osp_error *error) {
    if (!self->source.gguf && gguf_recognize(self->text.given.text))
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "an export holds its tokenizer, and that of a GGUF file cannot be copied out; "
                    "name the original model as --tokenizer");
    reserve_standard_streams();
    return self->export_sources || self->runtime->options.dry_run ||
           !runtime_is_leader(self->runtime) ||
           (self->export_sources =
                export_sources_open(self->source.folder.text, loaded_tokenizer_folder(self),
                                    loaded_template_folder(self), self->source.config, error));
}
