// The steps of loading, which load.c puts in order.
#pragma once

#include "loading/loaded_model.h"

// For notices about the model, which a draft does not give.
static inline const osp_observer *loaded_listener(const loaded_model *self) {
    return self->asked.is_draft ? NULL : &self->runtime->observer;
}

// ---- loaded_model.c

// Makes way for another model. This one lives on, since the caller may hold its parameters' names.
const model *loaded_set_model_aside(loaded_model *self, osp_error *error);
// Sets a key of `section`, which is the config or a part of it, and opens the model again. Its
// parameters keep their sources, and must have nothing else yet. Takes over `value`.
bool loaded_reshape(loaded_model *self, json_object *section, const char *key, json_object *value,
                    osp_error *error);
// Gives the head a weight of its own, whose source is at first the embedding's.
bool loaded_untie(loaded_model *self, osp_error *error);
// Takes the model to another size of vocabulary, in the same way.
bool loaded_set_vocabulary(loaded_model *self, int64_t tokens, osp_error *error);

// ---- base.c

// Once the source is located: finds the adapter and the checkpoints, and makes the model beneath
// them the source.
bool loaded_find_base(loaded_model *self, osp_error *error);

// ---- checkpoints.c

// Those of the whole model, which lie under any adapter, or those of the adapter.
bool loaded_bind_checkpoints(loaded_model *self, bool of_adapter, settings_purpose purpose,
                             osp_error *error);

// ---- binding.c

bool loaded_bind_weights(loaded_model *self, osp_error *error);

// ---- ngram_hashes.c

bool loaded_read_ngram_hashes(loaded_model *self, weight_files from, osp_error *error);
bool loaded_check_ngram_heads(const loaded_model *self, const ngram_hash *hash, osp_error *error);

// ---- gguf/binding.c

// Sets the source's config, layout and original.
bool loaded_read_gguf_config(model_source *source, osp_error *error);
bool loaded_bind_gguf(loaded_model *self, osp_error *error);

// ---- adapter.c

// One beside the model, whose base may then become the model.
bool loaded_find_adapter_beside(loaded_model *self, osp_error *error);
bool loaded_bind_adapter(loaded_model *self, osp_error *error);

// ---- rearranged.c

// Finds a parameter in an adapter's file. One that is_rearranged has its value once all are sorted.
bool loaded_bind_held(loaded_model *self, weight_files from, const char *name, parameter *target,
                      osp_error *error);
bool loaded_sort_held(loaded_model *self, osp_error *error);

// ---- text.c and end_tokens.c

bool loaded_find_given_tokenizer(loaded_model *self, osp_error *error);
// Finds out whether the adapter brings a tokenizer or a chat template.
bool loaded_find_text(loaded_model *self, osp_error *error);
const char *loaded_tokenizer_folder(const loaded_model *self);
const char *loaded_template_folder(const loaded_model *self);
bool loaded_open_tokenizer(loaded_model *self, osp_error *error);
bool loaded_read_generation_config(loaded_model *self, osp_error *error);

// ---- fingerprint.c

// All ranks call this together.
bool loaded_check_same_model(const loaded_model *self, osp_error *error);
