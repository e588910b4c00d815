// Turns a folder or a hub name into a folder, through the cache that huggingface_hub also uses.
#pragma once

#include "base/path.h"

typedef enum {
    HUB_WITHOUT_WEIGHTS, // the config, the tokenizer's files, and any adapter beside them
    HUB_WITH_WEIGHTS,
    HUB_ADAPTER, // a PEFT adapter's config and weights, and its tokenizer's files
} hub_need;

// `model` is a folder, which is returned as it is, or [OWNER/]NAME[@REVISION].
bool hub_resolve(const char *model, hub_need need, const osp_observer *observer, path_text *folder,
                 osp_error *error);
// Adds the weights to the folder that `model` was resolved to, whatever its revision stands for
// now.
bool hub_add_weights(const char *model, const osp_observer *observer, const path_text *folder,
                     osp_error *error);
