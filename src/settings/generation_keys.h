// The keys of a model's generation defaults: where they are found, and which are not applied.
#pragma once

#include "base/json.h"

typedef struct {
    const char *name;         // of the file, for messages
    json_object *object;      // may be NULL
    json_object *text_config; // of a multimodal config.json: it has the keys that `object` lacks
    const char *set_aside;    // keys that read as absent, between commas or spaces
    osp_error *error;
    json_object *given; // the keys of --generation-config, which come first; may be NULL
} generation_keys;

// NULL for a key that is absent, null, an empty list or set aside.
json_object *generation_keys_get(const generation_keys *self, const char *key);

// Refuses all keys by which transformers would choose other tokens than we do. `top_k` is the one
// that it would use; beside penalty_alpha it turns greedy decoding into a search.
bool generation_keys_check(const generation_keys *self, bool samples, double top_k);

// The file's name, or the flag's if that has the key.
const char *generation_keys_source(const generation_keys *self, const char *key);
// Refuses a given key that transformers does not know.
bool generation_keys_check_given(const generation_keys *self);
// One notice for those that transformers does not know.
void generation_keys_name_unknown(const generation_keys *self, const osp_observer *observer);
