#include "model/architecture.h"

#include <math.h>

bool shape_is_original(const parameter_shape *shape) {
    const stored_form *stored = &shape->stored;
    return !stored->outputs.size && !stored->inputs.size && !stored->flipped && !stored->change &&
           !stored->runs;
}

element_map map_to_original(const parameter_shape *shape) {
    const stored_form *stored = &shape->stored;
    const int64_t runs = max64(max64(stored->runs, shape->experts), 1), rows = shape->rows / runs;
    const bool across = shape->transposed || shape->vector, theirs = across != stored->flipped;
    const int64_t inputs = across ? rows : shape->columns;
    const int64_t outputs = stored->runs ? stored->all_outputs : across ? shape->columns : rows;
    const map_axis by_output = {stored->outputs, stored->first_output, outputs,
                                theirs ? 1 : inputs};
    const map_axis by_input = {stored->inputs, 0, inputs, theirs ? outputs : 1};
    return (element_map){.rows = runs * (theirs ? inputs : outputs),
                         .columns = theirs ? outputs : inputs,
                         .run_rows = rows,
                         .run_step = inputs * outputs,
                         .by_row = across ? by_input : by_output,
                         .by_column = across ? by_output : by_input,
                         .change = stored->change};
}

// From transformers' index to ours.
static int64_t regroup(regrouping order, int64_t index) {
    if (!order.size || index < order.first)
        return index;
    const int64_t run = (index - order.first) / order.size % ((int64_t)order.outer * order.inner);
    return index + (run % order.inner * order.outer + run / order.inner - run) * order.size;
}

static int64_t row_start(const element_map *self, int64_t row) {
    const regrouping order = self->by_row.order;
    const regrouping back = {order.first, order.inner, order.outer, order.size};
    return row / self->run_rows * self->run_step +
           regroup(back, self->by_row.first + row % self->run_rows) * self->by_row.step;
}

// Which of the array's elements along that row lie in the window.
static portion shared_span(const element_map *self, int64_t start, array_window window) {
    const int64_t step = self->by_column.step;
    const int64_t first = divide_up(max64(window.first - start, 0), step);
    const int64_t end = min64(divide_up(max64(window.end - start, 0), step), self->by_column.count);
    return (portion){first, max64(end - first, 0)};
}

portion map_rows_in(const element_map *self, int64_t rows, array_window window) {
    portion found = {0};
    for (int64_t row = 0; row < rows; row++) {
        if (!shared_span(self, row_start(self, row), window).count)
            continue;
        found.first = found.count ? found.first : row;
        found.count = row + 1 - found.first;
    }
    return found;
}

static float stored_value(value_change change, float value) {
    return change == VALUE_AS_IS ? value : change == VALUE_PLUS_ONE ? value + 1 : -expf(value);
}

static float original_value(value_change change, float value) {
    return change == VALUE_AS_IS ? value : change == VALUE_PLUS_ONE ? value - 1 : logf(-value);
}

static void *element_at(array_window window, int64_t index) {
    return (char *)window.data + (index - window.first) * dtype_bytes(window.type);
}

static void copy_row(const element_map *self, int64_t start, matrix row, array_window window,
                     bool scatters) {
    const map_axis axis = self->by_column;
    const portion span = shared_span(self, start, window);
    if (span.count == row.columns && axis.count == row.columns && axis.step == 1 &&
        !axis.order.size && !self->change && row.type == window.type) {
        void *theirs = element_at(window, start);
        memcpy(scatters ? theirs : row.data, scatters ? row.data : theirs,
               (size_t)(row.columns * dtype_bytes(row.type)));
        return;
    }
    for (int64_t i = span.first; i < span.first + span.count; i++) {
        const int64_t column = regroup(axis.order, i) - axis.first;
        if (column < 0 || column >= row.columns)
            continue;
        void *ours = matrix_columns(row, column, 1).data;
        void *theirs = element_at(window, start + i * axis.step);
        if (scatters)
            number_store(theirs, window.type,
                         original_value(self->change, number_load(ours, row.type)));
        else
            number_store(ours, row.type,
                         stored_value(self->change, number_load(theirs, window.type)));
    }
}

void map_scatter(const element_map *self, array_window to, matrix from, int64_t first_row) {
    for (int64_t i = 0; i < from.rows; i++)
        copy_row(self, row_start(self, first_row + i), matrix_rows(from, i, 1), to, true);
}

void map_gather(const element_map *self, matrix to, int64_t first_row, array_window from) {
    for (int64_t i = 0; i < to.rows; i++)
        copy_row(self, row_start(self, first_row + i), matrix_rows(to, i, 1), from, false);
}
