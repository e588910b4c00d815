#include "jobs/export_flow.h"

#include "base/sizes.h"
#include "io/reader.h"
#include "store/decoding.h"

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
    int64_t first_row; // of W, which may be one expert of a bank
} merger;

static merger merger_over(const export_flow *self, dtype type, int64_t rank, int64_t rows,
                          int64_t columns) {
    return (merger){self->output,
                    type,
                    .rank = rank,
                    .left = self->room,
                    .right = self->room + rows * rank,
                    .sums = self->room + (rows + columns) * rank};
}

// Both factors, and two rows.
int64_t export_merging_bytes(const loaded_model *loaded) {
    const model *whole = &loaded->model;
    int64_t most = 0;
    for (const parameter *each = whole->parameters;
         each < whole->parameters + whole->parameter_count; each++)
        if (each->down)
            most = max64(most, (parameter_rows(each) + each->shape.columns) *
                                   (parameter_rows(each->down) + 1));
    FOR_EACH_KEPT(each, &loaded->source.kept) {
        if (each->down)
            most = max64(most, kept_elements(each->up) + kept_elements(each->down) +
                                   2 * kept_elements(each->down) / loaded->adapter.config.rank);
    }
    return most * (int64_t)sizeof(float);
}

typedef struct {
    float *data;
    int64_t first_row, row_step, column_step;
} strided;

static bool copy_rows(void *context, int64_t first_row, matrix rows, osp_error *error) {
    const strided *to = context;
    (void)error;
    for (int64_t i = 0; i < rows.rows; i++)
        for (int64_t j = 0; j < rows.columns; j++)
            to->data[(first_row - to->first_row + i) * to->row_step + j * to->column_step] =
                ((float *)matrix_row(rows, i))[j];
    return true;
}

static bool read_factor(model *whole, parameter *factor, int expert, bool transpose, float *data,
                        osp_error *error) {
    const int64_t rows = parameter_rows(factor);
    strided to = {data, expert * rows, transpose ? 1 : factor->shape.columns, transpose ? rows : 1};
    return model_read(
        whole, &(row_transfer){factor, PART_VALUE, DTYPE_F32, to.first_row, rows, copy_rows, &to},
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
                         self->left[(first_row - self->first_row + i) * self->rank + k],
                         rows.columns);
        for (int64_t j = 0; j < rows.columns; j++)
            self->sums[j] = ((float *)matrix_row(rows, i))[j] + self->scale * self->sums[j];
        for (int64_t j = 0; j < rows.columns; j++)
            number_store(matrix_columns(matrix_rows(out, i, 1), j, 1).data, self->type,
                         self->sums[j]);
    }
    return append_rows(self->output, first_row, out, error);
}

// Any weight but a bank is expert 0.
static bool merge_expert(const export_flow *self, parameter *weight, int expert, dtype type,
                         osp_error *error) {
    model *whole = &self->loaded->model;
    const int64_t rows = parameter_rows(weight);
    merger merging =
        merger_over(self, type, parameter_rows(weight->down), rows, weight->shape.columns);
    merging.scale = weight->lora_scale;
    merging.first_row = expert * rows;
    const bool transposed = weight->shape.transposed;
    return read_factor(whole, weight->down, expert, transposed,
                       transposed ? merging.left : merging.right, error) &&
           read_factor(whole, weight->up, expert, transposed != weight->up->shape.transposed,
                       transposed ? merging.right : merging.left, error) &&
           model_read(whole,
                      &(row_transfer){weight, PART_VALUE, DTYPE_F32, merging.first_row, rows,
                                      append_merged, &merging},
                      error);
}

typedef struct {
    element_map map;
    array_window window;
} rearrangement;

static bool scatter_rows(void *context, int64_t first_row, matrix rows, osp_error *error) {
    const rearrangement *self = context;
    (void)error;
    map_scatter(&self->map, self->window, rows, first_row);
    return true;
}

// A window of the adapter's tensor at a time, each from one sweep.
static bool export_rearranged(const export_flow *self, parameter *held, dtype type,
                              osp_error *error) {
    const int64_t count = held->shape.rows * held->shape.columns, size = dtype_bytes(type);
    const int64_t most = loaded_reordering_bytes(self->loaded) / size;
    for (int64_t first = 0; first < count; first += most) {
        rearrangement part = {adapter_map(held),
                              {self->room, type, first, min64(first + most, count)}};
        row_transfer all = {held, PART_VALUE, DTYPE_F32, 0, held->shape.rows, scatter_rows, &part};
        if (!model_read(&self->loaded->model, &all, error) ||
            (self->output &&
             !export_append(self->output, self->room, (part.window.end - first) * size, error)))
            return false;
    }
    return true;
}

bool export_flow_parameter(const export_flow *self, parameter *weight, dtype type,
                           osp_error *error) {
    if (is_rearranged(weight))
        return export_rearranged(self, weight, type, error);
    row_transfer all = {weight, PART_VALUE, type, 0, weight->shape.rows, append_rows, self->output};
    if (!self->merges || !weight->down)
        return model_read(&self->loaded->model, &all, error);
    for (int expert = 0; expert < max64(weight->shape.experts, 1); expert++)
        if (!merge_expert(self, weight, expert, type, error))
            return false;
    return true;
}

// ---- Kept tensors

static io_reader *open_kept(const export_flow *self, const kept_tensor *each, osp_error *error) {
    return io_reader_over(self->loaded->runtime->io, each->file, each->stored.offset,
                          tensor_bytes(&each->stored.form), self->reading_bytes, error);
}

static bool copy_kept(const export_flow *self, const kept_tensor *each, osp_error *error) {
    int64_t rest = tensor_bytes(&each->stored.form), bytes = 0;
    if (!rest)
        return true;
    io_reader *reader = open_kept(self, each, error);
    bool done = reader;
    for (const void *data; done && rest; rest -= bytes)
        done = io_reader_borrow(reader, rest, &data, &bytes, error) &&
               export_append(self->output, data, bytes, error);
    io_reader_close(reader);
    return done;
}

static bool decode_kept(const export_flow *self, const kept_tensor *each, dtype type,
                        osp_error *error) {
    const tensor_form *form = &each->stored.form;
    tensor codes =
        tensor_in_file(each->file, each->stored.offset, form->type, form->rows, form->columns);
    codes.scales = each->scales;
    codes.section_rows = each->scales->matrix_rows;
    const int64_t row_bytes = round_up(form->columns * (int64_t)sizeof(float), IO_ALIGNMENT);
    const int64_t bytes = max64(self->reading_bytes - row_bytes, decoder_bytes(&codes, 1));
    arena memory;
    if (!arena_map(&memory, row_bytes + bytes, error))
        return false;
    const matrix row = matrix_dense(memory.base, DTYPE_F32, 1, form->columns);
    decoder from =
        decoder_begin(self->loaded->store, &codes, codes.rows, memory.base + row_bytes, bytes);
    bool done = true;
    for (int64_t i = 0; done && i < codes.rows; i++) {
        done = decode_rows(&from, i, row, error);
        for (int64_t j = 0; done && j < row.columns; j++) // narrowed in place
            number_store(memory.base + j * dtype_bytes(type), type, ((float *)row.data)[j]);
        done =
            done && export_append(self->output, row.data, row.columns * dtype_bytes(type), error);
    }
    arena_unmap(&memory);
    return done;
}

// They are widened in place, from the last.
static bool read_floats(io_reader *reader, dtype type, float *to, int64_t count, osp_error *error) {
    if (!io_reader_read(reader, to, count * dtype_bytes(type), error))
        return false;
    while (count--)
        to[count] = number_load((char *)to + count * dtype_bytes(type), type);
    return true;
}

static bool read_kept(const export_flow *self, const kept_tensor *each, float *to,
                      osp_error *error) {
    io_reader *reader = open_kept(self, each, error);
    bool done =
        reader && read_floats(reader, each->stored.form.type, to, kept_elements(each), error);
    io_reader_close(reader);
    return done;
}

bool export_flow_kept(const export_flow *self, const kept_tensor *each, dtype type,
                      osp_error *error) {
    const kept_tensor *value = kept_value(each);
    if (value->scales)
        return decode_kept(self, value, type, error);
    if (!each->down)
        return copy_kept(self, value, error);
    const int64_t rank = self->loaded->adapter.config.rank;
    const int64_t rows = kept_elements(each->up) / rank, columns = kept_elements(each->down) / rank;
    merger merging = merger_over(self, value->stored.form.type, rank, rows, columns);
    merging.scale = self->loaded->model.lora_scale;
    const matrix row = matrix_dense(merging.sums + columns, DTYPE_F32, 1, columns);
    io_reader *reader = read_kept(self, each->up, merging.left, error) &&
                                read_kept(self, each->down, merging.right, error)
                            ? open_kept(self, value, error)
                            : NULL;
    bool done = reader;
    for (int64_t i = 0; done && i < rows; i++)
        done = read_floats(reader, merging.type, row.data, columns, error) &&
               append_merged(&merging, i, row, error);
    io_reader_close(reader);
    return done;
}
