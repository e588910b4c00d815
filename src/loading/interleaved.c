// PEFT's factor B of a bank has the experts innermost, so no expert's part can be read alone. The
// model gets a copy in a private file, sorted by expert.
#include "base/sizes.h"
#include "io/disk.h"
#include "io/reader.h"
#include "loading/internal.h"

#define REORDERING_BYTES (8 * MIB)
#define READING_BYTES (512 * KIB)

tensor_form adapter_tensor_form(const parameter *self, const char *name) {
    tensor_form form = parameter_form(&self->shape, name);
    if (is_interleaved(self))
        form.rows = self->shape.columns, form.columns = self->shape.rows;
    return form;
}

int64_t loaded_reordering_bytes(const loaded_model *self) {
    int64_t most = 0;
    for (int i = 0; i < self->model.parameter_count; i++) {
        const parameter *each = &self->model.parameters[i];
        most = max64(most, is_interleaved(each) ? each->shape.rows * each->shape.columns : 0);
    }
    return min64(most * (int64_t)sizeof(float), REORDERING_BYTES);
}

bool loaded_bind_interleaved(loaded_model *self, weight_files from, parameter *factor,
                             osp_error *error) {
    const tensor_form form = adapter_tensor_form(factor, factor->shape.name);
    const stored_tensor *found = weights_find_form(from.index, &form, error);
    if (!found)
        return false;
    weights_mark_used(from.index, found);
    parameter_set_source(factor, source_file_of(&self->source, from, found), found->offset,
                         found->form.type);
    return true;
}

static int64_t factor_bytes(const parameter *factor) {
    return factor->shape.rows * factor->shape.columns * dtype_bytes(factor->source.type);
}

typedef struct {
    io_queue *io;
    io_file *file;
    int64_t end; // of what the file holds
    char *window, *stored_row;
    int64_t window_bytes;
} sorter;

// With the elements [first, end) of the sorted factor, from one sweep over the stored one.
static bool fill_window(const sorter *self, const parameter *factor, int64_t first, int64_t end,
                        osp_error *error) {
    const int64_t size = dtype_bytes(factor->source.type), outputs = factor->shape.columns;
    const int64_t rank = parameter_rows(factor);
    io_reader *reader = io_reader_over(self->io, factor->source.file, factor->source.offset,
                                       factor_bytes(factor), READING_BYTES, error);
    bool done = reader;
    for (int64_t output = 0; done && output < outputs; output++) {
        done = io_reader_read(reader, self->stored_row, factor->shape.rows * size, error);
        for (int64_t row = divide_up(max64(first - output, 0), outputs);
             done && row * outputs + output < end; row++)
            memcpy(self->window + (row * outputs + output - first) * size,
                   self->stored_row + adapter_column_of(row, rank, factor->shape.experts) * size,
                   (size_t)size);
    }
    io_reader_close(reader);
    return done;
}

static bool sort_factor(sorter *self, parameter *factor, osp_error *error) {
    const int64_t start = self->end, size = dtype_bytes(factor->source.type);
    for (int64_t at = 0; at < factor_bytes(factor); at += self->window_bytes) {
        const int64_t bytes = min64(self->window_bytes, factor_bytes(factor) - at);
        io_request write = {self->file, self->window, self->end, round_up(bytes, IO_ALIGNMENT),
                            .write = true};
        if (!fill_window(self, factor, at / size, (at + bytes) / size, error))
            return false;
        io_submit(self->io, &write);
        if (!io_wait(self->io, &write, error))
            return false;
        self->end += write.bytes;
    }
    parameter_set_source(factor, self->file, start, factor->source.type);
    return true;
}

bool loaded_sort_interleaved(loaded_model *self, osp_error *error) {
    parameter *const all = self->model.parameters, *const end = all + self->model.parameter_count;
    int64_t total = 0, largest = 0, row_bytes = 0;
    for (const parameter *each = all; each < end; each++) {
        if (!is_interleaved(each))
            continue;
        total += round_up(factor_bytes(each), IO_ALIGNMENT);
        largest = max64(largest, factor_bytes(each));
        row_bytes = max64(row_bytes, each->shape.rows * (int64_t)sizeof(float));
    }
    const runtime *shared = self->runtime;
    if (!total || shared->options.dry_run)
        return true;
    const int64_t spare = max64((shared->budget_bytes - loaded_standing_bytes(self)) / 2, 64 * KIB);
    sorter sorting = {shared->io, .window_bytes = round_up(min64(largest, spare), IO_ALIGNMENT)};
    arena memory;
    if (!(sorting.file = self->adapter.sorted_file =
              io_file_open_spill(shared->io, shared->spill_folder.text, error)) ||
        !disk_require(shared->spill_folder.text, total, "the adapter's factors", error) ||
        !io_file_reserve(sorting.file, total, error) ||
        !arena_map(&memory, sorting.window_bytes + row_bytes, error))
        return false;
    sorting.window = memory.base;
    sorting.stored_row = memory.base + sorting.window_bytes;
    bool done = true;
    for (parameter *each = all; done && each < end; each++)
        done = !is_interleaved(each) ||
               (may_continue(&shared->observer, error) && sort_factor(&sorting, each, error));
    arena_unmap(&memory);
    return done;
}
