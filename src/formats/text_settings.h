// What a folder holds of a tokenizer and a chat template, found without loading either.
#pragma once

#include "base/json.h"

typedef struct {
    bool has_vocabulary, has_template_file;
    json_object *chat_template, *bos_token, *eos_token; // of tokenizer_config.json; or NULL
} text_settings;

// Free them even after a failure.
bool text_settings_read(text_settings *self, const char *folder, osp_error *error);
void text_settings_free(text_settings *self);
// The template "default" or "tool_use" in tokenizer_config.json; or NULL.
const char *text_settings_template(const text_settings *self, const char *name);

// Whether one of model_companions is a chat template's own file.
bool is_template_file(const char *name);
// Whether the two folders have the same tokenizer files, byte for byte.
bool tokenizer_files_are_same(const char *folder, const char *other);
