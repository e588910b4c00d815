#include "formats/text_settings.h"

#include "base/path.h"
#include "base/sizes.h"
#include "formats/model_folder.h"

bool is_template_file(const char *name) {
    return strstr(name, "chat_template");
}

static bool read_setting(text_settings *self, json_stream *stream, osp_error *error) {
    json_object **kept = json_stream_key_is(stream, "chat_template") ? &self->chat_template
                         : json_stream_key_is(stream, "bos_token")   ? &self->bos_token
                         : json_stream_key_is(stream, "eos_token")   ? &self->eos_token
                                                                     : NULL;
    if (!kept)
        return json_stream_skip(stream, error);
    json_object_put(*kept);
    *kept = NULL;
    return json_stream_value(stream, JSON_VALUE_LIMIT_BYTES, kept, error);
}

bool text_settings_read(text_settings *self, const char *folder, osp_error *error) {
    *self = (text_settings){0};
    for (const char *const *name = model_companions; *name; name++) {
        const bool exists = path_exists(path_join(folder, *name).text);
        self->has_vocabulary |= exists && is_vocabulary_file(*name);
        self->has_template_file |= exists && is_template_file(*name);
    }
    path_text path = path_join(folder, "tokenizer_config.json");
    if (!path_exists(path.text))
        return true;
    FILE *file = model_file_open(path.text, NULL, error);
    if (!file)
        return false;
    json_stream stream = json_stream_begin(file, path.text);
    json_walk walk = {.bracket = '{'};
    while (json_stream_item(&stream, &walk, error) && read_setting(self, &stream, error))
        continue;
    json_stream_end(&stream);
    fclose(file);
    return walk.done;
}

void text_settings_free(text_settings *self) {
    json_object_put(self->chat_template);
    json_object_put(self->bos_token);
    json_object_put(self->eos_token);
    *self = (text_settings){0};
}

const char *text_settings_template(const text_settings *self, const char *name) {
    json_object *all = self->chat_template;
    if (!json_object_is_type(all, json_type_array))
        return strcmp(name, "default") ? NULL : json_object_get_string(all);
    for (size_t i = 0; i < json_object_array_length(all); i++) {
        json_object *entry = json_object_array_get_idx(all, i);
        const char *its_name = json_object_get_string(json_object_object_get(entry, "name"));
        if (its_name && !strcmp(its_name, name))
            return json_object_get_string(json_object_object_get(entry, "template"));
    }
    return NULL;
}

// A file that cannot be read counts as different, so that whoever loads it reports the cause.
static bool files_are_same(const char *path, const char *other_path) {
    if (!path_exists(path) && !path_exists(other_path))
        return true;
    osp_error ignored;
    int64_t bytes, other_bytes;
    FILE *file = model_file_open(path, &bytes, &ignored);
    FILE *other = model_file_open(other_path, &other_bytes, &ignored);
    bool same = file && other && bytes == other_bytes;
    for (char piece[2][4096]; same && bytes > 0; bytes -= (int64_t)sizeof *piece) {
        size_t count = (size_t)min64(bytes, sizeof *piece);
        same = fread(piece[0], 1, count, file) == count &&
               fread(piece[1], 1, count, other) == count && !memcmp(piece[0], piece[1], count);
    }
    if (file)
        fclose(file);
    if (other)
        fclose(other);
    return same;
}

bool tokenizer_files_are_same(const char *folder, const char *other) {
    for (const char *const *name = model_companions; *name; name++)
        if (!is_template_file(*name) && !is_models_own_file(*name) &&
            !files_are_same(path_join(folder, *name).text, path_join(other, *name).text))
            return false;
    return true;
}
