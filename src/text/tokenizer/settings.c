// tokenizer_config.json and its older companions: the class, the named tokens and the added ones.
#include "text/tokenizer/loader.h"

#include <stdlib.h>
#include <string.h>

// In the order in which transformers gives ids to those that the vocabulary lacks.
static const char *const standard_names[NAME_COUNT] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

#define END_OF_TEXT "<|endoftext|>"

// transformers' tokenizer classes, the models that use one unless told otherwise, and its defaults.
static const struct {
    const char *family, *model_types[2], *names[NAME_COUNT];
} families[] = {
    {"GPT2Tokenizer", {"gpt2", "opt"}, {END_OF_TEXT, END_OF_TEXT, END_OF_TEXT}},
    {"Qwen2Tokenizer", {"qwen2", "qwen3"}, {NULL, END_OF_TEXT, END_OF_TEXT, NULL, END_OF_TEXT}},
    {"LlamaTokenizer", {"", ""}, {"<s>", "</s>", "<unk>"}},
    {"BloomTokenizer", {"bloom", ""}, {"<s>", "</s>", "<unk>", NULL, "<pad>"}},
    {"GemmaTokenizer",
     {"gemma3", "gemma3_text"},
     {"<bos>", "<eos>", "<unk>", NULL, "<pad>", NULL, "<mask>"}},
};

// ---- Reading

static bool declare(loader *self, const char *text, size_t bytes, declared_token token,
                    osp_error *error) {
    if (!bytes)
        return true;
    if (TABLE_COUNT(&self->declared, declared_token) == ADDED_TOKEN_LIMIT)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "there are more than %d added tokens",
                    ADDED_TOKEN_LIMIT);
    if (!vocabulary_keep(&self->result->tokens, text, bytes, &token.text, error))
        return false;
    token.bytes = (uint16_t)bytes;
    *(declared_token *)arena_take(&self->declared, sizeof token, 1) = token;
    return true;
}

// A token is written as its text, or as an object with its text and flags.
static json_object *content_of(json_object *token) {
    json_object *content = member(token, "content") ? member(token, "content") : token;
    return json_object_is_type(content, json_type_string) ? content : NULL;
}

static bool declare_value(loader *self, json_object *token, int64_t id, token_source source,
                          osp_error *error) {
    json_object *content = content_of(token);
    if (!content)
        return FAIL(error, OSP_ERROR_INPUT, "an added token has no \"content\"");
    bool special = source == FROM_NAME || member_flag(token, "special", false);
    int flags = TOKEN_ADDED | (special ? TOKEN_SPECIAL : 0) |
                (member_flag(token, "normalized", !special) ? TOKEN_NORMALIZED : 0) |
                (member_flag(token, "lstrip", false) ? TOKEN_STRIP_LEFT : 0) |
                (member_flag(token, "rstrip", false) ? TOKEN_STRIP_RIGHT : 0) |
                (member_flag(token, "single_word", false) ? TOKEN_SINGLE_WORD : 0);
    declared_token declared = {.stated_id = id, .flags = (uint16_t)flags, .source = source};
    return declare(self, json_object_get_string(content),
                   (size_t)json_object_get_string_len(content), declared, error);
}

bool settings_read_added_token(loader *self, int64_t id, token_source source, osp_error *error) {
    json_object *token;
    if (!loader_read_value(self, &token, error))
        return false;
    if (member(token, "id"))
        id = json_object_get_int64(member(token, "id"));
    bool ok = declare_value(self, token, id, source, error) || loader_locate(self, error);
    json_object_put(token);
    return ok;
}

static bool read_listed_token(loader *self, osp_error *error) {
    return settings_read_added_token(self, strtoll(buffer_text(&self->stream.key), NULL, 10),
                                     FROM_SETTINGS, error);
}

static bool read_setting(loader *self, osp_error *error) {
    if (loader_key_is(self, "added_tokens_decoder")) {
        self->settings_list_tokens = true;
        return loader_walk(self, '{', read_listed_token, error);
    }
    if (loader_key_is(self, "chat_template"))
        return loader_skip_value(self, error);
    return loader_keep_value(self, self->settings, error);
}

static bool read_model_setting(loader *self, osp_error *error) {
    if (loader_key_is(self, "model_type") ||
        (loader_key_is(self, "tokenizer_class") && !member(self->settings, "tokenizer_class")))
        return loader_keep_value(self, self->settings, error);
    return loader_skip_value(self, error);
}

static bool read_added_id(loader *self, osp_error *error) {
    declared_token token = {.flags = TOKEN_ADDED | TOKEN_NORMALIZED,
                            .source = FROM_ADDED_TOKENS_FILE};
    return loader_read_id(self, &token.stated_id, error) &&
           (declare(self, buffer_text(&self->stream.key), self->stream.key.size, token, error) ||
            loader_locate(self, error));
}

static bool read_optional(loader *self, const char *name, file_reader *read, osp_error *error) {
    return !loader_has_file(self, name) || loader_read_object(self, name, read, error);
}

bool settings_family_is(const loader *self, const char *prefix) {
    return !strncmp(self->family, prefix, strlen(prefix));
}

static void choose_family(loader *self) {
    const char *model_type = member_text(self->settings, "model_type");
    self->family = member_text(self->settings, "tokenizer_class");
    for (int i = 0; i < COUNT_OF(families); i++) {
        for (int j = 0; j < COUNT_OF(families[i].model_types); j++)
            if (!*self->family && *model_type && !strcmp(model_type, families[i].model_types[j]))
                self->family = families[i].family;
        if (settings_family_is(self, families[i].family))
            memcpy(self->default_names, families[i].names, sizeof self->default_names);
    }
}

bool settings_read(loader *self, osp_error *error) {
    if (!read_optional(self, "tokenizer_config.json", read_setting, error) ||
        !read_optional(self, "config.json", read_model_setting, error))
        return false;
    // Settings that list their added tokens supersede the two older files.
    if (!self->settings_list_tokens &&
        !(read_optional(self, "special_tokens_map.json", read_setting, error) &&
          read_optional(self, "added_tokens.json", read_added_id, error)))
        return false;
    choose_family(self);
    return true;
}

// ---- Named tokens

static bool declare_special(loader *self, json_object *token, osp_error *error) {
    int64_t order = VOCABULARY_LIMIT + TABLE_COUNT(&self->declared, declared_token);
    return !content_of(token) || declare_value(self, token, order, FROM_NAME, error);
}

static bool add_name(loader *self, const char *name, const char *text, osp_error *error) {
    vocabulary *tokens = &self->result->tokens;
    named_token named = {0};
    if (!vocabulary_keep(tokens, name, strlen(name), &named.name, error) ||
        !vocabulary_keep(tokens, text, strlen(text), &named.text, error))
        return false;
    buffer_append(&self->result->named, &named, sizeof named);
    return true;
}

static const char *text_of(json_object *token) {
    return content_of(token) ? json_object_get_string(content_of(token)) : "";
}

static bool declare_named(loader *self, const char *name, json_object *token, osp_error *error) {
    return !*text_of(token) ||
           (add_name(self, name, text_of(token), error) && declare_special(self, token, error));
}

// A null turns the default off. The first Llama folders have "", and mean the default. A default
// that the vocabulary lacks would have no embedding.
static bool declare_standard(loader *self, int index, osp_error *error) {
    const char *name = standard_names[index], *fallback = self->default_names[index];
    json_object *token = NULL;
    bool stated = json_object_object_get_ex(self->settings, name, &token);
    if ((stated && !token) || *text_of(token))
        return declare_named(self, name, token, error);
    if (!fallback || vocabulary_find(&self->result->tokens, fallback, strlen(fallback)) < 0)
        return true;
    declared_token declared = {
        .stated_id = VOCABULARY_LIMIT, .flags = TOKEN_ADDED | TOKEN_SPECIAL, .source = FROM_NAME};
    return add_name(self, name, fallback, error) &&
           declare(self, fallback, strlen(fallback), declared, error);
}

static bool is_own_name(const char *key) {
    for (int i = 0; i < NAME_COUNT; i++)
        if (!strcmp(key, standard_names[i]))
            return false;
    const char *suffix = strrchr(key, '_');
    return suffix && !strcmp(suffix, "_token");
}

// Names of the model's own, such as image_token.
static bool declare_own_names(loader *self, json_object *names, osp_error *error) {
    if (!json_object_is_type(names, json_type_object))
        return true;
    json_object_iter entry;
    json_object_object_foreachC(names, entry) {
        bool repeated = names != self->settings && member(self->settings, entry.key);
        if (is_own_name(entry.key) && !repeated &&
            !declare_named(self, entry.key, entry.val, error))
            return false;
    }
    return true;
}

static bool declare_specials(loader *self, osp_error *error) {
    for (int i = 0; i < NAME_COUNT; i++)
        if (!declare_standard(self, i, error))
            return false;
    json_object *extra = member(self->settings, "extra_special_tokens");
    if (!declare_own_names(self, self->settings, error) || !declare_own_names(self, extra, error))
        return false;
    if (!array_length(extra))
        extra = member(self->settings, "additional_special_tokens");
    for (size_t i = 0; i < array_length(extra); i++)
        if (!declare_special(self, json_object_array_get_idx(extra, i), error))
            return false;
    return true;
}

// ---- Ids and flags

static int compare_declared(const void *a, const void *b) {
    const declared_token *left = a, *right = b;
    if (left->stated_id != right->stated_id)
        return left->stated_id < right->stated_id ? -1 : 1;
    if (left->source != right->source)
        return left->source < right->source ? -1 : 1;
    return (left->text > right->text) - (left->text < right->text);
}

// Enters the tokens declared since the last call.
static bool enter_declared(loader *self, int64_t *entered, osp_error *error) {
    vocabulary *tokens = &self->result->tokens;
    declared_token *declared = TABLE_ITEMS(&self->declared, declared_token) + *entered;
    int64_t count = TABLE_COUNT(&self->declared, declared_token) - *entered;
    *entered += count;
    qsort(declared, (size_t)count, sizeof *declared, compare_declared);
    if (!vocabulary_index(tokens, count, error))
        return false;
    for (int64_t i = 0; i < count; i++) {
        int32_t id;
        if (!vocabulary_intern(tokens, declared[i].text, declared[i].bytes, &id, error))
            return false;
        token_entry *entry = vocabulary_entry(tokens, id);
        // Being named, as bos_token is, makes an added token special, but keeps the flags that a
        // file gave it. added_tokens.json gives none.
        if (declared[i].source == FROM_NAME && entry->flags & TOKEN_FLAGS_STATED)
            entry->flags |= TOKEN_SPECIAL;
        else
            entry->flags = (entry->flags & (TOKEN_BYTE | TOKEN_USER_SYMBOL)) | declared[i].flags |
                           (declared[i].source == FROM_ADDED_TOKENS_FILE ? 0 : TOKEN_FLAGS_STATED);
        if (self->finds_tokens_raw)
            entry->flags &= ~TOKEN_NORMALIZED;
    }
    return true;
}

bool settings_add_tokens(loader *self, osp_error *error) {
    tokenizer *result = self->result;
    int64_t entered = 0;
    if (!enter_declared(self, &entered, error) || !declare_specials(self, error) ||
        !enter_declared(self, &entered, error) || !buffer_check(&result->named, error))
        return false;
    result->facts.bos = result->facts.eos = TOKEN_NONE;
    for (int64_t i = 0; i < BUFFER_COUNT(&result->named, named_token); i++) {
        const named_token *named = &BUFFER_ITEMS(&result->named, named_token)[i];
        int32_t id = vocabulary_find(&result->tokens, named->text, strlen(named->text));
        if (!strcmp(named->name, standard_names[NAME_BOS]))
            result->facts.bos = id;
        if (!strcmp(named->name, standard_names[NAME_EOS]))
            result->facts.eos = id;
    }
    return true;
}
