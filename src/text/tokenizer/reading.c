// Walking the folder's JSON files, with a running bound on the memory that this takes.
#include "base/model_file.h"
#include "text/tokenizer/loader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { KEPT_TREE_LIMIT_BYTES = 16 << 20 };

bool loader_has_file(const loader *self, const char *name) {
    return path_exists(path_join(self->folder, name).text);
}

static bool open_file(loader *self, const char *name, osp_error *error) {
    self->path = path_join(self->folder, name);
    FILE *file = model_file_open(self->path.text, NULL, error);
    if (file)
        self->stream = json_stream_begin(file, self->path.text);
    return file;
}

static void close_file(loader *self) {
    // The texts of the longest value and key, and the copies that growing them left behind.
    size_t grown_bytes = self->stream.text.capacity + self->stream.key.capacity;
    self->passing_bytes = max64(self->passing_bytes, 3 * (int64_t)grown_bytes);
    json_stream_end(&self->stream);
    fclose(self->stream.file);
}

bool loader_read_file(loader *self, const char *name, file_reader *read, osp_error *error) {
    if (!open_file(self, name, error))
        return false;
    bool ok = read(self, error);
    close_file(self);
    return ok;
}

bool loader_check_memory(const loader *self, osp_error *error) {
    const tokenizer *result = self->result;
    int64_t bytes = self->kept_bytes + self->declared.used_bytes +
                    vocabulary_indexed_bytes(&result->tokens) + bpe_finishing_bytes(&result->model);
    return bytes <= self->limit_bytes ||
           FAIL(error, OSP_ERROR_BUDGET, "the tokenizer in %s takes more than %s; raise --memory",
                self->folder, size_format(self->limit_bytes).text);
}

bool loader_walk(loader *self, char bracket, file_reader *read, osp_error *error) {
    json_walk walk = {.bracket = bracket};
    while (json_stream_item(&self->stream, &walk, error) && read(self, error) &&
           loader_check_memory(self, error))
        continue;
    return walk.done;
}

bool loader_read_object(loader *self, const char *name, file_reader *read, osp_error *error) {
    if (!open_file(self, name, error))
        return false;
    bool ok = loader_walk(self, '{', read, error) && json_stream_finish(&self->stream, error);
    close_file(self);
    return ok;
}

bool loader_key_is(const loader *self, const char *key) {
    return json_stream_key_is(&self->stream, key);
}

bool loader_skip_value(loader *self, osp_error *error) {
    return json_stream_skip(&self->stream, error);
}

static bool read_text(loader *self, osp_error *error) {
    return json_stream_value(&self->stream, JSON_VALUE_LIMIT_BYTES, NULL, error);
}

// Reads the value's text, and parses it only once its tree is known to be of a fair size.
static bool read_tree(loader *self, int64_t *total_bytes, json_object **value, osp_error *error) {
    if (!read_text(self, error))
        return false;
    const buffer *text = &self->stream.text;
    *total_bytes += JSON_KEY_BYTES + json_tree_bytes(text->data, text->size) +
                    2 * (int64_t)(text->size + self->stream.key.size);
    if (*total_bytes > KEPT_TREE_LIMIT_BYTES)
        error_set(error, OSP_ERROR_UNSUPPORTED, "the settings and components take more than %s",
                  size_format(KEPT_TREE_LIMIT_BYTES).text);
    else if (json_parse(text->data, text->size, value, error))
        return true;
    return FAIL_WITHIN(error, "%s: in the value that ends on line %" PRId64, self->stream.path,
                       self->stream.line);
}

bool loader_read_value(loader *self, json_object **value, osp_error *error) {
    int64_t bytes = 0;
    bool ok = read_tree(self, &bytes, value, error);
    self->passing_bytes = max64(self->passing_bytes, bytes);
    return ok;
}

bool loader_keep_value(loader *self, json_object *object, osp_error *error) {
    json_object *value;
    return read_tree(self, &self->kept_bytes, &value, error) &&
           (json_put(object, buffer_text(&self->stream.key), value) || FAIL_MEMORY(error));
}

bool loader_read_id(loader *self, int64_t *id, osp_error *error) {
    if (!read_text(self, error))
        return false;
    char *end;
    *id = strtoll(self->stream.text.data, &end, 10);
    if (!*end)
        return true;
    error_set(error, OSP_ERROR_INPUT, "a token's id is not a whole number");
    return loader_locate(self, error);
}

bool loader_locate(const loader *self, osp_error *error) {
    return FAIL_WITHIN(error, "%s: line %" PRId64, self->stream.path, self->stream.line);
}

// ---- Members

json_object *member(json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

const char *member_text(json_object *object, const char *key) {
    json_object *value = member(object, key);
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : "";
}

bool member_flag(json_object *object, const char *key, bool fallback) {
    json_object *value = member(object, key);
    return json_object_is_type(value, json_type_boolean) ? json_object_get_boolean(value)
                                                         : fallback;
}

size_t array_length(json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}
