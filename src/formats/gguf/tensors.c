// A tensor's description: its name, its dimensions with the fastest first, its type, and where it
// lies among the data.
#include "base/sizes.h"
#include "formats/gguf/internal.h"

#include <inttypes.h>
#include <stdlib.h>

enum { DIMENSION_LIMIT = 4 };

// ggml's types that are not in `dtypes`, by their numbers, and a kind of file of about their size
// that holds none of them.
static const struct {
    const char *name, *variant;
} other_types[] = {
    [4] = {"Q4_2", "Q4_K_M"},        [5] = {"Q4_3", "Q4_K_M"},
    [9] = {"Q8_1", "Q8_0"},          [15] = {"Q8_K", "Q8_0"},
    [16] = {"IQ2_XXS", "Q2_K"},      [17] = {"IQ2_XS", "Q2_K"},
    [18] = {"IQ3_XXS", "Q3_K_M"},    [19] = {"IQ1_S", "Q2_K"},
    [21] = {"IQ3_S", "Q3_K_M"},      [22] = {"IQ2_S", "Q2_K"},
    [29] = {"IQ1_M", "Q2_K"},        [31] = {"Q4_0_4_4", "Q4_0"},
    [32] = {"Q4_0_4_8", "Q4_0"},     [33] = {"Q4_0_8_8", "Q4_0"},
    [34] = {"TQ1_0", "Q2_K"},        [35] = {"TQ2_0", "Q2_K"},
    [36] = {"IQ4_NL_4_4", "IQ4_NL"}, [37] = {"IQ4_NL_4_8", "IQ4_NL"},
    [38] = {"IQ4_NL_8_8", "IQ4_NL"}, [40] = {"NVFP4", "Q4_K_M"},
    [41] = {"Q1_0", "Q2_K"},         [42] = {"Q2_0", "Q2_K"},
    [43] = {"F8_E4M3", "Q8_0"},
};

typedef struct {
    int64_t begin, end; // among the data
    size_t name;        // its offset in the list's names
} extent;

typedef struct {
    const gguf_file *file;
    gguf_cursor cursor;
    buffer name;
    buffer extents;
} describer;

static bool refuse_type(const describer *self, uint64_t number, osp_error *error) {
    const bool known = number < COUNT_OF(other_types) && other_types[number].name;
    return FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s: %.200s is stored as %s, which Overspill does not run; download the model's %s "
                "file instead",
                self->file->path.text, self->name.data,
                known ? other_types[number].name : path_format("ggml type %" PRIu64, number).text,
                known ? other_types[number].variant : "Q4_K_M");
}

static bool read_form(describer *self, tensor_form *form, osp_error *error) {
    const char *path = self->file->path.text, *name = self->name.data;
    uint64_t dimensions, sizes[DIMENSION_LIMIT], type;
    if (!cursor_number(&self->cursor, 4, &dimensions, error))
        return false;
    if (dimensions > DIMENSION_LIMIT)
        return FAIL_DAMAGED(path, error, "%.200s has %" PRIu64 " dimensions, of at most %d", name,
                            dimensions, DIMENSION_LIMIT);
    for (uint64_t i = 0; i < dimensions; i++)
        if (!cursor_number(&self->cursor, 8, &sizes[i], error))
            return false;
    if (!cursor_number(&self->cursor, 4, &type, error))
        return false;
    char number[24];
    snprintf(number, sizeof number, "%" PRIu64, type);
    *form = SCALAR_FORM(dtype_named(NAMED_IN_GGUF, number));
    while (dimensions--)
        if (sizes[dimensions] > INT64_MAX ||
            !tensor_add_dimension(form, (int64_t)sizes[dimensions]))
            return FAIL_DAMAGED(path, error, "%.200s has a dimension of %" PRIu64, name,
                                sizes[dimensions]);
    if (form->type == DTYPE_UNKNOWN)
        return refuse_type(self, type, error);
    return form->columns % dtypes[form->type].block_columns == 0 ||
           FAIL_DAMAGED(path, error, "the rows of %.200s, of %" PRId64 ", are not whole %s blocks",
                        name, form->columns, dtype_stored_name(form->type));
}

// Its offset is at first counted from the start of the data.
static bool read_tensor(describer *self, tensor_list *list, osp_error *error) {
    const gguf_file *file = self->file;
    const char *name;
    size_t bytes;
    if (!cursor_word(&self->cursor, "a tensor's name", &name, &bytes, error))
        return false;
    buffer_truncate(&self->name, 0);
    buffer_append(&self->name, name, bytes);
    stored_tensor tensor = {0};
    uint64_t offset;
    if (!buffer_check(&self->name, error) || !read_form(self, &tensor.form, error) ||
        !cursor_number(&self->cursor, 8, &offset, error))
        return false;
    if (offset > INT64_MAX / 4 || offset % (uint64_t)file->alignment_bytes)
        return FAIL_DAMAGED(file->path.text, error, "%.200s cannot lie at the offset %" PRIu64,
                            self->name.data, offset);
    tensor.offset = (int64_t)offset;
    BUFFER_PUSH(&self->extents, extent,
                {tensor.offset, tensor.offset + tensor_bytes(&tensor.form), list->names.size});
    // The file's length is checked afterwards, against all of them.
    const weight_file endless = {.path = file->path.text, .bytes = INT64_MAX};
    return buffer_check(&self->extents, error) &&
           tensor_list_add(list, &endless, self->name.data, bytes, tensor, error);
}

static int compare_extents(const void *one, const void *other) {
    const extent *a = one, *b = other;
    return a->begin != b->begin ? (a->begin > b->begin) - (a->begin < b->begin)
                                : (a->end > b->end) - (a->end < b->end);
}

static bool place_tensors(describer *self, tensor_list *list, osp_error *error) {
    const int64_t data_offset = round_up(self->cursor.position, self->file->alignment_bytes);
    const int64_t count = self->file->tensor_count;
    extent *extents = BUFFER_ITEMS(&self->extents, extent);
    qsort(extents, (size_t)count, sizeof *extents, compare_extents);
    for (int64_t i = 1; i < count; i++)
        if (extents[i].begin < extents[i - 1].end)
            return FAIL_DAMAGED(self->file->path.text, error, "%.200s and %.200s overlap",
                                list->names.data + extents[i - 1].name,
                                list->names.data + extents[i].name);
    const int64_t listed = BUFFER_COUNT(&list->tensors, stored_tensor);
    for (int64_t i = listed - count; i < listed; i++)
        BUFFER_ITEMS(&list->tensors, stored_tensor)[i].offset += data_offset;
    return self->file->is_header ||
           weight_file_holds(&self->file->file, data_offset + extents[count - 1].end, error);
}

bool gguf_read_tensors(const gguf_file *self, tensor_list *list, osp_error *error) {
    describer state = {self, {.file = &self->file, .position = self->tensors_offset}, {0}, {0}};
    bool ok = true;
    for (int64_t i = 0; ok && i < self->tensor_count; i++)
        ok = read_tensor(&state, list, error);
    ok = ok && (!state.extents.size || place_tensors(&state, list, error));
    cursor_close(&state.cursor);
    buffer_free(&state.name);
    buffer_free(&state.extents);
    return ok;
}
