#include "text/tokenizer/loader.h"

#include <stdlib.h>

// What does not grow with the files: pages of PCRE2, utf8proc and json-c, and small allocations.
#define LIBRARY_BYTES (1280 * KIB)

static file_reader *choose_format(const loader *self) {
    return loader_has_file(self, "tokenizer.json")    ? read_tokenizer_json
           : loader_has_file(self, "tokenizer.model") ? read_sentencepiece
           : loader_has_file(self, "vocab.json")      ? read_vocab_and_merges
                                                      : NULL;
}

// The token is both found and decoded in its normalized form: "<a>" may take a space with it.
static bool normalize_token(tokenizer *self, pipeline_work *work, added_token *token,
                            osp_error *error) {
    piece text = {.text = token->text, .bytes = token->bytes};
    bool ok = true;
    for (int i = 1;
         ok && text.bytes && self->components.items[i].kind != COMPONENT_ADDED_NORMALIZED; i++)
        ok = pipeline_rewrite(&self->components, i, work, &text);
    if (!ok || work->matching.fault)
        return FAIL(error, OSP_ERROR_INPUT, "cannot normalize the added token \"%s\"", token->text);
    token->bytes = (uint16_t)text.bytes;
    return text.text == token->text ||
           vocabulary_respell(&self->tokens, token->id, text.text, text.bytes, &token->text, error);
}

static bool list_added_token(tokenizer *self, pipeline_work *work, int32_t id, osp_error *error) {
    const token_entry *entry = vocabulary_entry(&self->tokens, id);
    added_token token = {vocabulary_text(&self->tokens, id), entry->bytes, entry->flags, id};
    bool normalized = entry->flags & TOKEN_NORMALIZED;
    if (entry->flags & TOKEN_ADDED && !normalized)
        buffer_append(&self->added_raw.tokens, &token, sizeof token);
    if (normalized && !(entry->flags & TOKEN_USER_SYMBOL) &&
        !normalize_token(self, work, &token, error))
        return false;
    if (token.bytes && (normalized || entry->flags & TOKEN_USER_SYMBOL))
        buffer_append(&self->added_normalized.tokens, &token, sizeof token);
    return true;
}

static bool list_added_tokens(tokenizer *self, osp_error *error) {
    pipeline_work work = {.allowance_bytes = 128 * KIB};
    bool ok = matcher_create(&work.matching, error);
    matcher_begin(&work.matching, (size_t)self->tokens.text.used_bytes);
    for (int32_t id = 0; ok && id < vocabulary_size(&self->tokens); id++)
        ok = list_added_token(self, &work, id, error);
    matcher_free(&work.matching);
    pipeline_work_release(&work, false);
    return ok && added_set_finish(&self->added_raw, error) &&
           added_set_finish(&self->added_normalized, error);
}

static bool describe_ids(const tokenizer *self, const buffer *ids, token_list *list,
                         osp_error *error) {
    *list = (token_list){BUFFER_ITEMS(ids, int32_t), (int)BUFFER_COUNT(ids, int32_t)};
    for (int i = 0; i < list->count; i++)
        if (list->ids[i] < 0 || list->ids[i] >= self->facts.vocabulary_size)
            return FAIL(error, OSP_ERROR_INPUT,
                        "the post-processor adds the id %d, which is not in the vocabulary",
                        list->ids[i]);
    return buffer_check(ids, error);
}

static bool describe(const loader *self, osp_error *error) {
    tokenizer *result = self->result;
    tokenizer_facts *facts = &result->facts;
    facts->vocabulary_size = vocabulary_size(&result->tokens);
    facts->named = BUFFER_ITEMS(&result->named, named_token);
    facts->named_count = (int)BUFFER_COUNT(&result->named, named_token);
    if (self->adds_bos && facts->bos != TOKEN_NONE)
        BUFFER_PUSH(&result->before, int32_t, facts->bos);
    if (self->adds_eos && facts->eos != TOKEN_NONE)
        BUFFER_PUSH(&result->after, int32_t, facts->eos);
    return describe_ids(result, &result->before, &facts->before, error) &&
           describe_ids(result, &result->after, &facts->after, error);
}

// Freed heap may stay resident, so all that loading allocated counts as held; a growing buffer
// counts with the copies that it left behind, and sorting with its own.
static void measure(const loader *self) {
    tokenizer *result = self->result;
    size_t grown_bytes = result->added_raw.tokens.capacity + result->named.capacity +
                         result->added_normalized.tokens.capacity + self->left.capacity +
                         self->right.capacity;
    int64_t held_bytes = LIBRARY_BYTES + vocabulary_resident_bytes(&result->tokens) +
                         table_resident_bytes(&result->model.rules) + 3 * (int64_t)grown_bytes +
                         self->kept_bytes + 2 * self->passing_bytes + self->declared.used_bytes;
    for (int i = 0; i < result->components.count; i++)
        held_bytes += pattern_resident_bytes(&result->components.items[i].sought);
    result->facts.held_bytes = held_bytes;
    result->facts.peak_bytes =
        held_bytes + self->passing_table_bytes + table_resident_bytes(&self->declared);
}

static bool load(loader *self, file_reader *read_format, osp_error *error) {
    tokenizer *result = self->result = calloc(1, sizeof *result);
    self->settings = json_object_new_object();
    self->sections = json_object_new_object();
    if (!result || !self->settings || !self->sections)
        return FAIL_MEMORY(error);
    if (!vocabulary_create(&result->tokens, error) || !bpe_create(&result->model, error) ||
        !table_map(&self->declared, ADDED_TOKEN_LIMIT * sizeof(declared_token), error) ||
        !pipeline_add(&result->components, (component){.kind = COMPONENT_ADDED_RAW}, NULL, error) ||
        (!self->gguf && !settings_read(self, error)) || !read_format(self, error))
        return false;
    self->passing_table_bytes += table_resident_bytes(&result->model.listed);
    if (!bpe_finish(&result->model, &result->tokens, error) ||
        (!self->gguf && !settings_add_tokens(self, error)) || !list_added_tokens(result, error) ||
        !describe(self, error))
        return FAIL_WITHIN(error, "the tokenizer in %s", self->folder);
    measure(self);
    return true;
}

static bool load_and_clean_up(loader *self, file_reader *read_format, tokenizer **loaded,
                              osp_error *error) {
    bool ok = !read_format || load(self, read_format, error);
    if (!ok)
        tokenizer_free(self->result);
    *loaded = ok ? self->result : NULL;
    json_object_put(self->settings);
    json_object_put(self->sections);
    arena_unmap(&self->declared);
    buffer_free(&self->left);
    buffer_free(&self->right);
    return ok;
}

bool tokenizer_load(const char *folder, int64_t limit_bytes, tokenizer **loaded, osp_error *error) {
    loader self = {.folder = folder, .limit_bytes = limit_bytes};
    return load_and_clean_up(&self, choose_format(&self), loaded, error);
}

bool tokenizer_load_gguf(const gguf_file *file, int64_t limit_bytes, tokenizer **loaded,
                         osp_error *error) {
    loader self = {.folder = gguf_path(file), .gguf = file, .limit_bytes = limit_bytes};
    return load_and_clean_up(&self, gguf_has_tokenizer(file) ? read_gguf : NULL, loaded, error);
}

void tokenizer_free(tokenizer *self) {
    if (!self)
        return;
    vocabulary_free(&self->tokens);
    buffer_free(&self->added_raw.tokens);
    buffer_free(&self->added_normalized.tokens);
    pipeline_truncate(&self->components, 0);
    bpe_free(&self->model);
    buffer_free(&self->before);
    buffer_free(&self->after);
    buffer_free(&self->named);
    free(self);
}

const tokenizer_facts *tokenizer_describe(const tokenizer *self) {
    return &self->facts;
}

bool tokenizer_is_special(const tokenizer *self, int32_t id) {
    return id >= 0 && id < self->facts.vocabulary_size &&
           vocabulary_entry(&self->tokens, id)->flags & TOKEN_SPECIAL;
}
