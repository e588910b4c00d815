// Turns a folder or a hub name into a folder or a GGUF file, through the cache that huggingface_hub
// also uses.
#pragma once

#include "base/path.h"

typedef enum {
    HUB_WITHOUT_WEIGHTS, // the config, the tokenizer's files, and any adapter beside them
    HUB_WITH_WEIGHTS,
    HUB_ADAPTER, // a PEFT adapter's config and weights, and its tokenizer's files
    HUB_TOKENIZER,
} hub_need;

// `model` is a folder, a GGUF file, FOLDER:TAG or [OWNER/]NAME[@REVISION][:TAG]. A folder or a
// repository stands for its GGUF model if a tag is given, or if it has no other. Where no weights
// are needed, *found may then be a mere header.
bool hub_resolve(const char *model, hub_need need, const osp_observer *observer, path_text *found,
                 osp_error *error);
// Adds the weights to what `model` was resolved to, whatever its revision stands for now. A header
// gives way to its file.
bool hub_add_weights(const char *model, const osp_observer *observer, path_text *found,
                     osp_error *error);

// The folder of FOLDER or FOLDER:TAG; empty if there is none.
path_text hub_local_folder(const char *model);

typedef struct {
    path_text repository, revision, tag;
} hub_name;

// Whether it has the form [OWNER/]NAME.
bool hub_is_name(const char *name);
hub_name hub_name_parse(const char *model);
// The hub name `model` with the commit that it was `found` at as its revision. Empty if it names
// something on this machine.
path_text hub_pinned_name(const char *model, const char *found);
