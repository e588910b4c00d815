// A safetensors file is the length of its header in 8 bytes, the header in JSON, and the data.
#include "base/json.h"
#include "formats/weight_file.h"

enum { ENTRY_LIMIT_BYTES = 4 << 10, HEADER_LIMIT_BYTES = 100 << 20 };

typedef struct {
    const weight_file *file;
    json_stream stream;
    int64_t data_offset;
} header;

static json_object *member(json_object *object, const char *key, json_type type) {
    json_object *value = json_object_object_get(object, key);
    return json_object_is_type(value, type) ? value : NULL;
}

// -1 unless the item is a sane size.
static int64_t size_at(json_object *array, size_t index) {
    json_object *item = json_object_array_get_idx(array, index);
    int64_t size = json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
    return size >= 0 && size < INT64_MAX / 4 ? size : -1;
}

static bool parse_entry(json_object *entry, stored_tensor *tensor) {
    json_object *type = member(entry, "dtype", json_type_string);
    json_object *shape = member(entry, "shape", json_type_array);
    json_object *range = member(entry, "data_offsets", json_type_array);
    if (!type || !shape || !range)
        return false;
    tensor->form = SCALAR_FORM(dtype_named(NAMED_IN_SAFETENSORS, json_object_get_string(type)));
    for (size_t i = 0; i < json_object_array_length(shape); i++)
        if (!tensor_add_dimension(&tensor->form, size_at(shape, i)))
            return false;
    tensor->offset = size_at(range, 0);
    const int64_t bytes = size_at(range, 1) - tensor->offset;
    tensor->form.unknown_bytes = tensor->form.type == DTYPE_UNKNOWN ? bytes : 0;
    return tensor->offset >= 0 && bytes >= 0 && bytes == tensor_bytes(&tensor->form);
}

static void append_layout(buffer *text, json_object *entry) {
    buffer_append_text(text, "\"dtype\":");
    json_append(text, json_object_object_get(entry, "dtype"), JSON_C_TO_STRING_PLAIN);
    buffer_append_text(text, ",\"shape\":");
    json_append(text, json_object_object_get(entry, "shape"), JSON_C_TO_STRING_PLAIN);
}

static bool read_tensor(header *self, tensor_list *list, osp_error *error) {
    json_object *entry;
    if (!json_stream_value(&self->stream, ENTRY_LIMIT_BYTES, &entry, error))
        return false;
    stored_tensor tensor = {0};
    bool sound = parse_entry(entry, &tensor);
    buffer layout = {0};
    if (sound && tensor_needs_layout(&tensor.form))
        append_layout(&layout, entry);
    json_object_put(entry);
    if (!sound)
        return FAIL(error, OSP_ERROR_INPUT, "%s: the type, shape and offsets of %s do not agree",
                    self->file->path, self->stream.key.data);
    tensor.offset += self->data_offset;
    tensor.form.layout = layout.data;
    const buffer *name = &self->stream.key;
    bool ok = buffer_check(&layout, error) &&
              tensor_list_add(list, self->file, name->data, name->size, tensor, error);
    buffer_free(&layout);
    return ok;
}

static bool read_header(header *self, tensor_list *list, osp_error *error) {
    json_stream *stream = &self->stream;
    json_walk walk = {.bracket = '{'};
    while (json_stream_item(stream, &walk, error) &&
           (json_stream_key_is(stream, "__metadata__") ? json_stream_skip(stream, error)
                                                       : read_tensor(self, list, error)))
        continue;
    return walk.done &&
           (ftello(stream->file) <= self->data_offset ||
            FAIL(error, OSP_ERROR_INPUT, "%s: the header runs into the data", stream->path));
}

bool safetensors_read(const weight_file *file, tensor_list *list, osp_error *error) {
    uint8_t start[8];
    if (!weight_file_read(file, 0, start, sizeof start, error))
        return false;
    uint64_t header_bytes = little_endian(start, 8);
    if (header_bytes < 2 || header_bytes > HEADER_LIMIT_BYTES)
        return FAIL(error, OSP_ERROR_INPUT, "%s is not a safetensors file", file->path);
    header self = {.file = file, .data_offset = 8 + (int64_t)header_bytes};
    if (!weight_file_holds(file, self.data_offset, error))
        return false;
    self.stream = json_stream_begin(file->stream, file->path);
    bool ok = read_header(&self, list, error);
    json_stream_end(&self.stream);
    return ok;
}
