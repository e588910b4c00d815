// The tokenizer in a GGUF file's metadata, with llama.cpp's ids.
#include "base/fields.h"
#include "base/utf8.h"
#include "text/gguf_marks.h"
#include "text/tokenizer/characters.h"
#include "text/tokenizer/gguf_splits.h"
#include "text/tokenizer/loader.h"

#include <inttypes.h>

#define KEY(name) "tokenizer.ggml." name
#define USE_ORIGINAL "name the original model as --tokenizer"

enum { TYPE_NORMAL = 1, TYPE_UNKNOWN, TYPE_CONTROL, TYPE_USER_DEFINED, TYPE_UNUSED, TYPE_BYTE };
enum { CONTROL_FLAGS = TOKEN_ADDED | TOKEN_SPECIAL | TOKEN_VERBATIM };

typedef struct {
    loader *load;
    tokenizer *result;
    const gguf_file *file;
    fields keys;
    const gguf_splits *splits; // NULL for SentencePiece
    gguf_marks marks;
    arena ranks; // uint32_t by id, for SentencePiece
} gguf_reader;

static bool has_trait(const gguf_reader *self, int trait) {
    return self->splits && self->splits->traits & trait;
}

static bool in_file(const gguf_reader *self, osp_error *error) {
    return FAIL_WITHIN(error, "%s", gguf_path(self->file));
}

static bool choose_kind(gguf_reader *self, osp_error *error) {
    const char *model = fields_text(&self->keys, KEY("model"), "");
    const char *name = !strcmp(model, "gemma4") ? model : fields_text(&self->keys, KEY("pre"), "");
    if (!fields_ok(&self->keys) || !strcmp(model, "llama"))
        return fields_ok(&self->keys);
    if (strcmp(model, "gpt2") != 0 && strcmp(model, "gemma4") != 0)
        return FAIL(
            error, OSP_ERROR_UNSUPPORTED,
            "its tokenizer is of the kind \"%.80s\", which Overspill does not know; " USE_ORIGINAL,
            model);
    if (!(self->splits = gguf_splits_named(*name ? name : "default")))
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "its pre-tokenizer is \"%.80s\", which Overspill does not know; " USE_ORIGINAL,
                    name);
    return fields_value(&self->keys, KEY("merges")) ||
           FAIL(error, OSP_ERROR_UNSUPPORTED, "its tokenizer has no merges; " USE_ORIGINAL);
}

// ---- Tokens

// What is not UTF-8 can be written by a model, but is never found in a text.
static bool is_findable(const vocabulary *tokens, int32_t id) {
    const size_t bytes = vocabulary_entry(tokens, id)->bytes;
    return bytes && utf8_valid_bytes(vocabulary_text(tokens, id), bytes) == bytes;
}

static void set_flags(gguf_reader *self, int32_t id, int flags) {
    vocabulary *tokens = &self->result->tokens;
    vocabulary_entry(tokens, id)->flags =
        (uint16_t)(is_findable(tokens, id) ? flags : (flags & ~TOKEN_ADDED) | TOKEN_VERBATIM);
}

static bool read_token(void *context, const gguf_item *item, osp_error *error) {
    gguf_reader *self = context;
    if (!vocabulary_set(&self->result->tokens, item->index, item->text, item->bytes, error))
        return in_file(self, error);
    set_flags(self, (int32_t)item->index, 0);
    return loader_check_memory(self->load, error);
}

static bool read_type(void *context, const gguf_item *item, osp_error *error) {
    gguf_reader *self = context;
    const double type = item->number;
    (void)error;
    if (item->index < vocabulary_size(&self->result->tokens))
        set_flags(self, (int32_t)item->index,
                  type == TYPE_CONTROL || type == TYPE_UNKNOWN ? CONTROL_FLAGS
                  : type == TYPE_USER_DEFINED                  ? TOKEN_ADDED | TOKEN_VERBATIM
                  : type == TYPE_NORMAL || type == TYPE_BYTE   ? 0
                                                               : TOKEN_SILENT);
    return true;
}

// Such a list may be absent, but not short.
static bool read_for_each_token(gguf_reader *self, const char *key, gguf_item_reader *read,
                                osp_error *error) {
    const int64_t count = gguf_list_count(self->file, key);
    const int32_t wanted = vocabulary_size(&self->result->tokens);
    return gguf_list_read(self->file, key, GGUF_NUMBERS, read, self, error) &&
           (count >= wanted || !fields_value(&self->keys, key) ||
            FAIL(error, OSP_ERROR_INPUT, "%s: %s has %" PRId64 " items for %" PRId32 " tokens",
                 gguf_path(self->file), key, count, wanted));
}

static void change_flag(gguf_reader *self, const char *text, int flag, bool on) {
    vocabulary *tokens = &self->result->tokens;
    const int32_t id = vocabulary_find(tokens, text, strlen(text));
    if (id != TOKEN_NONE)
        vocabulary_entry(tokens, id)->flags =
            (uint16_t)((vocabulary_entry(tokens, id)->flags & ~flag) | (on ? flag : 0));
}

// No key says which tokens take the white space beside them, so llama.cpp goes by the model's name.
static void set_stripping(gguf_reader *self) {
    json_object *keys = self->keys.object;
    path_text name = path_format("%s", member_text(keys, "general.name"));
    for (char *slash; (slash = strchr(name.text, '/'));)
        *slash = ' ';
    if (!strncmp(member_text(keys, KEY("pre")), "jina-v2-", strlen("jina-v2-"))) {
        change_flag(self, "<mask>", TOKEN_STRIP_LEFT, true);
    } else if (path_name_matches(name.text, "*modern-bert*")) {
        change_flag(self, "[MASK]", TOKEN_STRIP_LEFT, true);
    } else if (path_name_matches(name.text, "*phi-3*") || path_name_matches(name.text, "*phi3*")) {
        for (int32_t id = 0; id < vocabulary_size(&self->result->tokens); id++)
            vocabulary_entry(&self->result->tokens, id)->flags |= TOKEN_STRIP_RIGHT;
        change_flag(self, "<unk>", TOKEN_STRIP_RIGHT, false);
        change_flag(self, "<s>", TOKEN_STRIP_RIGHT, false);
        change_flag(self, "<|endoftext|>", TOKEN_STRIP_RIGHT, false);
    }
}

static bool read_tokens(gguf_reader *self, osp_error *error) {
    vocabulary *tokens = &self->result->tokens;
    if (gguf_list_count(self->file, GGUF_TOKENS_KEY) > VOCABULARY_LIMIT)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "%s has more than %d tokens",
                    gguf_path(self->file), VOCABULARY_LIMIT);
    if (!gguf_list_read(self->file, GGUF_TOKENS_KEY, GGUF_TEXTS, read_token, self, error) ||
        !read_for_each_token(self, KEY("token_type"), read_type, error) ||
        !vocabulary_index(tokens, 0, error) || !gguf_marks_find(self->file, &self->marks, error))
        return false;
    for (int i = 0; i < self->marks.control_count; i++)
        set_flags(self, self->marks.controls[i], CONTROL_FLAGS);
    if (self->marks.ordinary != TOKEN_NONE)
        set_flags(self, self->marks.ordinary, 0);
    set_stripping(self);
    int64_t added = 0;
    for (int32_t id = 0; id < vocabulary_size(tokens); id++)
        added += vocabulary_entry(tokens, id)->flags & TOKEN_ADDED;
    return added <= ADDED_TOKEN_LIMIT ||
           FAIL(error, OSP_ERROR_UNSUPPORTED, "%s has more than %d added tokens",
                gguf_path(self->file), ADDED_TOKEN_LIMIT);
}

// ---- Merges

// A merge is two tokens with a space between them. One that needs a token which the vocabulary
// lacks could give no id, and is left out. So is one that would make a control token of plain text.
static bool read_merge(void *context, const gguf_item *item, osp_error *error) {
    gguf_reader *self = context;
    const vocabulary *tokens = &self->result->tokens;
    const char *space = item->bytes ? memchr(item->text + 1, ' ', item->bytes - 1) : NULL;
    if (!space || item->bytes > TOKEN_LIMIT_BYTES + 1)
        return true;
    const size_t left_bytes = (size_t)(space - item->text), bytes = item->bytes - 1;
    char joined[TOKEN_LIMIT_BYTES];
    memcpy(joined, item->text, left_bytes);
    memcpy(joined + left_bytes, space + 1, bytes - left_bytes);
    const merge_rule rule = {vocabulary_find(tokens, joined, left_bytes),
                             vocabulary_find(tokens, joined + left_bytes, bytes - left_bytes),
                             vocabulary_find(tokens, joined, bytes), (uint32_t)item->index + 1};
    return rule.left == TOKEN_NONE || rule.right == TOKEN_NONE || rule.result == TOKEN_NONE ||
           vocabulary_entry(tokens, rule.result)->flags & TOKEN_SPECIAL ||
           (bpe_add_rule(&self->result->model, rule, error) &&
            loader_check_memory(self->load, error));
}

static bool read_score(void *context, const gguf_item *item, osp_error *error) {
    gguf_reader *self = context;
    (void)error;
    if (item->index < TABLE_COUNT(&self->ranks, uint32_t))
        TABLE_ITEMS(&self->ranks, uint32_t)[item->index] = rank_of_score((float)item->number);
    return true;
}

static bool merge_by_scores(gguf_reader *self, osp_error *error) {
    const vocabulary *tokens = &self->result->tokens;
    const int32_t count = vocabulary_size(tokens);
    if (!table_reset(&self->ranks, count * (int64_t)sizeof(uint32_t), error))
        return false;
    self->load->passing_table_bytes += table_resident_bytes(&self->ranks);
    uint32_t *ranks = TABLE_ITEMS(&self->ranks, uint32_t);
    for (int32_t id = 0; id < count; id++)
        ranks[id] = rank_of_score(0);
    if (!read_for_each_token(self, KEY("scores"), read_score, error))
        return false;
    // A control token that merging reaches was meant as plain text.
    for (int32_t id = 0; id < count; id++)
        if (vocabulary_entry(tokens, id)->flags & TOKEN_SPECIAL || !is_findable(tokens, id))
            ranks[id] = 0;
    return add_ranked_merges(self->load, ranks, error);
}

// ---- The two kinds

static bool build_sentencepiece(gguf_reader *self, osp_error *error) {
    tokenizer *result = self->result;
    const bool prefix = fields_flag(&self->keys, KEY("add_space_prefix"), true);
    result->model.byte_fallback = result->model.fuse_unknown = true;
    result->model.unknown = self->marks.unknown;
    result->decoding =
        (decoding_rules){.marker = SPACE_MARKER, .byte_tokens = true, .drop_leading_space = prefix};
    const component prepend = {.kind = COMPONENT_PREPEND, .text = SPACE_MARKER};
    return (!prefix || pipeline_add(&result->components, prepend, NULL, error)) &&
           pipeline_add_metaspace(&result->components, SPACE_MARKER, PREFIX_NEVER, error) &&
           merge_by_scores(self, error);
}

static bool add_splits(gguf_reader *self, osp_error *error) {
    const char *const *patterns = self->splits->patterns;
    for (int i = 0; i < SPLIT_PATTERN_LIMIT && patterns[i]; i++) {
        const bool is_last = i + 1 == SPLIT_PATTERN_LIMIT || !patterns[i + 1];
        const component split = {
            .kind = COMPONENT_SPLIT,
            .behavior = !i && has_trait(self, SPLITS_FIRST_TRAILS)      ? SPLIT_WITH_PREVIOUS
                        : is_last && has_trait(self, SPLITS_LAST_LEADS) ? SPLIT_WITH_NEXT
                                                                        : SPLIT_ISOLATED};
        if (!pipeline_add(&self->result->components, split, patterns[i], error))
            return false;
    }
    return true;
}

static bool build_pairs(gguf_reader *self, osp_error *error) {
    tokenizer *result = self->result;
    bpe_model *model = &result->model;
    model->byte_fallback = has_trait(self, SPLITS_CHARACTERS);
    model->byte_level = !model->byte_fallback;
    model->whole_words = has_trait(self, SPLITS_WHOLE_WORDS);
    model->whole_line_breaks = has_trait(self, SPLITS_GEMMA);
    model->first_rule_wins = model->unknown_separates = true;
    const bool prefix =
        !strcmp(fields_text(&self->keys, KEY("metaspace.prepend_scheme"), ""), "first");
    result->decoding = model->byte_level ? (decoding_rules){.byte_level = true}
                                         : (decoding_rules){.marker = SPACE_MARKER,
                                                            .byte_tokens = true,
                                                            .drop_leading_space = prefix};
    return (model->byte_level ||
            pipeline_add_metaspace(&result->components, SPACE_MARKER,
                                   prefix ? PREFIX_FIRST : PREFIX_NEVER, error)) &&
           add_splits(self, error) &&
           gguf_list_read(self->file, KEY("merges"), GGUF_TEXTS, read_merge, self, error);
}

// ---- The whole

static void name_token(gguf_reader *self, const char *name, int32_t id) {
    if (id != TOKEN_NONE && is_findable(&self->result->tokens, id))
        BUFFER_PUSH(&self->result->named, named_token,
                    {name, vocabulary_text(&self->result->tokens, id)});
}

static bool read_settings(gguf_reader *self, osp_error *error) {
    tokenizer *result = self->result;
    name_token(self, "bos_token", result->facts.bos = self->marks.bos);
    name_token(self, "eos_token", result->facts.eos = self->marks.eos);
    name_token(self, "unk_token", self->marks.unknown);
    name_token(self, "sep_token", gguf_stated_id(self->file, "seperator")); // so GGUF spells it
    name_token(self, "pad_token", gguf_stated_id(self->file, "padding"));
    name_token(self, "mask_token", gguf_stated_id(self->file, "mask"));
    result->added_raw.as_llama_cpp = true;
    result->facts.guesses_splits = self->splits && !has_trait(self, SPLITS_GEMMA) &&
                                   !*fields_text(&self->keys, KEY("pre"), "");
    self->load->adds_bos = has_trait(self, SPLITS_GEMMA) ||
                           fields_flag(&self->keys, KEY("add_bos_token"),
                                       !self->splits || has_trait(self, SPLITS_ADD_BOS));
    self->load->adds_eos = fields_flag(&self->keys, KEY("add_eos_token"), false);
    return (fields_ok(&self->keys) || in_file(self, error)) && buffer_check(&result->named, error);
}

bool gguf_has_tokenizer(const gguf_file *file) {
    const char *model = member_text(gguf_metadata(file), KEY("model"));
    return gguf_list_count(file, GGUF_TOKENS_KEY) && strcmp(model, "none") != 0 &&
           strcmp(model, "no_vocab") != 0;
}

bool read_gguf(loader *load, osp_error *error) {
    gguf_reader self = {.load = load,
                        .result = load->result,
                        .file = load->gguf,
                        .keys = fields_begin(gguf_metadata(load->gguf), error)};
    const bool ok = (choose_kind(&self, error) || in_file(&self, error)) &&
                    read_tokens(&self, error) &&
                    (self.splits ? build_pairs : build_sentencepiece)(&self, error) &&
                    read_settings(&self, error);
    arena_unmap(&self.ranks);
    return ok;
}
