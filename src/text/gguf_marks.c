#include "text/gguf_marks.h"

#include "base/sizes.h"

#include <assert.h>

typedef enum {
    ENDS,
    // Around code that is to be filled in. Each is sought only if the file states no id for it.
    FILL_PREFIX,
    FILL_SUFFIX,
    FILL_MIDDLE,
    FILL_PAD, // this and the next two also end a text
    FILL_REPOSITORY,
    FILL_SEPARATOR,
    ROLES,
    GEMMA_CONTROL, // the converter makes Gemma 4's own visible, for llama.cpp's parser of replies
    NO_ROLE,
} token_role;

// Their keys, and the older ones.
static const char *const role_keys[ROLES][2] = {
    [FILL_PREFIX] = {"fim_pre", "prefix"}, [FILL_SUFFIX] = {"fim_suf", "suffix"},
    [FILL_MIDDLE] = {"fim_mid", "middle"}, [FILL_PAD] = {"fim_pad"},
    [FILL_REPOSITORY] = {"fim_rep"},       [FILL_SEPARATOR] = {"fim_sep"},
};

// clang-format off
static const struct {
    const char *text;
    token_role role;
} spellings[] = {
    {"<|endoftext|>", ENDS}, {"<|end_of_text|>", ENDS}, {"</s>", ENDS}, {"<eos>", ENDS},
    {"[EOS]", ENDS}, {"<｜end▁of▁sentence｜>", ENDS}, {"<|im_end|>", ENDS}, {"<|ifm|im_end|>", ENDS},
    {"<|eot_id|>", ENDS}, {"<|eom_id|>", ENDS}, {"<|eot|>", ENDS}, {"<EOT>", ENDS}, {"_<EOT>", ENDS},
    {"[EOT]", ENDS}, {"<end_of_turn>", ENDS}, {"<end_of_utterance>", ENDS}, {"<turn|>", ENDS},
    {"<|tool_response>", ENDS}, {"<|end|>", ENDS}, {"<|return|>", ENDS}, {"<|call|>", ENDS},
    {"<|calls|>", ENDS}, {"<|flush|>", ENDS}, {"[e~[", ENDS},
    {"<|fim_prefix|>", FILL_PREFIX}, {"<fim-prefix>", FILL_PREFIX}, {"<fim_prefix>", FILL_PREFIX},
    {"<｜fim▁begin｜>", FILL_PREFIX}, {"<PRE>", FILL_PREFIX}, {"▁<PRE>", FILL_PREFIX},
    {"<|code_prefix|>", FILL_PREFIX}, {"<|prefix|>", FILL_PREFIX},
    {"<|fim_suffix|>", FILL_SUFFIX}, {"<fim-suffix>", FILL_SUFFIX}, {"<fim_suffix>", FILL_SUFFIX},
    {"<｜fim▁hole｜>", FILL_SUFFIX}, {"<SUF>", FILL_SUFFIX}, {"▁<SUF>", FILL_SUFFIX},
    {"<|code_suffix|>", FILL_SUFFIX}, {"<|suffix|>", FILL_SUFFIX},
    {"<|fim_middle|>", FILL_MIDDLE}, {"<fim-middle>", FILL_MIDDLE}, {"<fim_middle>", FILL_MIDDLE},
    {"<｜fim▁end｜>", FILL_MIDDLE}, {"<MID>", FILL_MIDDLE}, {"▁<MID>", FILL_MIDDLE},
    {"<|code_middle|>", FILL_MIDDLE}, {"<|middle|>", FILL_MIDDLE},
    {"<|fim_pad|>", FILL_PAD}, {"<fim-pad>", FILL_PAD}, {"<fim_pad>", FILL_PAD}, {"<PAD>", FILL_PAD},
    {"[PAD]", FILL_PAD},
    {"<|fim_repo|>", FILL_REPOSITORY}, {"<|repo_name|>", FILL_REPOSITORY},
    {"<fim-repo>", FILL_REPOSITORY}, {"<REPO>", FILL_REPOSITORY}, {"<reponame>", FILL_REPOSITORY},
    {"<|file_sep|>", FILL_SEPARATOR},
    {"<|channel>", GEMMA_CONTROL}, {"<channel|>", GEMMA_CONTROL}, {"<|tool_call>", GEMMA_CONTROL},
    {"<tool_call|>", GEMMA_CONTROL}, {"<tool_response|>", GEMMA_CONTROL}, {"<|\"|>", GEMMA_CONTROL},
    {"<|channel|>", NO_ROLE}, {"<|message|>", NO_ROLE}, {"<|start|>", NO_ROLE},
    {"<|constrain|>", NO_ROLE},
};
// clang-format on

enum { SPELLINGS = COUNT_OF(spellings) };

static bool note_spelling(void *ids, const gguf_item *token, osp_error *error) {
    (void)error;
    if (token->bytes < 4 || !strchr(">][", token->text[token->bytes - 1]))
        return true;
    for (int i = 0; i < SPELLINGS; i++)
        if (strlen(spellings[i].text) == token->bytes &&
            !memcmp(spellings[i].text, token->text, token->bytes))
            ((int32_t *)ids)[i] = (int32_t)token->index;
    return true;
}

static int32_t id_of(const int32_t ids[SPELLINGS], const char *text) {
    int i = 0;
    while (i < SPELLINGS - 1 && strcmp(spellings[i].text, text) != 0)
        i++;
    assert(!strcmp(spellings[i].text, text));
    return ids[i];
}

static bool has(const int32_t ids[SPELLINGS], const char *text) {
    return id_of(ids, text) != TOKEN_NONE;
}

int32_t gguf_stated_id(const gguf_file *file, const char *role) {
    char key[64];
    snprintf(key, sizeof key, "tokenizer.ggml.%s_token_id", role);
    json_object *value = json_object_object_get(gguf_metadata(file), key);
    const int64_t count = gguf_list_count(file, GGUF_TOKENS_KEY);
    const int64_t id =
        json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : -1;
    return id >= 0 && id < (count ? count : INT32_MAX) ? (int32_t)id : TOKEN_NONE;
}

static bool model_is(const gguf_file *file, const char *name) {
    json_object *model = json_object_object_get(gguf_metadata(file), "tokenizer.ggml.model");
    return model && !strcmp(json_object_get_string(model), name);
}

// SentencePiece has its usual ids.
static int32_t stated_or_usual(const gguf_file *file, const char *role, int32_t usual) {
    const int32_t id = gguf_stated_id(file, role);
    return id == TOKEN_NONE && model_is(file, "llama") &&
                   usual < gguf_list_count(file, GGUF_TOKENS_KEY)
               ? usual
               : id;
}

static void add_end(gguf_marks *marks, int32_t id, int32_t spared) {
    for (int i = 0; i < marks->end_count; i++)
        if (marks->ends[i] == id)
            return;
    if (id != TOKEN_NONE && id != spared && id != marks->ordinary &&
        marks->end_count < EOS_ID_LIMIT)
        marks->ends[marks->end_count++] = id;
}

bool gguf_marks_find(const gguf_file *file, gguf_marks *marks, osp_error *error) {
    int32_t ids[SPELLINGS], by_role[ROLES];
    for (int i = 0; i < SPELLINGS; i++)
        ids[i] = TOKEN_NONE;
    if (!gguf_list_read(file, GGUF_TOKENS_KEY, GGUF_TEXTS, note_spelling, ids, error))
        return false;
    *marks =
        (gguf_marks){.bos = stated_or_usual(file, "bos", 1),
                     .eos = stated_or_usual(file, "eos", 2),
                     .unknown = stated_or_usual(file, "unknown", 0),
                     // In Gemma 4 it is only HTML.
                     .ordinary = has(ids, "<|tool_response>") ? id_of(ids, "</s>") : TOKEN_NONE};
    // In gpt-oss's format it closes one message of several in a reply.
    const bool has_channels = (has(ids, "<|return|>") || has(ids, "<|flush|>")) &&
                              (has(ids, "<|call|>") || has(ids, "<|calls|>"));
    const int32_t spared = has_channels ? id_of(ids, "<|end|>") : TOKEN_NONE;
    add_end(marks, marks->eos, spared);
    add_end(marks, gguf_stated_id(file, "eot"), spared);
    add_end(marks, gguf_stated_id(file, "eom"), spared);
    for (token_role role = FILL_PREFIX; role < ROLES; role++) {
        by_role[role] = gguf_stated_id(file, role_keys[role][0]);
        if (by_role[role] == TOKEN_NONE && role_keys[role][1])
            by_role[role] = gguf_stated_id(file, role_keys[role][1]);
    }
    for (int i = 0; i < SPELLINGS; i++) {
        const token_role role = spellings[i].role;
        const bool fills = role > ENDS && role < ROLES;
        if (ids[i] == TOKEN_NONE || (fills && by_role[role] != TOKEN_NONE) ||
            (role == GEMMA_CONTROL && !model_is(file, "gemma4")))
            continue;
        marks->controls[marks->control_count++] = ids[i];
        if (fills)
            by_role[role] = ids[i];
        if (role == ENDS)
            add_end(marks, ids[i], spared);
    }
    for (token_role role = FILL_PAD; role < ROLES; role++)
        add_end(marks, by_role[role], spared);
    return true;
}
