// drive_decode TYPE ROWS COLUMNS
// Reads a weight's codes, and then any scales, and writes its values as f32. TYPE is our name for
// it, or GGUF's number.
#include "base/weight_view.h"

#include <stdio.h>
#include <stdlib.h>

static matrix read_matrix(dtype type, int64_t rows, int64_t columns) {
    matrix whole = {NULL, type, rows, columns, dtype_row_bytes(type, columns)};
    const size_t bytes = (size_t)(rows * whole.stride_bytes);
    if (!(whole.data = malloc(bytes)) || fread(whole.data, 1, bytes, stdin) != bytes)
        abort();
    return whole;
}

int main(int count, char **arguments) {
    if (count != 4)
        return 2;
    dtype type = dtype_named(NAMED_IN_GGUF, arguments[1]);
    for (dtype each = 0; each < DTYPES; each++)
        type = strcmp(dtype_name(each), arguments[1]) ? type : each;
    const dtype_entry *entry = &dtypes[type];
    const int64_t rows = strtoll(arguments[2], NULL, 10), columns = strtoll(arguments[3], NULL, 10);
    weight_view from = {.codes = read_matrix(type, rows, columns)};
    if (entry->scales.rows)
        from.scales = read_matrix(entry->scales.type, divide_up(rows, entry->scales.rows),
                                  divide_up(columns, entry->scales.columns));
    const matrix to = matrix_dense(malloc((size_t)(4 * rows * columns)), DTYPE_F32, rows, columns);
    entry->decode(to, from);
    fwrite(to.data, 4, (size_t)(rows * columns), stdout);
    fputs(entry->name, stderr);
    free(to.data);
    free(from.codes.data);
    free(from.scales.data);
    return getchar() != EOF;
}
