// An adapter's tensors that the model has in another order. PEFT's factor B of a bank has the
// experts innermost, so no expert's part can be read alone; and a GGUF file has orders of its own.
// The model gets a sorted copy in a private file.
#include "base/sizes.h"
#include "io/disk.h"
#include "io/reader.h"
#include "loading/internal.h"

#define REORDERING_BYTES (8 * MIB)
#define READING_BYTES (512 * KIB)

element_map adapter_map(const parameter *self) {
    element_map map = map_to_original(&self->shape);
    if (!self->is_factor || !self->shape.transposed)
        return map;
    // [outputs, rank * experts], with the experts innermost.
    map.rows = self->shape.columns;
    map.columns = map.by_column.step = self->shape.rows;
    map.by_row.step = self->shape.experts;
    map.run_step = 1;
    return map;
}

tensor_form adapter_tensor_form(const parameter *self, const char *name) {
    const element_map map = adapter_map(self);
    parameter_shape shape = self->shape;
    shape.rows = map.rows, shape.columns = map.columns;
    return parameter_form(&shape, name);
}

static bool needs_sorting(const loaded_model *self, int index) {
    return loaded_holding(self, index) != NOT_HELD && is_rearranged(&self->model.parameters[index]);
}

static int64_t elements_of(const parameter *self) {
    return self->shape.rows * self->shape.columns;
}

int64_t loaded_reordering_bytes(const loaded_model *self) {
    int64_t most = 0;
    for (int i = 0; i < self->model.parameter_count; i++)
        most = max64(most, needs_sorting(self, i) ? elements_of(&self->model.parameters[i]) : 0);
    return min64(most * (int64_t)sizeof(float), REORDERING_BYTES);
}

bool loaded_bind_held(loaded_model *self, weight_files from, const char *name, parameter *target,
                      osp_error *error) {
    const stored_form *stored = &target->shape.stored;
    if (stored->runs || stored->change == VALUE_NEGATIVE_EXP)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "the adapter replaces %s, which a GGUF file holds in another form; use it "
                    "with the original model",
                    target->shape.name);
    if (!is_rearranged(target))
        return source_bind(&self->source, from, name, target, error);
    const stored_tensor *found = source_take(from, adapter_tensor_form(target, name), error);
    if (found)
        parameter_set_home(target, source_place_of(&self->source, from, found), false);
    return found;
}

// Adding one in 16 bits would round.
static dtype sorted_type(const parameter *self) {
    return self->shape.stored.change ? DTYPE_F32 : self->source.type;
}

static int64_t sorted_bytes(const parameter *self) {
    return elements_of(self) * dtype_bytes(sorted_type(self));
}

typedef struct {
    io_queue *io;
    io_file *file;
    int64_t end; // of what the file holds
    char *rows, *stored;
    int64_t rows_bytes;
} sorter;

// From one sweep over the stored tensor.
static bool fill_rows(const sorter *self, const parameter *target, matrix rows, int64_t first_row,
                      osp_error *error) {
    const element_map map = adapter_map(target);
    const int64_t size = dtype_bytes(target->source.type), count = elements_of(target);
    io_reader *reader = io_reader_over(self->io, target->source.file, target->source.offset,
                                       count * size, READING_BYTES, error);
    bool done = reader;
    for (array_window part = {self->stored, target->source.type, 0, 0}; done && part.end < count;) {
        part.first = part.end;
        part.end = min64(part.first + READING_BYTES / size, count);
        done = io_reader_read(reader, part.data, (part.end - part.first) * size, error);
        if (done)
            map_gather(&map, rows, first_row, part);
    }
    io_reader_close(reader);
    return done;
}

// Only whole disk blocks are written, so the rest of a band moves to the front for the next.
static bool sort_parameter(sorter *self, parameter *target, osp_error *error) {
    const dtype type = sorted_type(target);
    const int64_t start = self->end, row_bytes = target->shape.columns * dtype_bytes(type);
    const int64_t most = (self->rows_bytes - IO_ALIGNMENT) / row_bytes;
    for (int64_t row = 0, rest = 0; row < target->shape.rows; row += most) {
        const matrix band = matrix_dense(
            self->rows + rest, type, min64(most, target->shape.rows - row), target->shape.columns);
        const int64_t bytes = rest + band.rows * row_bytes;
        const bool is_last = row + band.rows == target->shape.rows;
        io_request write = {self->file, self->rows, self->end,
                            (is_last ? round_up : round_down)(bytes, IO_ALIGNMENT), .write = true};
        if (!fill_rows(self, target, band, row, error))
            return false;
        io_submit(self->io, &write);
        if (!io_wait(self->io, &write, error))
            return false;
        self->end += write.bytes;
        rest = max64(bytes - write.bytes, 0);
        memmove(self->rows, self->rows + write.bytes, (size_t)rest);
    }
    parameter_set_source(target, self->file, start, type);
    return true;
}

bool loaded_sort_held(loaded_model *self, osp_error *error) {
    parameter *const all = self->model.parameters;
    int64_t total = 0, largest = 0, least = 64 * KIB;
    for (int i = 0; i < self->model.parameter_count; i++) {
        if (!needs_sorting(self, i))
            continue;
        total += round_up(sorted_bytes(&all[i]), IO_ALIGNMENT);
        largest = max64(largest, sorted_bytes(&all[i]));
        least = max64(least, 2 * all[i].shape.columns * (int64_t)sizeof(float));
    }
    const runtime *shared = self->runtime;
    if (!total || shared->options.dry_run)
        return true;
    const int64_t spare = max64((shared->budget_bytes - loaded_standing_bytes(self)) / 2, least);
    sorter sorting = {shared->io,
                      .rows_bytes = round_up(min64(largest, spare), IO_ALIGNMENT) + IO_ALIGNMENT};
    arena memory;
    if (!(sorting.file = self->adapter.sorted_file =
              io_file_open_spill(shared->io, shared->spill_folder.text, error)) ||
        !disk_require(shared->spill_folder.text, total, "the adapter's factors", error) ||
        !io_file_reserve(sorting.file, total, error) ||
        !arena_map(&memory, sorting.rows_bytes + READING_BYTES, error))
        return false;
    sorting.rows = memory.base;
    sorting.stored = memory.base + sorting.rows_bytes;
    bool done = true;
    for (int i = 0; done && i < self->model.parameter_count; i++)
        done = !needs_sorting(self, i) ||
               (may_continue(&shared->observer, error) && sort_parameter(&sorting, &all[i], error));
    arena_unmap(&memory);
    return done;
}
