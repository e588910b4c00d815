// The files of a Hugging Face model folder.
#pragma once

#include "base/json.h"
#include "base/model_file.h"

// Reads config.json. A folder of another kind, such as an adapter's, is refused with the remedy.
bool model_folder_read_config(const char *folder, json_object **config, osp_error *error);

// The tokenizer, template, generation and processor files that travel with a model. NULL ends it.
extern const char *const model_companions[];
// Whether one of them stays the model's when another tokenizer is used.
bool is_models_own_file(const char *name);
bool is_vocabulary_file(const char *name);

#define MODEL_WEIGHTS_FILE "model.safetensors"
#define MODEL_INDEX_FILE "model.safetensors.index.json"

// The files that hold a model's weights or list its shards, the best first. NULL ends it.
extern const char *const model_weight_names[];
// The file that a config's transformers_weights puts in their place; or NULL. The config owns it.
bool model_named_weights(json_object *config, const char **name, osp_error *error);
// Appends the names of the shards that an index lists, each once and ended by a NUL.
bool model_index_shards(const char *path, buffer *names, osp_error *error);

// Whether the folder has weights other than GGUF's, or an adapter.
bool model_folder_has_other(const char *folder, bool or_tokenizer);

// These explain why no usable model was found: they fail on an ONNX file, an adapter and the like.
bool model_refuse_foreign_file(const char *path, osp_error *error);
bool model_refuse_foreign(const buffer *names, osp_error *error); // each ended by a NUL
// Also fails on weights that lack their index or their usual name.
bool model_folder_refuse_stray_weights(const char *folder, osp_error *error);
