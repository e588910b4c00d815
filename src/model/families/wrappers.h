// A multimodal model wraps a text model, which its config describes under text_config, together
// with towers for images and sound. Only the text model runs.
#pragma once

#include <stdbool.h>

typedef struct wrapper {
    const char *model_type, *text_type;
    bool names_text_type; // transformers obeys text_config's model_type, so it must be text_type
    bool tied;            // the default of tie_word_embeddings, unless it loads as text
    bool loads_as_text;   // AutoModelForCausalLM gives the text model alone
} wrapper;

// NULL for a model_type that is no wrapper.
const wrapper *wrapper_find(const char *model_type);
// The end of a tensor's name, from the tower that it lies in; NULL if it lies in none.
const char *wrapper_tower_path(const char *tensor_name);
