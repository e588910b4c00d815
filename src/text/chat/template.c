#include "text/chat/template.h"

#include "base/model_file.h"
#include "base/path.h"
#include "base/sizes.h"
#include "base/utf8.h"
#include "text/gguf_marks.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    chat_template *result;
    const char *folder, *name;
    path_text path;
    buffer source;
    json_stream json;
    chat_variant *named; // what the current entry of a list of templates names; or NULL
} loading;

// A file that does not exist gives no stream, and no error.
static bool open_file(loading *self, const char *name, FILE **file, osp_error *error) {
    self->name = name;
    self->path = path_join(self->folder, name);
    *file = NULL;
    return !path_exists(self->path.text) || (*file = model_file_open(self->path.text, NULL, error));
}

static void parse_source(loading *self, chat_variant *variant) {
    if (variant->file)
        return;
    variant->file = self->name;
    const char *source = buffer_text(&self->source);
    size_t mark_bytes = utf8_mark_bytes(source, self->source.size);
    variant->parsed =
        jinja_parse(source + mark_bytes, self->source.size - mark_bytes, &variant->fault);
    // A failed parse may have taken all that the parser allows.
    self->result->memory_bytes +=
        variant->parsed ? jinja_held_bytes(variant->parsed) : JINJA_TREE_LIMIT_BYTES;
}

static bool read_jinja(loading *self, const char *name, chat_variant *variant, osp_error *error) {
    FILE *file;
    if (!open_file(self, name, &file, error))
        return false;
    if (!file)
        return true;
    buffer_truncate(&self->source, 0);
    buffer_append_file(&self->source, file, JINJA_SOURCE_LIMIT_BYTES + 3); // and a byte order mark
    bool ok = (!ferror(file) || FAIL_SYSTEM(error, "cannot read %s", self->path.text)) &&
              buffer_check(&self->source, error);
    fclose(file);
    if (ok)
        parse_source(self, variant);
    return ok;
}

// ---- JSON files, walked because they can be large

typedef bool item_reader(loading *self, osp_error *error);

static bool read_items(loading *self, char bracket, item_reader *read, osp_error *error) {
    json_walk walk = {.bracket = bracket};
    while (json_stream_item(&self->json, &walk, error) && read(self, error))
        continue;
    return walk.done;
}

static bool read_named_field(loading *self, osp_error *error) {
    if (json_stream_key_is(&self->json, "template"))
        return json_stream_string(&self->json, &self->source, error);
    if (!json_stream_key_is(&self->json, "name"))
        return json_stream_skip(&self->json, error);
    if (!json_stream_string(&self->json, &self->json.key, error))
        return false;
    self->named = json_stream_key_is(&self->json, "default")    ? &self->result->usual
                  : json_stream_key_is(&self->json, "tool_use") ? &self->result->with_tools
                                                                : NULL;
    return true;
}

static bool read_named(loading *self, osp_error *error) {
    self->named = NULL;
    buffer_truncate(&self->source, 0);
    if (!read_items(self, '{', read_named_field, error))
        return false;
    if (self->named)
        parse_source(self, self->named);
    return true;
}

static bool read_template_setting(loading *self, osp_error *error) {
    int first = json_stream_peek(&self->json);
    if (!json_stream_key_is(&self->json, "chat_template") || first == 'n')
        return json_stream_skip(&self->json, error);
    if (first == '[')
        return read_items(self, '[', read_named, error);
    if (!json_stream_string(&self->json, &self->source, error))
        return false;
    parse_source(self, &self->result->usual);
    return true;
}

static bool read_stop_id(loading *self, osp_error *error) {
    if (BUFFER_COUNT(&self->result->stop_ids, int32_t) > EOS_ID_LIMIT) // the tokenizer's is first
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "%s: eos_token_id lists more than %d ids",
                    self->path.text, EOS_ID_LIMIT);
    json_object *id = NULL;
    bool ok = json_stream_value(&self->json, 32, &id, error);
    if (json_object_is_type(id, json_type_int))
        BUFFER_PUSH(&self->result->stop_ids, int32_t, json_object_get_int(id));
    json_object_put(id);
    return ok;
}

static bool read_stop_setting(loading *self, osp_error *error) {
    if (!json_stream_key_is(&self->json, "eos_token_id"))
        return json_stream_skip(&self->json, error);
    return json_stream_peek(&self->json) == '[' ? read_items(self, '[', read_stop_id, error)
                                                : read_stop_id(self, error);
}

static bool read_settings(loading *self, const char *name, item_reader *read, osp_error *error) {
    FILE *file;
    if (!open_file(self, name, &file, error))
        return false;
    if (!file)
        return true;
    self->json = json_stream_begin(file, self->path.text);
    bool ok = read_items(self, '{', read, error);
    self->result->memory_bytes +=
        2 * (int64_t)self->json.text.capacity + 4 * (int64_t)self->json.key.capacity;
    json_stream_end(&self->json);
    fclose(file);
    return ok;
}

// ---- A GGUF file

static bool read_gguf_template(loading *self, const gguf_file *file, const char *key,
                               chat_variant *variant, osp_error *error) {
    json_object *source = json_object_object_get(gguf_metadata(file), key);
    if (!source)
        return true;
    if (!json_object_is_type(source, json_type_string))
        return FAIL(error, OSP_ERROR_INPUT, "%s: %s is not a text of at most %s", self->folder, key,
                    size_format(JINJA_SOURCE_LIMIT_BYTES).text);
    self->name = key;
    buffer_truncate(&self->source, 0);
    buffer_append(&self->source, json_object_get_string(source),
                  (size_t)json_object_get_string_len(source));
    if (self->source.size)
        parse_source(self, variant);
    return buffer_check(&self->source, error);
}

static bool read_gguf(loading *self, osp_error *error) {
    chat_template *result = self->result;
    gguf_file *file = gguf_open(self->folder, error);
    gguf_marks marks;
    const bool ok =
        file && read_gguf_template(self, file, "tokenizer.chat_template", &result->usual, error) &&
        read_gguf_template(self, file, "tokenizer.chat_template.tool_use", &result->with_tools,
                           error) &&
        gguf_marks_find(file, &marks, error);
    if (ok) {
        buffer_append(&result->stop_ids, marks.ends, (size_t)marks.end_count * sizeof *marks.ends);
        result->memory_bytes += gguf_memory_bytes(file);
        // llama.cpp adds BOS itself, so some publishers take it out of the template.
        result->leaves_opening = true;
    }
    gguf_close(file);
    return ok;
}

// ---- The whole

static bool read_templates(loading *self, osp_error *error) {
    chat_template *result = self->result;
    return read_jinja(self, "chat_template.jinja", &result->usual, error) &&
           read_jinja(self, "additional_chat_templates/tool_use.jinja", &result->with_tools,
                      error) &&
           (result->usual.file ||
            read_settings(self, "chat_template.json", read_template_setting, error)) &&
           (result->usual.file ||
            read_settings(self, "tokenizer_config.json", read_template_setting, error));
}

static bool name_tokens(chat_template *self, const tokenizer_facts *facts) {
    self->constants = json_object_new_object();
    for (int i = 0; i < facts->named_count; i++) {
        named_token token = facts->named[i];
        self->memory_bytes +=
            JSON_ITEM_BYTES + JSON_KEY_BYTES + (int64_t)(strlen(token.name) + strlen(token.text));
        if (!json_put_text(self->constants, token.name, token.text, strlen(token.text)))
            return false;
    }
    return self->constants;
}

bool chat_template_load(chat_template *self, const char *folder, const tokenizer *words,
                        osp_error *error) {
    const tokenizer_facts *facts = tokenizer_describe(words);
    loading state = {.result = self, .folder = folder};
    BUFFER_PUSH(&self->stop_ids, int32_t, facts->eos);
    bool ok =
        (gguf_recognize(folder)
             ? read_gguf(&state, error)
             : read_templates(&state, error) &&
                   read_settings(&state, "generation_config.json", read_stop_setting, error)) &&
        buffer_check(&self->stop_ids, error) && (name_tokens(self, facts) || FAIL_MEMORY(error));
    self->memory_bytes += 64 * KIB + 4 * (int64_t)state.source.capacity;
    buffer_free(&state.source);
    return ok;
}

void chat_template_free(chat_template *self) {
    jinja_free(self->usual.parsed);
    jinja_free(self->with_tools.parsed);
    json_object_put(self->constants);
    buffer_free(&self->stop_ids);
}

const chat_variant *chat_template_choose(const chat_template *self, bool has_tools,
                                         osp_error *error) {
    const chat_variant *variant =
        has_tools && self->with_tools.file ? &self->with_tools : &self->usual;
    if (variant->parsed)
        return variant;
    if (variant->file)
        error_set(error, variant->fault.status, "the chat template in %s: %s", variant->file,
                  variant->fault.message);
    else
        error_set(error, OSP_ERROR_INPUT,
                  "the model has no chat template, which messages need; generate from plain "
                  "prompts, or put a chat_template.jinja in the model's folder, or in that "
                  "of a --tokenizer");
    return NULL;
}

bool chat_template_stops_at(const chat_template *self, int32_t id) {
    for (int64_t i = 0; i < BUFFER_COUNT(&self->stop_ids, int32_t); i++)
        if (BUFFER_ITEMS(&self->stop_ids, int32_t)[i] == id)
            return true;
    return false;
}
