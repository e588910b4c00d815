// The keys of a GGUF file and their values.
#include "base/fields.h"
#include "base/model_file.h"
#include "base/sizes.h"
#include "formats/gguf/internal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>

enum {
    KEY_LIMIT = 1 << 14,
    LIST_LIMIT = 1 << 22,
    METADATA_LIMIT_BYTES = 8 << 20, // of memory
    DEFAULT_ALIGNMENT_BYTES = 32,
    PART_LIMIT = 1024,
};

// ---- Values

typedef enum { UNSIGNED, SIGNED, FLOATING, FLAG, TEXT, LIST } value_kind;

typedef struct {
    value_kind kind;
    int bytes; // 0 if it varies
} value_type;

// By their numbers in the file.
static const value_type value_types[] = {
    {UNSIGNED, 1}, {SIGNED, 1},   {UNSIGNED, 2}, {SIGNED, 2}, {UNSIGNED, 4},
    {SIGNED, 4},   {FLOATING, 4}, {FLAG, 1},     {TEXT, 0},   {LIST, 0},
    {UNSIGNED, 8}, {SIGNED, 8},   {FLOATING, 8},
};

static bool read_type(gguf_cursor *cursor, const char *key, value_type *type, osp_error *error) {
    uint64_t number;
    if (!cursor_number(cursor, 4, &number, error))
        return false;
    if (number >= COUNT_OF(value_types))
        return FAIL_DAMAGED(cursor->file->path, error, "%.200s has the unknown type %" PRIu64, key,
                            number);
    *type = value_types[number];
    return true;
}

static int64_t signed_of(value_type type, uint64_t bits) {
    const uint64_t sign = (uint64_t)1 << (8 * type.bytes - 1);
    return (int64_t)((bits ^ sign) - sign);
}

static double number_of(value_type type, uint64_t bits) {
    if (type.kind != FLOATING)
        return type.kind == SIGNED ? (double)signed_of(type, bits) : (double)bits;
    double wide;
    memcpy(&wide, &bits, sizeof wide);
    return type.bytes == 4 ? float_from_bits((uint32_t)bits) : wide;
}

static bool read_list_head(gguf_cursor *cursor, const char *key, value_type *type, uint64_t *count,
                           osp_error *error) {
    if (!read_type(cursor, key, type, error) || !cursor_number(cursor, 8, count, error))
        return false;
    if (type->kind == LIST)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "%s: %.200s is a list of lists, which llama.cpp does not read either",
                    cursor->file->path, key);
    return *count <= LIST_LIMIT ||
           FAIL_DAMAGED(cursor->file->path, error, "%.200s has %" PRIu64 " items, of at most %d",
                        key, *count, LIST_LIMIT);
}

// ---- Opening

typedef struct {
    gguf_file *result;
    gguf_cursor cursor;
    buffer key, text;
} parser;

static bool charge(parser *self, int64_t bytes, osp_error *error) {
    return (self->result->memory_bytes += bytes) <= METADATA_LIMIT_BYTES ||
           FAIL(error, OSP_ERROR_UNSUPPORTED, "%s: its metadata takes more than %s of memory",
                self->result->path.text, size_format(METADATA_LIMIT_BYTES).text);
}

// Each of the next four sets *value, which the caller frees even after a failure.

static bool read_scalar(parser *self, value_type type, json_object **value, osp_error *error) {
    uint64_t bits;
    if (!cursor_number(&self->cursor, type.bytes, &bits, error))
        return false;
    *value = type.kind == FLAG       ? json_object_new_boolean(bits != 0)
             : type.kind == FLOATING ? json_object_new_double(number_of(type, bits))
             : type.kind == SIGNED   ? json_object_new_int64(signed_of(type, bits))
                                     : json_object_new_uint64(bits);
    return *value || FAIL_MEMORY(error);
}

static bool leave_in_file(parser *self, uint64_t count, json_object **value, osp_error *error) {
    *value = json_object_new_object();
    json_object *number = json_object_new_uint64(count);
    return (json_put_new(*value, "count", number) || FAIL_MEMORY(error)) &&
           charge(self, JSON_OBJECT_BYTES + JSON_ITEM_BYTES + JSON_KEY_BYTES, error);
}

static bool read_text(parser *self, json_object **value, osp_error *error) {
    uint64_t bytes;
    if (!cursor_number(&self->cursor, 8, &bytes, error))
        return false;
    if (bytes > JSON_VALUE_LIMIT_BYTES) // some files embed a whole tokenizer.json
        return cursor_skip(&self->cursor, bytes, error) && leave_in_file(self, bytes, value, error);
    if (!charge(self, (int64_t)bytes, error))
        return false;
    buffer_truncate(&self->text, 0);
    for (int64_t left = (int64_t)bytes, piece; left; left -= piece) {
        const uint8_t *data;
        if (!cursor_take(&self->cursor, piece = min64(left, GGUF_WORD_LIMIT_BYTES), &data, error))
            return false;
        buffer_append(&self->text, data, (size_t)piece);
    }
    *value = json_object_new_string_len(buffer_text(&self->text), (int)self->text.size);
    return (*value && !self->text.failed) || FAIL_MEMORY(error);
}

static bool skip_items(gguf_cursor *cursor, value_type type, uint64_t count, osp_error *error) {
    if (type.kind != TEXT)
        return cursor_skip(cursor, count * (uint64_t)type.bytes, error);
    for (uint64_t bytes; count; count--)
        if (!cursor_number(cursor, 8, &bytes, error) || !cursor_skip(cursor, bytes, error))
            return false;
    return true;
}

static bool read_list(parser *self, json_object **value, osp_error *error) {
    json_object *offset = json_object_new_int64(self->cursor.position);
    if (!json_put_new(self->result->list_offsets, self->key.data, offset))
        return FAIL_MEMORY(error);
    value_type type;
    uint64_t count;
    if (!charge(self, JSON_KEY_BYTES + JSON_ITEM_BYTES + (int64_t)self->key.size, error) ||
        !read_list_head(&self->cursor, self->key.data, &type, &count, error))
        return false;
    if (type.kind == TEXT || count > GGUF_SHORT_LIST)
        return skip_items(&self->cursor, type, count, error) &&
               leave_in_file(self, count, value, error);
    bool ok = charge(self, JSON_ARRAY_BYTES + (int64_t)count * JSON_ITEM_BYTES, error) &&
              ((*value = json_object_new_array()) || FAIL_MEMORY(error));
    for (json_object *item; ok && count; count--)
        ok = read_scalar(self, type, &item, error) &&
             (json_push(*value, item) || FAIL_MEMORY(error));
    return ok;
}

static bool read_key(parser *self, osp_error *error) {
    const char *text, *path = self->result->path.text;
    size_t bytes;
    if (!cursor_word(&self->cursor, "a key", &text, &bytes, error))
        return false;
    if (!bytes || memchr(text, 0, bytes))
        return FAIL_DAMAGED(path, error, "a key is empty or holds a NUL");
    buffer_truncate(&self->key, 0);
    buffer_append(&self->key, text, bytes);
    return buffer_check(&self->key, error) &&
           (!json_object_object_get(self->result->metadata, self->key.data) ||
            FAIL_DAMAGED(path, error, "it has the key %.200s twice", self->key.data)) &&
           charge(self, JSON_KEY_BYTES + JSON_ITEM_BYTES + (int64_t)bytes, error);
}

static bool read_pair(parser *self, osp_error *error) {
    value_type type;
    json_object *value = NULL;
    if (read_key(self, error) && read_type(&self->cursor, self->key.data, &type, error) &&
        (type.kind == LIST   ? read_list(self, &value, error)
         : type.kind == TEXT ? read_text(self, &value, error)
                             : read_scalar(self, type, &value, error)))
        return json_put(self->result->metadata, self->key.data, value) || FAIL_MEMORY(error);
    json_object_put(value);
    return false;
}

static bool read_version(parser *self, osp_error *error) {
    const char *path = self->result->path.text;
    const uint8_t *magic;
    uint64_t version;
    if (!cursor_take(&self->cursor, 4, &magic, error))
        return false;
    self->result->is_header = !memcmp(magic, HEADER_MAGIC, 4);
    if (memcmp(magic, "GGUF", 4) != 0 && !self->result->is_header)
        return FAIL(error, OSP_ERROR_INPUT, "%s is not a GGUF file: %s", path,
                    *magic == '<' ? "it seems to be a web page; download the file itself"
                                  : "it does not begin with \"GGUF\"");
    if (!cursor_number(&self->cursor, 4, &version, error))
        return false;
    if (version && !(version & 0xffffff))
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "%s is a big-endian GGUF file; download the usual, little-endian one", path);
    return version == 2 || version == 3 ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s has GGUF version %" PRIu64 ", and only versions 2 and 3 are read", path,
                version);
}

// The keys that say how the file itself is laid out.
static bool read_layout(gguf_file *self, osp_error *error) {
    const fields keys = fields_begin(self->metadata, error);
    const char *alignment = "general.alignment";
    self->alignment_bytes = fields_integer(&keys, alignment, DEFAULT_ALIGNMENT_BYTES, 1, 1 << 30);
    if (self->alignment_bytes & (self->alignment_bytes - 1))
        fields_reject(&keys, alignment, OSP_ERROR_INPUT, "it must be a power of two");
    // Joining a set leaves a count of 0 behind.
    self->parts = (int)max64(fields_integer(&keys, "split.count", 1, 0, PART_LIMIT), 1);
    self->part = 1;
    self->tensors_in_all_parts = self->tensor_count;
    if (self->parts > 1) {
        self->part += fields_integer(&keys, "split.no", 0, 0, self->parts - 1);
        self->tensors_in_all_parts = fields_integer(&keys, "split.tensors.count", 0, 0, INT32_MAX);
    }
    return fields_ok(&keys) || FAIL_WITHIN(error, "%s", self->path.text);
}

static bool read_header(parser *self, osp_error *error) {
    gguf_file *result = self->result;
    uint64_t tensors, keys;
    if (!read_version(self, error) || !cursor_number(&self->cursor, 8, &tensors, error) ||
        !cursor_number(&self->cursor, 8, &keys, error))
        return false;
    result->tensor_count = tensors > INT64_MAX ? INT64_MAX : (int64_t)tensors;
    if (!tensor_count_check(result->path.text, result->tensor_count, error))
        return false;
    if (keys > KEY_LIMIT)
        return FAIL_DAMAGED(result->path.text, error, "it has %" PRIu64 " keys, of at most %d",
                            keys, KEY_LIMIT);
    for (; keys; keys--)
        if (!read_pair(self, error))
            return false;
    result->tensors_offset = self->cursor.position;
    return read_layout(result, error);
}

static bool open_stream(gguf_file *self, const char *path, osp_error *error) {
    weight_file *file = &self->file;
    file->path = self->path.text;
    if (!(file->stream = model_file_open(path, &file->bytes, error)))
        return false;
    // Without this, read-ahead would pull megabytes of weights into the page cache.
    (void)posix_fadvise(fileno(file->stream), 0, 0, POSIX_FADV_RANDOM);
    return !fstat(fileno(file->stream), &self->status) ||
           FAIL_SYSTEM(error, "cannot examine %s", file->path);
}

gguf_file *gguf_open_alone(const char *path, const char *name, osp_error *error) {
    gguf_file *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->path = path_format("%s", name);
    self->metadata = json_object_new_object();
    self->list_offsets = json_object_new_object();
    parser state = {.result = self, .cursor.file = &self->file};
    bool ok = ((self->metadata && self->list_offsets) || FAIL_MEMORY(error)) &&
              open_stream(self, path, error) && read_header(&state, error);
    // Freed heap may stay resident: a cursor's window, and the buffers with their earlier copies.
    self->memory_bytes += (int64_t)(sizeof *self + 2 * (state.key.capacity + state.text.capacity)) +
                          2 * (int64_t)(GGUF_WORD_LIMIT_BYTES + JSON_OBJECT_BYTES);
    cursor_close(&state.cursor);
    buffer_free(&state.key);
    buffer_free(&state.text);
    if (ok)
        return self;
    gguf_close(self);
    return NULL;
}

void gguf_close(gguf_file *self) {
    if (!self)
        return;
    if (self->file.stream)
        fclose(self->file.stream);
    json_object_put(self->metadata);
    json_object_put(self->list_offsets);
    free(self);
}

const char *gguf_path(const gguf_file *self) {
    return self->path.text;
}

int64_t gguf_memory_bytes(const gguf_file *self) {
    return self->memory_bytes;
}

json_object *gguf_metadata(const gguf_file *self) {
    return self->metadata;
}

// ---- Lists

int64_t gguf_list_count(const gguf_file *self, const char *key) {
    json_object *list = json_object_object_get(self->metadata, key);
    if (!json_object_object_get(self->list_offsets, key))
        return 0;
    return json_object_is_type(list, json_type_array)
               ? (int64_t)json_object_array_length(list)
               : json_object_get_int64(json_object_object_get(list, "count"));
}

static bool read_item(gguf_cursor *cursor, value_type type, gguf_item *item, osp_error *error) {
    if (type.kind == TEXT)
        return cursor_word(cursor, "a text in a list", &item->text, &item->bytes, error);
    uint64_t bits;
    if (!cursor_number(cursor, type.bytes, &bits, error))
        return false;
    item->number = number_of(type, bits);
    return true;
}

bool gguf_list_read(const gguf_file *self, const char *key, gguf_list_kind kind,
                    gguf_item_reader *read, void *context, osp_error *error) {
    if (!json_object_object_get(self->metadata, key))
        return true;
    json_object *offset = json_object_object_get(self->list_offsets, key);
    gguf_cursor cursor = {.file = &self->file, .position = json_object_get_int64(offset)};
    value_type type;
    uint64_t count;
    bool ok = !offset || read_list_head(&cursor, key, &type, &count, error);
    if (ok && (!offset || (type.kind == TEXT) != (kind == GGUF_TEXTS)))
        ok = FAIL_DAMAGED(self->path.text, error, "%s is not a list of %s", key,
                          kind == GGUF_TEXTS ? "texts" : "numbers");
    if (ok && (int64_t)count != gguf_list_count(self, key))
        ok = FAIL(error, OSP_ERROR_INPUT, "%s changed while it was read", self->path.text);
    for (gguf_item item = {0}; ok && item.index < (int64_t)count; item.index++)
        ok = read_item(&cursor, type, &item, error) && read(context, &item, error);
    cursor_close(&cursor);
    return ok;
}
