// The two formats that list their merges: tokenizer.json, and vocab.json with merges.txt.
#include "text/tokenizer/loader.h"

#include <string.h>

static const char qwen2_words[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|"
                                  "\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|"
                                  "\\s+(?!\\S)|\\s+";

static bool read_token(loader *self, osp_error *error) {
    int64_t id;
    return loader_read_id(self, &id, error) &&
           (vocabulary_set(&self->result->tokens, id, buffer_text(&self->stream.key),
                           self->stream.key.size, error) ||
            loader_locate(self, error));
}

static bool find_part(const loader *self, const char *text, size_t bytes, int32_t *id,
                      osp_error *error) {
    *id = vocabulary_find(&self->result->tokens, text, bytes);
    return *id != TOKEN_NONE ||
           FAIL(error, OSP_ERROR_INPUT, "a merge needs \"%.*s\", which is not in the vocabulary",
                (int)bytes, text);
}

// self->left holds both parts, one after the other.
static bool add_merge(loader *self, size_t left_bytes, osp_error *error) {
    bpe_model *model = &self->result->model;
    const char *text = buffer_text(&self->left);
    merge_rule rule = {.rank = (uint32_t)TABLE_COUNT(&model->listed, merge_rule) + 1};
    return (buffer_check(&self->left, error) &&
            find_part(self, text, left_bytes, &rule.left, error) &&
            find_part(self, text + left_bytes, self->left.size - left_bytes, &rule.right, error) &&
            find_part(self, text, self->left.size, &rule.result, error) &&
            bpe_add_rule(model, rule, error)) ||
           loader_locate(self, error);
}

static bool fail_merge(const loader *self, osp_error *error) {
    error_set(error, OSP_ERROR_INPUT, "a merge is not two tokens");
    return loader_locate(self, error);
}

// self->left holds the parts with a space between them.
static bool add_spaced_merge(loader *self, osp_error *error) {
    buffer *line = &self->left;
    char *space = line->size ? memchr(line->data, ' ', line->size) : NULL;
    if (!space)
        return fail_merge(self, error);
    size_t left_bytes = (size_t)(space - line->data);
    memmove(space, space + 1, line->size - left_bytes - 1);
    buffer_truncate(line, line->size - 1);
    return add_merge(self, left_bytes, error);
}

// ---- tokenizer.json

// Either "a b" or ["a", "b"].
static bool read_merge(loader *self, osp_error *error) {
    json_stream *stream = &self->stream;
    if (json_stream_peek(stream) != '[')
        return json_stream_string(stream, &self->left, error) && add_spaced_merge(self, error);
    buffer *parts[] = {&self->left, &self->right};
    json_walk walk = {.bracket = '['};
    int count = 0;
    while (json_stream_item(stream, &walk, error)) {
        if (count == COUNT_OF(parts))
            return fail_merge(self, error);
        if (!json_stream_string(stream, parts[count++], error))
            return false;
    }
    if (count < COUNT_OF(parts) || !walk.done)
        return walk.done && fail_merge(self, error);
    size_t left_bytes = self->left.size;
    buffer_append(&self->left, self->right.data, self->right.size);
    return add_merge(self, left_bytes, error);
}

static bool has_vocabulary(const loader *self) {
    return self->result->tokens.index.base;
}

static bool read_merges(loader *self, osp_error *error) {
    self->has_merges = true;
    if (has_vocabulary(self))
        return loader_walk(self, '[', read_merge, error);
    // A tool that sorts keys puts the merges before the vocabulary, so come back to them later.
    self->early_merges_offset = ftello(self->stream.file);
    self->early_merges_line = self->stream.line;
    return loader_skip_value(self, error);
}

static bool read_early_merges(loader *self, osp_error *error) {
    if (fseeko(self->stream.file, self->early_merges_offset, SEEK_SET))
        return FAIL_SYSTEM(error, "cannot read %s", self->stream.path);
    self->stream.line = self->early_merges_line;
    return read_merges(self, error);
}

static bool refuse_model(const char *type, osp_error *error) {
    return FAIL(error, OSP_ERROR_UNSUPPORTED, "the model %s is not supported, only BPE", type);
}

static bool read_model_part(loader *self, osp_error *error) {
    if (loader_key_is(self, "merges"))
        return read_merges(self, error);
    if (!loader_key_is(self, "vocab"))
        return loader_keep_value(self, self->sections, error);
    if (has_vocabulary(self))
        return FAIL(error, OSP_ERROR_INPUT, "\"vocab\" is given twice") ||
               loader_locate(self, error);
    if (json_stream_peek(&self->stream) == '[')
        return refuse_model("Unigram", error) || loader_locate(self, error);
    return loader_walk(self, '{', read_token, error) &&
           vocabulary_index(&self->result->tokens, 0, error);
}

static bool read_added_token(loader *self, osp_error *error) {
    return settings_read_added_token(self, 0, FROM_TOKENIZER, error);
}

static bool read_section(loader *self, osp_error *error) {
    if (loader_key_is(self, "model"))
        return loader_walk(self, '{', read_model_part, error);
    if (loader_key_is(self, "added_tokens"))
        return loader_walk(self, '[', read_added_token, error);
    return loader_keep_value(self, self->sections, error);
}

static bool set_model_options(loader *self, osp_error *error) {
    json_object *options = self->sections;
    const char *type = member_text(options, "type"), *unknown = member_text(options, "unk_token");
    if (*type && strcmp(type, "BPE"))
        return refuse_model(type, error);
    if (!has_vocabulary(self) || !self->has_merges)
        return FAIL(error, OSP_ERROR_INPUT, "there is no model with a \"vocab\" and \"merges\"");
    const char *refused = json_object_get_double(member(options, "dropout")) ? "dropout"
                          : *member_text(options, "continuing_subword_prefix")
                              ? "continuing_subword_prefix"
                          : *member_text(options, "end_of_word_suffix") ? "end_of_word_suffix"
                                                                        : NULL;
    if (refused)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "BPE with %s is not supported", refused);
    bpe_model *model = &self->result->model;
    model->byte_fallback = member_flag(options, "byte_fallback", false);
    model->fuse_unknown = member_flag(options, "fuse_unk", false);
    model->whole_words = member_flag(options, "ignore_merges", false);
    model->unknown = vocabulary_find(&self->result->tokens, unknown, strlen(unknown));
    return true;
}

bool read_tokenizer_json(loader *self, osp_error *error) {
    if (!loader_read_object(self, "tokenizer.json", read_section, error))
        return false;
    if (!set_model_options(self, error) || !components_build(self, error))
        return FAIL_WITHIN(error, "%s", self->path.text);
    return !self->early_merges_line ||
           loader_read_file(self, "tokenizer.json", read_early_merges, error);
}

// ---- vocab.json and merges.txt

// Puts a line in self->left, without the blanks at its end. False at the end of the file. A line
// that is too long is cut, and so fails as a merge that the vocabulary lacks.
static bool read_line(loader *self) {
    FILE *file = self->stream.file;
    buffer *line = &self->left;
    int c;
    buffer_truncate(line, 0);
    while ((c = getc_unlocked(file)) != EOF && c != '\n' && c != '\r' &&
           line->size < 2 * (size_t)TOKEN_LIMIT_BYTES)
        buffer_append_byte(line, (char)c);
    if (c == '\r' && (c = getc_unlocked(file)) != '\n')
        ungetc(c, file);
    bool found = c != EOF || line->size;
    while (line->size && (line->data[line->size - 1] == ' ' || line->data[line->size - 1] == '\t'))
        buffer_truncate(line, line->size - 1);
    return found;
}

static bool read_merge_lines(loader *self, osp_error *error) {
    json_stream *stream = &self->stream;
    for (; read_line(self); stream->line++) {
        if (!buffer_check(&self->left, error))
            return false;
        bool is_merge =
            self->left.size && strncmp(self->left.data, "#version", strlen("#version")) != 0;
        if (is_merge && !(add_spaced_merge(self, error) && loader_check_memory(self, error)))
            return false;
    }
    if (ferror(stream->file))
        return FAIL_SYSTEM(error, "cannot read %s", stream->path);
    return stream->line > 1 || FAIL(error, OSP_ERROR_INPUT, "%s is empty", stream->path);
}

// These files do not say how text is split. The class does.
static bool add_class_components(loader *self, osp_error *error) {
    pipeline *components = &self->result->components;
    bool qwen2 = settings_family_is(self, "Qwen2Tokenizer");
    if (!qwen2 && *self->family && !settings_family_is(self, "GPT2Tokenizer"))
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "%s: vocab.json of the class %s is not supported; save the tokenizer with "
                    "transformers to get a tokenizer.json",
                    self->folder, self->family);
    component compose = {.kind = COMPONENT_UNICODE, .compose = true};
    return (!qwen2 || pipeline_add(components, compose, NULL, error)) &&
           pipeline_add(components, (component){.kind = COMPONENT_ADDED_NORMALIZED}, NULL, error) &&
           (!qwen2 ||
            pipeline_add(components, (component){.kind = COMPONENT_SPLIT}, qwen2_words, error)) &&
           pipeline_add_byte_level(
               components, member_flag(self->settings, "add_prefix_space", false), !qwen2, error);
}

bool read_vocab_and_merges(loader *self, osp_error *error) {
    self->result->model.byte_level = self->result->decoding.byte_level = true;
    self->adds_bos = member_flag(self->settings, "add_bos_token", false);
    self->adds_eos = member_flag(self->settings, "add_eos_token", false);
    return add_class_components(self, error) &&
           loader_read_object(self, "vocab.json", read_token, error) &&
           vocabulary_index(&self->result->tokens, 0, error) &&
           loader_read_file(self, "merges.txt", read_merge_lines, error);
}
