// A model folder's chat template, and what goes with it.
#pragma once

#include "text/jinja/jinja.h"
#include "text/tokenizer.h"

typedef struct {
    const char *file;       // that holds it; NULL if the folder has no such template
    jinja_template *parsed; // NULL if it could not be parsed,
    osp_error fault;        // for this reason
} chat_variant;

typedef struct {
    chat_variant usual, with_tools; // "default" and "tool_use", where a folder names its templates
    json_object *constants;         // bos_token and its like
    buffer stop_ids;                // int32_t: every token that ends generation
    bool leaves_opening;            // the tokenizer's BOS comes first, whether it is written or not
    int64_t memory_bytes;           // an upper bound on what loading took, and so on what is held
} chat_template;

// Looks in chat_template.jinja, then chat_template.json, then tokenizer_config.json; or in the
// metadata, if `folder` is a GGUF file. Zero `self` first, and free it whatever the outcome.
bool chat_template_load(chat_template *self, const char *folder, const tokenizer *words,
                        osp_error *error);
void chat_template_free(chat_template *self);

// The variant for a conversation; its `parsed` is set.
const chat_variant *chat_template_choose(const chat_template *self, bool has_tools,
                                         osp_error *error);
bool chat_template_stops_at(const chat_template *self, int32_t id);
