// Exporting a model, an adapter, or a model with its adapter merged in.
#include "jobs/export_job.h"

#include "base/sizes.h"
#include "jobs/export_flow.h"

// ---- What an export holds

static bool describe_adapter(const loaded_model *self, json_object **config, osp_error *error) {
    const parameter_shape *main_weight = &model_main_weight(&self->model)->shape;
    const bool transposed = main_weight->transposed != main_weight->stored.flipped;
    buffer text = {0};
    bool done = adapter_config_format(&self->adapter.config, loaded_base_name(self),
                                      transposed && !main_weight->experts, &text, error) &&
                json_parse(text.data, text.size, config, error);
    buffer_free(&text);
    return done;
}

static bool list_tensors(export_job *self, bool adapter, osp_error *error) {
    for (int i = 0; i < self->loaded->model.parameter_count; i++) {
        parameter *each = &self->loaded->model.parameters[i];
        adapter_name names[2] = {0};
        int count = adapter ? loaded_adapter_names(self->loaded, i, names) : !each->is_factor;
        for (int j = 0; j < count; j++)
            BUFFER_PUSH(&self->tensors, exported_tensor, {each, names[j]});
    }
    return buffer_check(&self->tensors, error);
}

static const buffer *kept_list(const export_job *self, bool adapter) {
    return adapter ? &self->loaded->adapter.towers : &self->loaded->source.kept;
}

static void add_form(export_job *self, tensor_form form, const char *name) {
    buffer_append(&self->forms, &form, sizeof form);
    buffer_append(&self->names, name, strlen(name) + 1);
    self->bytes += tensor_bytes(&form);
}

static dtype exported_type(const export_job *self, const parameter *each) {
    return each->shape.in_f32 ? DTYPE_F32 : self->request.type;
}

static tensor_form kept_form(const export_job *self, const kept_tensor *each) {
    tensor_form form = kept_value(each)->stored.form;
    form.type = kept_value(each)->scales ? self->request.type : form.type;
    return form;
}

// A model is written as its source has it, so that whatever read the one reads the other.
static void add_forms_of(export_job *self, const exported_tensor *each, bool adapter) {
    const model_source *source = &self->loaded->source;
    const parameter_shape *shape = &each->source->shape;
    for (int64_t i = 0; i < (adapter ? 1 : source_tensor_count(source, shape)); i++) {
        stored_name name;
        tensor_form form = adapter ? adapter_tensor_form(each->source, each->name.text)
                                   : source_tensor_form(source, shape, i, &name);
        form.type = exported_type(self, each->source);
        add_form(self, form, adapter ? form.name : source_exported_name(source, form.name).text);
    }
}

static bool list_forms(export_job *self, bool adapter, osp_error *error) {
    loaded_model *loaded = self->loaded;
    for (int64_t i = 0; i < BUFFER_COUNT(&self->tensors, exported_tensor); i++)
        add_forms_of(self, &BUFFER_ITEMS(&self->tensors, exported_tensor)[i], adapter);
    if (!adapter && !kept_pair(&loaded->source.kept, &loaded->adapter.towers,
                               loaded->adapter.config.rank, error))
        return false;
    FOR_EACH_KEPT(each, kept_list(self, adapter)) {
        if (!kept_check_copyable(kept_value(each), error))
            return false;
        add_form(self, kept_form(self, each), each->stored.form.name);
    }
    if (!buffer_check(&self->forms, error) || !buffer_check(&self->names, error))
        return false;
    tensor_form *forms = BUFFER_ITEMS(&self->forms, tensor_form);
    self->request.tensors = forms;
    self->request.tensor_count = (int)BUFFER_COUNT(&self->forms, tensor_form);
    const char *name = self->names.data;
    for (int i = 0; i < self->request.tensor_count; i++, name += strlen(name) + 1)
        forms[i].name = name;
    return true;
}

bool export_job_open(export_job *self, placed_model *placed, const char *folder, export_kind kind,
                     bool trained, osp_error *error) {
    *self = (export_job){.runtime = placed->runtime,
                         .loaded = placed->loaded,
                         .placed = placed,
                         .trained = trained,
                         .kind = kind};
    const osp_options *options = &self->runtime->options;
    const bool may_be_adapter = trained && kind != EXPORT_OF_MERGE;
    if (self->loaded->source.gguf && !(may_be_adapter && loaded_has_adapter(self->loaded)))
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "%s is a GGUF file, which cannot be merged or exported; do that with the "
                    "original safetensors model. To use an adapter with this file, pass it as "
                    "--adapter, or convert it for llama.cpp with convert_lora_to_gguf.py",
                    self->loaded->source.name.data);
    if (!loaded_prepare(self->loaded, SETTINGS_FOR_INFERENCE, error) ||
        (*options->tokenizer && !loaded_open_text(self->loaded, error)) ||
        !loaded_hold_export_sources(self->loaded, error))
        return false;
    bool adapter = may_be_adapter && loaded_has_adapter(self->loaded);
    dtype usual_type = adapter ? DTYPE_F32 : self->loaded->source.stored_type;
    self->request = (export_request){
        .folder = folder,
        .sources = self->loaded->export_sources,
        .type = OPTION_GIVEN(options, save_dtype) ? options->save_dtype : usual_type,
        .vocabulary = self->loaded->model.shape.vocabulary,
        .multimodal = self->loaded->model.shape.wrapper,
        .generation_config =
            self->loaded->text.has_own_end_tokens ? self->loaded->text.generation_config : NULL,
        .keeps_job = kind == EXPORT_ON_REQUEST,
        .replaceable = &self->replaceable,
        .overwrite = options->overwrite_output_dir};
    return list_tensors(self, adapter, error) && list_forms(self, adapter, error) &&
           (!adapter || describe_adapter(self->loaded, &self->request.adapter_config, error)) &&
           export_job_begin_record(self, error) && export_job_name_base(self, error);
}

void export_job_close(export_job *self) {
    json_object_put(self->request.adapter_config);
    json_object_put(self->request.record);
    json_object_put(self->found);
    buffer_free(&self->tensors);
    buffer_free(&self->forms);
    buffer_free(&self->names);
    buffer_free(&self->card);
    buffer_free(&self->replaceable);
    buffer_free(&self->in_the_way);
    *self = (export_job){0};
}

// ---- Writing it

// A merge can be done again, but what was trained would be lost.
static const osp_observer *stopper_of(const export_job *self) {
    return self->trained ? NULL : &self->runtime->observer;
}

static bool export_kept(export_job *self, const export_flow *flow, osp_progress *progress,
                        osp_error *error) {
    FOR_EACH_KEPT(each, kept_list(self, self->request.adapter_config)) {
        const tensor_form form = kept_form(self, each);
        if (!may_continue(stopper_of(self), error) ||
            !export_flow_kept(flow, each, form.type, error))
            return false;
        progress->done += tensor_bytes(&form);
        notify_progress(&self->runtime->observer, *progress);
    }
    return true;
}

static bool export_tensors(export_job *self, export_flow flow, osp_error *error) {
    const export_request *request = &self->request;
    if (runtime_is_leader(self->runtime) &&
        (!export_job_make_card(self, error) ||
         !(flow.output = export_begin(self->runtime->io, request, error))))
        return false;
    osp_progress progress = {"saving", "bytes", .total = self->bytes};
    bool done = true;
    for (int64_t i = 0; done && i < BUFFER_COUNT(&self->tensors, exported_tensor); i++) {
        parameter *each = BUFFER_ITEMS(&self->tensors, exported_tensor)[i].source;
        const dtype type = exported_type(self, each);
        done = may_continue(stopper_of(self), error) &&
               export_flow_parameter(&flow, each, type, error);
        progress.done += each->shape.rows * each->shape.columns * dtype_bytes(type);
        notify_progress(&self->runtime->observer, progress);
    }
    done = done && (!flow.output || (export_kept(self, &flow, &progress, error) &&
                                     export_commit(flow.output, error)));
    export_close(flow.output);
    return done;
}

bool export_job_write(export_job *self, osp_error *error) {
    const bool merges = !self->request.adapter_config;
    const int64_t merging_bytes = merges ? export_merging_bytes(self->loaded) : 0;
    if (!placed_ensure_access(self->placed, merging_bytes, error))
        return false;
    if (self->runtime->options.dry_run)
        return true;
    const int64_t buffer_bytes = placed_buffer_bytes(self->placed);
    export_flow flow = {self->loaded, .merges = merges};
    flow.reading_bytes = kept_list(self, !merges)->size ? min64(buffer_bytes / 2, 8 * MIB) : 0;
    self->request.memory_bytes = buffer_bytes - flow.reading_bytes;
    arena merging = {0};
    if (!arena_map(&merging, merges ? merging_bytes : loaded_reordering_bytes(self->loaded), error))
        return false;
    flow.room = (float *)(void *)merging.base;
    bool done = export_tensors(self, flow, error);
    arena_unmap(&merging);
    return done;
}

// A merge that would only copy the model is taken for a slip.
static bool check_something_to_merge(const loaded_model *loaded, osp_error *error) {
    return *loaded_adapter_place(loaded) || loaded->checkpoints.size || loaded->model.revision ||
           FAIL(error, OSP_ERROR_USAGE,
                "merge needs --adapter DIR, or an adapter or a checkpoint as MODEL");
}

bool export_job_run(placed_model *placed, const char *folder, export_kind kind, bool trained,
                    osp_error *error) {
    if (kind == EXPORT_OF_MERGE && !trained && !check_something_to_merge(placed->loaded, error))
        return false;
    export_job job;
    bool done = export_job_open(&job, placed, folder, kind, trained, error) &&
                (placed->runtime->options.dry_run || !runtime_is_leader(placed->runtime) ||
                 export_job_claim(&job, error)) &&
                export_job_write(&job, error);
    export_job_close(&job);
    return done;
}
