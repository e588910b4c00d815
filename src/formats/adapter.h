// LoRA adapters as PEFT describes and names them. An adapted projection computes
// y = x W' + scale * dropout(x) A' B', with A [rank, inputs] and B [outputs, rank] whichever way W
// is stored. A fresh A is uniform in +-1 / sqrt(inputs), and a fresh B is zero.
#pragma once

#include "base/buffer.h"
#include "base/path.h"

#define ADAPTER_CONFIG_FILE "adapter_config.json"
#define ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"
#define ADAPTER_PICKLE_FILE "adapter_model.bin"

enum { ADAPTER_NAME_BYTES = 160, ADAPTER_RANK_LIMIT = 4096 };

// Modules, by the ends of their names or by a regular expression for the whole name.
typedef struct {
    buffer text;   // the names, each with its NUL; or the expression
    void *pattern; // the compiled expression, or NULL
    int fault;     // PCRE2's error code, once a search has been given up
} module_set;

// PEFT names a module by its path in the model that it wrapped, and a multimodal one nests the text
// model. Parameters come here under the text model's names.
typedef enum {
    NAMING_TEXT,             // model.layers.0, lm_head
    NAMING_MULTIMODAL,       // model.language_model.layers.0, lm_head
    NAMING_EARLY_MULTIMODAL, // language_model.model.layers.0, language_model.lm_head
} adapter_naming;

typedef struct {
    char text[ADAPTER_NAME_BYTES];
} adapter_name;

// rank_pattern or alpha_pattern: numbers for the targets whose names end as its keys do.
typedef struct {
    struct json_object *values; // by key; NULL if there are none
    buffer keys;                // of module_set, in the same order
} value_pattern;

typedef struct {
    int rank;
    double alpha, dropout;
    value_pattern ranks, alphas;
    bool rank_stabilized;
    bool all_linear; // every projection is a target
    module_set targets, exclusions;
    module_set parameters; // target_parameters
    module_set saved;      // modules_to_save: these are trained whole
    bool keeps_tying;      // ensure_weight_tying, where it has an effect on a tied model
    adapter_naming naming; // in the sets
    bool base_on_hub;      // so that its name may end in @REVISION
} adapter_config;

// `targets` is "all-linear", names between commas, or a regular expression; no names at all mean
// PEFT's choice for the family. `parameters` is names between commas. The caller fills in the
// numbers. Neither of these two needs adapter_config_free after a failure.
bool adapter_config_new(adapter_config *self, const char *targets, const char *parameters,
                        const char *family, osp_error *error);
// Reads `folder`/adapter_config.json, and refuses by name what is more than plain LoRA.
bool adapter_config_read(adapter_config *self, const char *folder, const char *family,
                         osp_error *error);
void adapter_config_free(adapter_config *self);
// The model that the adapter in `folder` was trained on, as NAME[@REVISION]; empty if unknown.
bool adapter_read_base(const char *folder, path_text *base, osp_error *error);

// Appends the text of adapter_config.json. `transposed` is for weights stored as GPT-2's are.
bool adapter_config_format(const adapter_config *self, const char *base_model, bool transposed,
                           buffer *text, osp_error *error);

// Of a target that no pattern names.
double adapter_scale(const adapter_config *self);

typedef struct {
    int rank;
    double scale;
} factor_form;

// Of one weight, which is a target through its module, or by target_parameters.
factor_form adapter_factor_form(adapter_config *self, const char *weight_name, bool by_parameter);

// Whether the module of a weight such as "model.layers.0.mlp.up_proj.weight" is a target.
// `is_projection` is false for embeddings, norms and the head, which "all-linear" leaves alone.
bool adapter_targets(adapter_config *self, const char *weight_name, bool is_projection);
// Whether target_parameters names it.
bool adapter_targets_parameter(adapter_config *self, const char *parameter_name);
// Fails if a regular expression was too costly to match in an earlier call.
bool adapter_check_targets(const adapter_config *self, osp_error *error);

// Whether a parameter belongs to one of the modules_to_save.
bool adapter_saves(adapter_config *self, const char *parameter_name);

// The naming that a tensor of an adapter's file has.
adapter_naming adapter_naming_of(const char *tensor_name);
// Adds a parameter's module, by its whole name.
void adapter_list_module(module_set *set, adapter_naming naming, const char *parameter_name);
void adapter_list_parameter(module_set *set, adapter_naming naming, const char *parameter_name);
// Adds the module of a tower's tensor, named as in NAMING_MULTIMODAL, to the set that it belongs
// in.
void adapter_list_tower_module(adapter_config *self, module_set *targets, module_set *saved,
                               const char *tensor_name);
// Replaces both kinds of target and modules_to_save, and clears the exclusions. Takes over the
// sets.
bool adapter_replace_modules(adapter_config *self, adapter_naming naming, module_set targets,
                             module_set parameters, module_set saved, osp_error *error);
// The name in PEFT's file of a parameter. `part` is "", or what PEFT puts inside the parameter's
// module, such as ".lora_A" or ".base_layer".
adapter_name adapter_tensor_name(adapter_naming naming, const char *parameter_name,
                                 const char *part);
// That of a weight's factor ".lora_A" or ".lora_B". PEFT wraps a module once for each of its
// target_parameters, in their order; so of two, the first is the inner one.
adapter_name adapter_factor_name(adapter_naming naming, const char *weight_name, bool inner,
                                 const char *factor);
