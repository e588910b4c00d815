// LoRA adapters as PEFT describes and names them. An adapted projection computes
// y = x W' + scale * dropout(x) A' B', with A [rank, inputs] and B [outputs, rank] whichever way W
// is stored. A fresh A is uniform in +-1 / sqrt(inputs), and a fresh B is zero.
#pragma once

#include "base/buffer.h"

#define ADAPTER_CONFIG_FILE "adapter_config.json"
#define ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"

enum { ADAPTER_NAME_BYTES = 160, ADAPTER_RANK_LIMIT = 4096 };

// Modules, by the ends of their names or by a regular expression for the whole name.
typedef struct {
    buffer text;   // the names, each with its NUL; or the expression
    void *pattern; // the compiled expression, or NULL
    int fault;     // PCRE2's error code, once a search has been given up
} module_set;

typedef struct {
    int rank;
    double alpha, dropout;
    bool rank_stabilized;
    bool all_linear; // every projection is a target
    module_set targets, exclusions;
} adapter_config;

// `targets` is "all-linear", names between commas, or a regular expression; no names at all mean
// PEFT's choice for the family. The caller fills in the numbers. Neither of these two needs
// adapter_config_free after a failure.
bool adapter_config_new(adapter_config *self, const char *targets, const char *family,
                        osp_error *error);
// Reads `folder`/adapter_config.json, and refuses by name what is more than plain LoRA.
bool adapter_config_read(adapter_config *self, const char *folder, const char *family,
                         osp_error *error);
void adapter_config_free(adapter_config *self);

// Appends the text of adapter_config.json. `transposed` is for weights stored as GPT-2's are.
bool adapter_config_format(const adapter_config *self, const char *base_model, bool transposed,
                           buffer *text, osp_error *error);

double adapter_scale(const adapter_config *self);

// Whether the module of a weight such as "model.layers.0.mlp.up_proj.weight" is a target.
// `is_projection` is false for embeddings, norms and the head, which "all-linear" leaves alone.
bool adapter_targets(adapter_config *self, const char *weight_name, bool is_projection);
// Fails if any of those answers could not be found.
bool adapter_check_targets(const adapter_config *self, osp_error *error);

// The name in PEFT's file of that weight's factor 'A' or 'B'.
void adapter_tensor_name(char name[ADAPTER_NAME_BYTES], const char *weight_name, char factor);
