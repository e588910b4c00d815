// Exporting a model, an adapter, or a model with its adapter merged in.
#include "jobs/export_job.h"

#include "base/sizes.h"
#include "io/reader.h"

// ---- What an export holds

static bool describe_adapter(const loaded_model *self, json_object **config, osp_error *error) {
    buffer text = {0};
    bool done =
        adapter_config_format(&self->adapter.config, self->source.name.data,
                              model_main_weight(&self->model)->shape.transposed, &text, error) &&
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

static void add_form(export_job *self, tensor_form form) {
    form.type = form.type == DTYPE_UNKNOWN ? self->request.type : form.type;
    buffer_append(&self->forms, &form, sizeof form);
    buffer_append(&self->names, form.name, strlen(form.name) + 1);
    self->bytes += tensor_bytes(&form);
}

// A model is written as its source has it, so that whatever read the one reads the other.
static bool list_forms(export_job *self, bool adapter, osp_error *error) {
    const model_source *source = &self->loaded->source;
    for (int64_t i = 0; i < BUFFER_COUNT(&self->tensors, exported_tensor); i++) {
        const exported_tensor *each = &BUFFER_ITEMS(&self->tensors, exported_tensor)[i];
        const parameter_shape *shape = &each->source->shape;
        if (adapter)
            add_form(self, parameter_form(shape, each->name.text));
        for (int64_t j = 0; !adapter && j < source_tensor_count(source, shape); j++)
            add_form(self, source_tensor_form(source, shape, j, &(stored_name){0}));
    }
    const buffer *vision = &self->loaded->adapter.vision;
    for (int64_t i = 0; adapter && i < BUFFER_COUNT(vision, vision_tensor); i++) {
        tensor_form form;
        if (!vision_tensor_form(&BUFFER_ITEMS(vision, vision_tensor)[i], &form, error))
            return false;
        add_form(self, form);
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
    if (!loaded_prepare(self->loaded, SETTINGS_FOR_INFERENCE, error) ||
        (*options->tokenizer && !loaded_open_text(self->loaded, error)) ||
        !loaded_hold_export_sources(self->loaded, error))
        return false;
    bool adapter = loaded_has_adapter(self->loaded) && trained && kind != EXPORT_OF_MERGE;
    dtype usual_type = adapter ? DTYPE_F32 : self->loaded->source.stored_type;
    self->request = (export_request){
        .folder = folder,
        .sources = self->loaded->export_sources,
        .type = OPTION_GIVEN(options, save_dtype) ? options->save_dtype : usual_type,
        .vocabulary = self->loaded->model.shape.vocabulary,
        .generation_config =
            self->loaded->text.has_own_end_tokens ? self->loaded->text.generation_config : NULL,
        .keeps_job = kind == EXPORT_ON_REQUEST,
        .replaceable = &self->replaceable,
        .overwrite = options->overwrite_output_dir};
    return list_tensors(self, adapter, error) && list_forms(self, adapter, error) &&
           (!adapter || describe_adapter(self->loaded, &self->request.adapter_config, error)) &&
           export_job_begin_record(self, error);
}

void export_job_close(export_job *self) {
    json_object_put(self->request.adapter_config);
    json_object_put(self->request.record);
    json_object_put(self->found);
    buffer_free(&self->tensors);
    buffer_free(&self->forms);
    buffer_free(&self->names);
    buffer_free(&self->replaceable);
    buffer_free(&self->in_the_way);
    *self = (export_job){0};
}

// ---- Writing it

static bool append_rows(void *context, int64_t first_row, matrix rows, osp_error *error) {
    (void)first_row;
    return export_append(context, rows.data, rows.rows * rows.stride_bytes, error);
}

// W + scale * L R, where L R is B A, or A' B' for a weight that is stored transposed.
typedef struct {
    exporter *output;
    dtype type;
    float scale;
    int64_t rank;
    float *left, *right, *sums;
} merger;

static int64_t merger_bytes(const model *whole) {
    int64_t most = 0;
    for (const parameter *each = whole->parameters;
         each < whole->parameters + whole->parameter_count; each++)
        if (each->down)
            most = max64(most,
                         (each->shape.rows + each->shape.columns) * (each->down->shape.rows + 1));
    return most * (int64_t)sizeof(float);
}

typedef struct {
    float *data;
    int64_t row_step, column_step;
} strided;

static bool copy_rows(void *context, int64_t first_row, matrix rows, osp_error *error) {
    const strided *to = context;
    (void)error;
    for (int64_t i = 0; i < rows.rows; i++)
        for (int64_t j = 0; j < rows.columns; j++)
            to->data[(first_row + i) * to->row_step + j * to->column_step] =
                ((float *)matrix_row(rows, i))[j];
    return true;
}

static bool read_factor(model *whole, parameter *factor, bool transpose, float *data,
                        osp_error *error) {
    strided to = {data, transpose ? 1 : factor->shape.columns, transpose ? factor->shape.rows : 1};
    return model_read(
        whole,
        &(row_transfer){factor, PART_VALUE, DTYPE_F32, 0, factor->shape.rows, copy_rows, &to},
        error);
}

static void add_multiple(float *restrict sums, const float *restrict row, float factor,
                         int64_t count) {
    int64_t whole = round_down(count, 8); // so that the compiler vectorizes without a tail
    for (int64_t j = 0; j < whole; j++)
        sums[j] += factor * row[j];
    for (int64_t j = whole; j < count; j++)
        sums[j] += factor * row[j];
}

static bool append_merged(void *context, int64_t first_row, matrix rows, osp_error *error) {
    const merger *self = context;
    matrix out = matrix_dense(rows.data, self->type, rows.rows, rows.columns); // over what was read
    for (int64_t i = 0; i < rows.rows; i++) {
        memset(self->sums, 0, (size_t)rows.stride_bytes);
        for (int64_t k = 0; k < self->rank; k++)
            add_multiple(self->sums, self->right + k * rows.columns,
                         self->left[(first_row + i) * self->rank + k], rows.columns);
        for (int64_t j = 0; j < rows.columns; j++)
            self->sums[j] = ((float *)matrix_row(rows, i))[j] + self->scale * self->sums[j];
        for (int64_t j = 0; j < rows.columns; j++)
            number_store(matrix_columns(matrix_rows(out, i, 1), j, 1).data, self->type,
                         self->sums[j]);
    }
    return append_rows(self->output, first_row, out, error);
}

static bool export_merged(model *whole, exporter *output, parameter *weight, dtype type,
                          float *room, osp_error *error) {
    int64_t rank = weight->down->shape.rows, rows = weight->shape.rows;
    merger merging = {output,
                      type,
                      whole->lora_scale,
                      rank,
                      room,
                      room + rows * rank,
                      room + (rows + weight->shape.columns) * rank};
    bool transposed = weight->shape.transposed;
    return read_factor(whole, transposed ? weight->down : weight->up, transposed, merging.left,
                       error) &&
           read_factor(whole, transposed ? weight->up : weight->down, transposed, merging.right,
                       error) &&
           model_read(
               whole,
               &(row_transfer){weight, PART_VALUE, DTYPE_F32, 0, rows, append_merged, &merging},
               error);
}

static bool copy_vision(export_job *self, exporter *output, osp_progress *progress,
                        osp_error *error) {
    const buffer *vision = &self->loaded->adapter.vision;
    bool done = true;
    for (int64_t i = 0; done && i < BUFFER_COUNT(vision, vision_tensor); i++) {
        const vision_tensor *each = &BUFFER_ITEMS(vision, vision_tensor)[i];
        int64_t rest = tensor_bytes(&each->stored.form), bytes = 0;
        io_reader *reader = io_reader_over(self->runtime->io, each->file, each->stored.offset, rest,
                                           64 * KIB, error);
        const void *data;
        for (done = reader; done && rest; rest -= bytes)
            done = io_reader_borrow(reader, rest, &data, &bytes, error) &&
                   export_append(output, data, bytes, error);
        io_reader_close(reader);
        progress->done += tensor_bytes(&each->stored.form);
        notify_progress(&self->runtime->observer, *progress);
    }
    return done;
}

static bool export_tensors(export_job *self, float *merging_room, osp_error *error) {
    const export_request *request = &self->request;
    exporter *output = NULL;
    if (runtime_is_leader(self->runtime) &&
        !(output = export_begin(self->runtime->io, request, error)))
        return false;
    osp_progress progress = {"saving", "bytes", .total = self->bytes};
    // A merge can be done again, but what was trained would be lost.
    const osp_observer *stopper = self->trained ? NULL : &self->runtime->observer;
    bool done = true;
    for (int64_t i = 0; done && i < BUFFER_COUNT(&self->tensors, exported_tensor); i++) {
        parameter *each = BUFFER_ITEMS(&self->tensors, exported_tensor)[i].source;
        row_transfer all = {each,        PART_VALUE, request->type, 0, each->shape.rows,
                            append_rows, output};
        done =
            may_continue(stopper, error) && (each->down && !request->adapter_config
                                                 ? export_merged(&self->loaded->model, output, each,
                                                                 request->type, merging_room, error)
                                                 : model_read(&self->loaded->model, &all, error));
        progress.done += each->shape.rows * each->shape.columns * dtype_bytes(request->type);
        notify_progress(&self->runtime->observer, progress);
    }
    done = done &&
           (!output || !request->adapter_config || copy_vision(self, output, &progress, error));
    done = done && (!output || export_commit(output, error));
    export_close(output);
    return done;
}

bool export_job_write(export_job *self, osp_error *error) {
    int64_t merging_bytes = self->request.adapter_config ? 0 : merger_bytes(&self->loaded->model);
    if (!placed_ensure_access(self->placed, merging_bytes, error))
        return false;
    if (self->runtime->options.dry_run)
        return true;
    self->request.memory_bytes = placed_buffer_bytes(self->placed);
    arena merging = {0};
    bool done = arena_map(&merging, merging_bytes, error) &&
                export_tensors(self, (float *)(void *)merging.base, error);
    arena_unmap(&merging);
    return done;
}

bool export_job_run(placed_model *placed, const char *folder, export_kind kind, bool trained,
                    osp_error *error) {
    export_job job;
    bool done = export_job_open(&job, placed, folder, kind, trained, error) &&
                (placed->runtime->options.dry_run || !runtime_is_leader(placed->runtime) ||
                 export_job_claim(&job, error)) &&
                export_job_write(&job, error);
    export_job_close(&job);
    return done;
}
