// Turns the components that a tokenizer.json describes into ours, and refuses the rest by name.
#include "text/tokenizer/characters.h"
#include "text/tokenizer/loader.h"

#include <string.h>

enum { EXPRESSION_LIMIT_BYTES = 4096 };

typedef bool component_builder(loader *self, json_object *step, osp_error *error);

static bool is_type(json_object *step, const char *type) {
    return !strcmp(member_text(step, "type"), type);
}

static bool refuse(const char *section, json_object *step, osp_error *error) {
    if (!*member_text(step, "type"))
        return FAIL(error, OSP_ERROR_INPUT, "a %s lacks its \"type\"", section);
    return FAIL(error, OSP_ERROR_UNSUPPORTED, "the %s \"%s\" is not supported", section,
                member_text(step, "type"));
}

// Calls `build` for a step, which may be null, or for each that a Sequence lists under `list_key`.
static bool build_each(loader *self, json_object *step, const char *list_key,
                       component_builder *build, osp_error *error) {
    if (!is_type(step, "Sequence"))
        return !step || build(self, step, error);
    json_object *list = member(step, list_key);
    for (size_t i = 0; i < array_length(list); i++)
        if (!build_each(self, json_object_array_get_idx(list, i), list_key, build, error))
            return false;
    return true;
}

static bool keep_member(loader *self, json_object *step, const char *key, const char **kept,
                        osp_error *error) {
    const char *text = member_text(step, key);
    if (!json_object_is_type(member(step, key), json_type_string))
        return FAIL(error, OSP_ERROR_INPUT, "a component lacks its \"%s\"", key);
    return vocabulary_keep(&self->result->tokens, text, strlen(text), kept, error);
}

// Adds a component that seeks the step's "pattern".
static bool add_seeking(loader *self, json_object *step, component added, osp_error *error) {
    json_object *sought = member(step, "pattern");
    const char *expression = member_text(sought, "Regex");
    if (strlen(expression) > EXPRESSION_LIMIT_BYTES)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "a regular expression is longer than %d bytes",
                    EXPRESSION_LIMIT_BYTES);
    if (*expression)
        return pipeline_add(&self->result->components, added, expression, error);
    added.sought.literal_bytes = strlen(member_text(sought, "String"));
    if (!added.sought.literal_bytes)
        return FAIL(error, OSP_ERROR_INPUT, "a component lacks its \"pattern\"");
    return keep_member(self, sought, "String", &added.sought.literal, error) &&
           pipeline_add(&self->result->components, added, NULL, error);
}

// ---- Normalizers

static bool build_normalizer(loader *self, json_object *step, osp_error *error) {
    pipeline *components = &self->result->components;
    component added = {.kind = COMPONENT_UNICODE,
                       .compose = is_type(step, "NFC") || is_type(step, "NFKC"),
                       .compatible = is_type(step, "NFKC") || is_type(step, "NFKD")};
    if (added.compose || added.compatible || is_type(step, "NFD"))
        return pipeline_add(components, added, NULL, error);
    if (is_type(step, "Prepend")) {
        added.kind = COMPONENT_PREPEND;
        return keep_member(self, step, "prepend", &added.text, error) &&
               pipeline_add(components, added, NULL, error);
    }
    if (is_type(step, "Replace")) {
        added.kind = COMPONENT_REPLACE;
        return keep_member(self, step, "content", &added.text, error) &&
               add_seeking(self, step, added, error);
    }
    return refuse("normalizer", step, error);
}

// ---- Pre-tokenizers

static bool read_behavior(json_object *step, split_behavior *result, osp_error *error) {
    static const char *const behaviors[] = {
        [SPLIT_ISOLATED] = "Isolated",
        [SPLIT_REMOVED] = "Removed",
        [SPLIT_WITH_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_WITH_NEXT] = "MergedWithNext",
        [SPLIT_CONTIGUOUS] = "Contiguous",
    };
    const char *behavior = member_text(step, "behavior");
    for (*result = 0; (int)*result < COUNT_OF(behaviors); ++*result)
        if (!strcmp(behavior, behaviors[*result]))
            return true;
    return FAIL(error, OSP_ERROR_UNSUPPORTED, "the %s behavior \"%s\" is not supported",
                member_text(step, "type"), behavior);
}

static bool build_split(loader *self, json_object *step, osp_error *error) {
    component added = {.kind = COMPONENT_SPLIT, .invert = member_flag(step, "invert", false)};
    return read_behavior(step, &added.behavior, error) && add_seeking(self, step, added, error);
}

// ASCII's symbols count as punctuation too.
static bool build_punctuation(loader *self, json_object *step, osp_error *error) {
    component added = {.kind = COMPONENT_SPLIT, .behavior = SPLIT_ISOLATED};
    return (!member(step, "behavior") || read_behavior(step, &added.behavior, error)) &&
           pipeline_add(&self->result->components, added, "[\\p{P}$+<=>^`|~]", error);
}

// Older files have add_prefix_space in place of prepend_scheme.
static prefix_scheme scheme_of(json_object *metaspace) {
    const char *scheme = member_text(metaspace, "prepend_scheme");
    if (!strcmp(scheme, "never") || !member_flag(metaspace, "add_prefix_space", true))
        return PREFIX_NEVER;
    return strcmp(scheme, "first") ? PREFIX_ALWAYS : PREFIX_FIRST;
}

static bool keep_marker(loader *self, json_object *step, const char *key, const char **marker,
                        osp_error *error) {
    return keep_member(self, step, key, marker, error) &&
           (**marker || FAIL(error, OSP_ERROR_INPUT, "a component's \"%s\" is empty", key));
}

static bool build_metaspace(loader *self, json_object *step, osp_error *error) {
    pipeline *components = &self->result->components;
    const char *marker;
    if (!keep_marker(self, step, "replacement", &marker, error))
        return false;
    component split = {.kind = COMPONENT_SPLIT,
                       .sought = {NULL, marker, strlen(marker)},
                       .behavior = SPLIT_WITH_NEXT};
    return pipeline_add_metaspace(components, marker, scheme_of(step), error) &&
           (!member_flag(step, "split", true) || pipeline_add(components, split, NULL, error));
}

static bool build_byte_level(loader *self, json_object *step, osp_error *error) {
    bool prefix_space = member_flag(step, "add_prefix_space", true);
    if (settings_family_is(self, "GPT2Tokenizer"))
        prefix_space = member_flag(self->settings, "add_prefix_space", prefix_space);
    self->result->model.byte_level = true;
    self->result->model.byte_fallback = false; // every character is a byte already
    return pipeline_add_byte_level(&self->result->components, prefix_space,
                                   member_flag(step, "use_regex", true), error);
}

static bool build_pre_tokenizer(loader *self, json_object *step, osp_error *error) {
    if (self->result->model.byte_level)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "the pre-tokenizer \"%s\" is not supported after ByteLevel",
                    member_text(step, "type"));
    if (is_type(step, "ByteLevel"))
        return build_byte_level(self, step, error);
    if (is_type(step, "Split"))
        return build_split(self, step, error);
    if (is_type(step, "Metaspace"))
        return build_metaspace(self, step, error);
    if (is_type(step, "Punctuation"))
        return build_punctuation(self, step, error);
    if (is_type(step, "Digits"))
        return pipeline_add(&self->result->components, (component){.kind = COMPONENT_SPLIT},
                            member_flag(step, "individual_digits", false) ? "\\p{N}" : "\\p{N}+",
                            error);
    return refuse("pre-tokenizer", step, error);
}

// ---- Post-processors

static bool push_ids(json_object *list, buffer *ids, osp_error *error) {
    if (!array_length(list))
        return FAIL(error, OSP_ERROR_INPUT, "the post-processor names a token without its ids");
    for (size_t i = 0; i < array_length(list); i++)
        BUFFER_PUSH(ids, int32_t, json_object_get_int(json_object_array_get_idx(list, i)));
    return BUFFER_COUNT(ids, int32_t) <= SURROUNDING_ID_LIMIT ||
           FAIL(error, OSP_ERROR_UNSUPPORTED, "the post-processor adds more than %d tokens",
                SURROUNDING_ID_LIMIT);
}

static bool build_post_processor(loader *self, json_object *step, osp_error *error) {
    if (is_type(step, "ByteLevel"))
        return true; // it only trims offsets
    if (!is_type(step, "TemplateProcessing"))
        return refuse("post-processor", step, error);
    tokenizer *result = self->result;
    if (result->before.size || result->after.size)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "a second TemplateProcessing is not supported");
    json_object *items = member(step, "single");
    int text_count = 0;
    for (size_t i = 0; i < array_length(items); i++) {
        json_object *special = member(json_object_array_get_idx(items, i), "SpecialToken");
        json_object *token = member(member(step, "special_tokens"), member_text(special, "id"));
        if (!special)
            text_count++;
        else if (!push_ids(member(token, "ids"), text_count ? &result->after : &result->before,
                           error))
            return false;
    }
    return text_count == 1 ||
           FAIL(error, OSP_ERROR_UNSUPPORTED, "the post-processor does not hold the text once");
}

// ---- Decoders

static bool build_decoder(loader *self, json_object *step, osp_error *error) {
    decoding_rules *rules = &self->result->decoding;
    bool first = !rules->marker && !rules->byte_tokens && !self->decoder_fuses;
    if (first && is_type(step, "ByteLevel"))
        return rules->byte_level = self->decoder_fuses = true;
    if (first && is_type(step, "Metaspace")) {
        rules->drop_leading_markers = scheme_of(step) != PREFIX_NEVER;
        return keep_marker(self, step, "replacement", &rules->marker, error);
    }
    json_object *sought = member(step, "pattern");
    if (first && is_type(step, "Replace") && member(sought, "String") &&
        !strcmp(member_text(step, "content"), " "))
        return keep_marker(self, sought, "String", &rules->marker, error);
    if (!self->decoder_fuses && is_type(step, "ByteFallback"))
        return rules->byte_tokens = true;
    if (is_type(step, "Fuse"))
        return self->decoder_fuses = true;
    int64_t start = json_object_get_int(member(step, "start"));
    if (self->decoder_fuses && is_type(step, "Strip") &&
        !strcmp(member_text(step, "content"), " ") && start + rules->drop_leading_space <= 1 &&
        !json_object_get_int(member(step, "stop"))) {
        rules->drop_leading_space |= start == 1;
        return true;
    }
    return FAIL(error, OSP_ERROR_UNSUPPORTED,
                "the decoder \"%s\" is not supported, or not with these settings or in this place",
                member_text(step, "type"));
}

// ---- All together

// Where a Llama tokenizer's settings state add_prefix_space, transformers sets the file's
// components aside for these.
static bool apply_llama_settings(loader *self, osp_error *error) {
    tokenizer *result = self->result;
    if (!settings_family_is(self, "LlamaTokenizer") || result->model.byte_level ||
        !member(self->settings, "add_prefix_space"))
        return true;
    bool prefix = member_flag(self->settings, "add_prefix_space", true);
    prefix_scheme scheme = !prefix                                        ? PREFIX_NEVER
                           : member_flag(self->settings, "legacy", false) ? PREFIX_ALWAYS
                                                                          : PREFIX_FIRST;
    result->decoding =
        (decoding_rules){.marker = SPACE_MARKER, .byte_tokens = true, .drop_leading_space = prefix};
    pipeline_truncate(&result->components, 1);
    return pipeline_add(&result->components, (component){.kind = COMPONENT_ADDED_NORMALIZED}, NULL,
                        error) &&
           pipeline_add_metaspace(&result->components, SPACE_MARKER, scheme, error);
}

bool components_build(loader *self, osp_error *error) {
    json_object *file = self->sections;
    self->result->decoding.join_with_spaces = !member(file, "decoder");
    return build_each(self, member(file, "normalizer"), "normalizers", build_normalizer, error) &&
           pipeline_add(&self->result->components, (component){.kind = COMPONENT_ADDED_NORMALIZED},
                        NULL, error) &&
           build_each(self, member(file, "pre_tokenizer"), "pretokenizers", build_pre_tokenizer,
                      error) &&
           build_each(self, member(file, "post_processor"), "processors", build_post_processor,
                      error) &&
           build_each(self, member(file, "decoder"), "decoders", build_decoder, error) &&
           apply_llama_settings(self, error);
}
