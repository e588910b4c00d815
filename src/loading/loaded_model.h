// A model whose parameters know their places in its files, with its adapter and its tokenizer. No
// weight is in memory yet: placing/ sees to that.
#pragma once

#include "formats/adapter.h"
#include "formats/export/sources.h"
#include "loading/source.h"
#include "runtime/runtime.h"
#include "text/encoder.h"
#include "train/checkpoint.h"

#define HEAD_NAME "lm_head.weight" // in a file, even where the model ties it

// What to load beside the model itself. The texts are borrowed, and empty if not given.
typedef struct {
    const char *adapter, *tokenizer, *base_model;
    dtype quantize; // only if dtype_is_quantized
    bool is_draft;  // it gives no notices, and every rank runs all of it
} load_request;

// A checkpoint whose values take the place of the model's, or are its adapter's.
typedef struct {
    path_text folder;
    bool is_adapter;
} checkpoint_layer;

#define FOR_EACH_CHECKPOINT(each, loaded)                                                          \
    for (const checkpoint_layer *(each) = BUFFER_ITEMS(&(loaded)->checkpoints, checkpoint_layer);  \
         (each) && (const char *)(each) < (loaded)->checkpoints.data + (loaded)->checkpoints.size; \
         (each)++)

// What an adapter has of a parameter: nothing, a value that replaces the model's, or one to train.
typedef enum { NOT_HELD, HELD_FROZEN, HELD_TRAINED } adapter_holding;

typedef struct {
    adapter_config config;     // only if loaded_has_adapter
    path_text folder;          // of --adapter, or the model's own; or empty
    adapter_holding *holdings; // for each of the architecture's parameters; NULL without a folder
    bool made_on_wrapper;      // its files name the text model as a part of a multimodal one
    buffer towers;             // of kept_tensor
    io_file *sorted_file;      // see rearranged.c
} model_adapter;

typedef struct {
    bool adapter_has_tokenizer, adapter_has_template;
    path_text recorded;   // a checkpoint's --tokenizer, which counts unless another is given
    path_text given;      // the folder or the GGUF file of --tokenizer; or empty
    tokenizer *tokenizer; // NULL if the folder has none,
    osp_error refusal;    // or if a GGUF model's cannot be used, for this reason
    encoder *encoder;     // NULL until loaded_open_text
    bool same_on_all_ranks;
    json_object *generation_config; // may be NULL
    bool has_own_end_tokens;        // so generation_config is not what the model's file holds
} model_text;

typedef enum {
    LOADING_OPENED, // the config is read
    LOADING_BOUND,  // every parameter has its source
    LOADING_READY,  // and all ranks have found the same model
} loading_phase;

// It points into itself, so it must not be copied.
typedef struct {
    runtime *runtime;
    load_request asked;
    loading_phase phase;
    osp_error unusable; // why there is no model, or none that a job may use; else OSP_OK

    model_source source;
    model_adapter adapter;
    buffer checkpoints; // of checkpoint_layer, the topmost first
    model_text text;
    store *store;
    model model;

    buffer earlier_models;          // see loaded_reshape
    io_file *quantized_file;        // from the first placement that needs it
    export_sources *export_sources; // rank 0's, from the start of training or the first export
    json_object *run_record; // of the run whose weights the model had at this revision; or NULL
    int64_t run_revision;
} loaded_model;

// ---- load.c

// Finds the folder and reads its config. Close it even after a failure.
bool loaded_open(loaded_model *self, runtime *shared, const char *name, load_request asked,
                 osp_error *error);
// Resolves the settings, and takes the model to LOADING_READY. Every job starts with this.
bool loaded_prepare(loaded_model *self, settings_purpose purpose, osp_error *error);
// The same, for a call that reads or changes parameters, which a dry run cannot.
bool loaded_prepare_for_access(loaded_model *self, osp_error *error);
// The type to infer in, if none is asked for.
dtype loaded_default_type(const loaded_model *self);

// ---- loaded_model.c

// It must not be placed.
void loaded_close(loaded_model *self);
// For a failure that leaves the weights half changed. Returns false, as will every later job.
bool loaded_give_up(loaded_model *self, const osp_error *error);
// Lets later exports describe the run of this record, for as long as the weights stay as they are.
void loaded_note_run(loaded_model *self, json_object *record);
// Whether the head and the token embedding are one parameter.
bool loaded_is_tied(const loaded_model *self);
adapter_holding loaded_holding(const loaded_model *self, int index);
int64_t loaded_count_parameters(const loaded_model *self, bool only_trained);
// The topmost checkpoint of a whole model, or NULL.
const char *loaded_full_checkpoint(const loaded_model *self);
// What an adapter on this model has as its base.
const char *loaded_base_name(const loaded_model *self);
// The adapter or its topmost checkpoint, even before it is bound; or empty.
const char *loaded_adapter_place(const loaded_model *self);
// The memory that is held between jobs. The process's own counts here, except for a draft.
int64_t loaded_standing_bytes(const loaded_model *self);
// What loading the tokenizer, or reading rows with nothing placed, may take.
int64_t loaded_reading_limit(const loaded_model *self);

// ---- adapter.c

static inline bool loaded_has_adapter(const loaded_model *self) {
    return self->adapter.config.rank > 0;
}

// Adds LoRA factors, with no values yet, to a model that has no adapter.
bool loaded_add_adapter(loaded_model *self, const lora_settings *lora, osp_error *error);
// A parameter's names in the adapter's export, and their number: none if the adapter does not hold
// it, and two for a tied embedding.
int loaded_adapter_names(const loaded_model *self, int index, adapter_name names[2]);

// ---- rearranged.c

// Whether an adapter's file would hold it in another order than we do: the factor B of a bank, and
// whatever follows a GGUF file's order.
static inline bool is_rearranged(const parameter *self) {
    return (self->is_factor && self->shape.transposed) || !shape_is_original(&self->shape);
}

// A parameter's form in an adapter's file, without its type; and where its elements are there.
tensor_form adapter_tensor_form(const parameter *self, const char *name);
element_map adapter_map(const parameter *self);
// The memory in which an export reorders such parameters, a part at a time.
int64_t loaded_reordering_bytes(const loaded_model *self);

// ---- text.c and end_tokens.c

// Loads the tokenizer and the chat template, unless there is an encoder already.
bool loaded_open_text(loaded_model *self, osp_error *error);
// Where rows are cut: at --max-length, or at the model's context if that is shorter.
int64_t loaded_max_length(const loaded_model *self);
// Lets these end a text too, here and in exports.
bool loaded_add_end_tokens(loaded_model *self, const end_tokens *ends, osp_error *error);

// ---- fingerprint.c

// Tells one model from another without reading it: a hash of an adapter's scale, and the start, the
// middle and the end of every parameter, wherever its file lies.
bool loaded_fingerprint_weights(const loaded_model *self, uint64_t *hash, osp_error *error);
// The same, with the configuration.
bool loaded_fingerprint_model(const loaded_model *self, uint64_t *hash, osp_error *error);
// All ranks call this together.
bool loaded_check_same_tokenizer(loaded_model *self, osp_error *error);

// ---- inputs.c

// Fails if writing `path` would change a file that the model, or its draft, is read from.
bool loaded_check_destination(const loaded_model *self, const char *path, osp_error *error);
// For a checkpoint to record.
void loaded_name_inputs(const loaded_model *self, run_inputs *names);
// Opens the files that an export copies, so that it has them even if they are moved meanwhile.
bool loaded_hold_export_sources(loaded_model *self, osp_error *error);
