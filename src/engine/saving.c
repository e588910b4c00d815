// Exporting a model, an adapter, or a model with its adapter merged in.
#include "base/sizes.h"
#include "engine/engine.h"
#include "formats/export.h"

static bool exports_adapter(const osp_engine *self) {
    return self->adapter.rank && self->trains;
}

static dtype export_type(const osp_engine *self) {
    if (OPTION_GIVEN(&self->options, save_dtype))
        return self->options.save_dtype;
    return exports_adapter(self) ? DTYPE_F32 : self->stored_type;
}

static bool is_exported(const osp_engine *self, const parameter *each) {
    return each->is_factor == exports_adapter(self);
}

static tensor_form form_of(const osp_engine *self, const parameter *each) {
    return (tensor_form){each->shape.name, (stored_type)export_type(self),
                         each->shape.vector ? 1 : 2, each->shape.rows, each->shape.columns};
}

int64_t engine_export_bytes(const osp_engine *self) {
    int64_t bytes = 0;
    for (int i = 0; i < self->model.parameter_count; i++) {
        tensor_form form = form_of(self, &self->model.parameters[i]);
        bytes += is_exported(self, &self->model.parameters[i]) ? tensor_bytes(&form) : 0;
    }
    return bytes;
}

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
        for (int64_t j = 0; j < rows.columns; j++) {
            uint16_t half = self->type == DTYPE_BF16 ? bf16_from_float(self->sums[j])
                                                     : f16_from_float(self->sums[j]);
            memcpy(matrix_columns(matrix_rows(out, i, 1), j, 1).data,
                   self->type == DTYPE_F32 ? (void *)&self->sums[j] : &half,
                   (size_t)dtype_bytes(self->type));
        }
    }
    return append_rows(self->output, first_row, out, error);
}

static bool export_merged(osp_engine *self, exporter *output, parameter *weight, float *room,
                          osp_error *error) {
    int64_t rank = weight->down->shape.rows, rows = weight->shape.rows;
    merger merging = {output,
                      export_type(self),
                      self->model.lora_scale,
                      rank,
                      room,
                      room + rows * rank,
                      room + (rows + weight->shape.columns) * rank};
    bool transposed = weight->transposed;
    return read_factor(&self->model, transposed ? weight->down : weight->up, transposed,
                       merging.left, error) &&
           read_factor(&self->model, transposed ? weight->up : weight->down, transposed,
                       merging.right, error) &&
           model_read(
               &self->model,
               &(row_transfer){weight, PART_VALUE, DTYPE_F32, 0, rows, append_merged, &merging},
               error);
}

static bool export_tensors(osp_engine *self, const export_request *request, float *merging_room,
                           osp_error *error) {
    exporter *output = NULL;
    if (engine_leads(self) && !(output = export_begin(self->io, request, error)))
        return false;
    osp_progress progress = {"saving", "bytes", .total = engine_export_bytes(self)};
    // A merge can be done again, but what was trained would be lost.
    const osp_observer *stopper = self->trains ? NULL : &self->observer;
    bool done = true;
    for (int i = 0; done && i < self->model.parameter_count; i++) {
        parameter *each = &self->model.parameters[i];
        tensor_form form = form_of(self, each);
        if (!is_exported(self, each))
            continue;
        row_transfer all = {each,        PART_VALUE, request->type, 0, each->shape.rows,
                            append_rows, output};
        done = may_continue(stopper, error) &&
               (each->down ? export_merged(self, output, each, merging_room, error)
                           : model_read(&self->model, &all, error));
        progress.done += tensor_bytes(&form);
        notify_progress(&self->observer, progress);
    }
    done = done && (!output || export_commit(output, error));
    if (output)
        export_close(output);
    return done;
}

static bool describe_adapter(const osp_engine *self, json_object **config, osp_error *error) {
    buffer text = {0};
    bool done =
        adapter_config_format(&self->adapter, self->name.data,
                              self->model.shape.blocks[0].output.transposed, &text, error) &&
        json_parse(text.data, text.size, config, error);
    buffer_free(&text);
    return done;
}

bool engine_export(osp_engine *self, const char *folder, osp_error *error) {
    if (!engine_load_model(self, SETTINGS_FOR_INFERENCE, error) ||
        (*self->options.tokenizer && !engine_load_text(self, error)))
        return false;
    int64_t merging_bytes = exports_adapter(self) ? 0 : merger_bytes(&self->model);
    if (!engine_place_for_access(self, merging_bytes, error))
        return false;
    if (self->options.dry_run)
        return true;
    buffer forms = {0};
    for (int i = 0; i < self->model.parameter_count; i++)
        if (is_exported(self, &self->model.parameters[i]))
            BUFFER_PUSH(&forms, tensor_form, form_of(self, &self->model.parameters[i]));
    export_request request = {.folder = folder,
                              .source_folder = self->folder.text,
                              .text_folder = engine_text_folder(self),
                              .vocabulary = self->model.shape.vocabulary,
                              .tensors = BUFFER_ITEMS(&forms, tensor_form),
                              .tensor_count = (int)BUFFER_COUNT(&forms, tensor_form),
                              .type = export_type(self),
                              .memory_bytes = engine_buffer_bytes(self)};
    arena merging = {0};
    bool done =
        buffer_check(&forms, error) && arena_map(&merging, merging_bytes, error) &&
        (!exports_adapter(self) || describe_adapter(self, &request.adapter_config, error)) &&
        export_tensors(self, &request, (float *)(void *)merging.base, error);
    json_object_put(request.adapter_config);
    arena_unmap(&merging);
    buffer_free(&forms);
    return done;
}

bool osp_save_pretrained(osp_engine *self, const char *folder, osp_error *error) {
    return engine_conclude(self, engine_export(self, folder, error), error);
}

bool osp_merge(osp_engine *self, const char *output_dir, osp_error *error) {
    return engine_conclude(self, engine_export(self, output_dir, error), error);
}
