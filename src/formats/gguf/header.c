#include "formats/gguf/internal.h"

#include <unistd.h>

bool gguf_is_header(const gguf_file *self) {
    return self->is_header;
}

// Passes over the tensors' descriptions, whatever their types.
static bool skip_tensors(gguf_cursor *cursor, int64_t count, osp_error *error) {
    for (uint64_t name_bytes, dimensions; count; count--)
        if (!cursor_number(cursor, 8, &name_bytes, error) ||
            !cursor_skip(cursor, name_bytes, error) ||
            !cursor_number(cursor, 4, &dimensions, error) ||
            !cursor_skip(cursor, 8 * dimensions + 4 + 8, error))
            return false;
    return true;
}

bool gguf_make_header(const char *path, const char *name, int descriptor, bool *needs_more,
                      osp_error *error) {
    gguf_file *start = gguf_open_alone(path, name, error);
    gguf_cursor cursor = {0};
    if (start)
        cursor = (gguf_cursor){.file = &start->file, .position = start->tensors_offset};
    const bool whole = start && skip_tensors(&cursor, start->tensor_count, error);
    *needs_more = !whole && weight_file_ran_out(name, error);
    cursor_close(&cursor);
    gguf_close(start);
    return whole && ((!ftruncate(descriptor, cursor.position) &&
                      pwrite(descriptor, HEADER_MAGIC, 4, 0) == 4) ||
                     FAIL_SYSTEM(error, "cannot write %s", path));
}
