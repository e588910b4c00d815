// Where a model comes from: its folder, its config, and the weight files that hold its tensors.
#pragma once

#include "base/json.h"
#include "formats/stored_names.h"
#include "io/files.h"
#include "loading/kept.h"
#include "model/model.h"

typedef struct {
    io_queue *io;
    buffer name;      // as the caller gave it: a folder, a GGUF file, or a repository on the hub
    path_text folder; // or the GGUF file, in which case no file beside it is read
    gguf_file *gguf;  // NULL for a folder
    bool from_hub;
    json_object *config; // as the model runs, which the weights or an adapter may have changed

    buffer files;        // of io_file pointers: the model's, an adapter's and an export's
    int64_t index_bytes; // of memory that reading their headers took
    path_text largest_file;
    int64_t largest_file_bytes;
    weight_layout layout;
    path_text original; // the repository that a GGUF file says it was made from; or empty
    const stored_naming *naming;
    buffer tables;         // of pointers to the sections and the scales that its tensors borrow
    int64_t split_tensors; // how many sections are tensors of their own
    // What the names of a multimodal model's files have for "model." and before "lm_head."
    stored_name text_stem, head_stem;
    buffer kept;       // of kept_tensor
    bool has_weights;  // only a dry run does without
    dtype stored_type; // of most of the weights; if they are quantized, the type to compute in
} model_source;

// An index of tensors whose files are open.
typedef struct {
    weights *index;
    int64_t first_file; // among the source's
} weight_files;

// Sets `name`, `folder` and `from_hub`, and `gguf` if that is what the name stands for.
bool source_locate(model_source *self, const char *name, const osp_observer *observer,
                   osp_error *error);
// Downloads the GGUF file of which the source has only the header, and opens it in its place.
bool source_fetch_gguf(model_source *self, const osp_observer *observer, osp_error *error);
void source_close(model_source *self);

// The files stay open until the source is closed. The caller keeps the index.
bool source_open_files(model_source *self, weights *index, weight_files *opened, osp_error *error);
io_file *source_file_of(const model_source *self, weight_files from, const stored_tensor *stored);
file_place source_place_of(const model_source *self, weight_files from,
                           const stored_tensor *stored);
// For the end of a job: weights that stayed in memory had no later read to notice a change.
bool source_check_unchanged(const model_source *self, osp_error *error);
// weights_find_form, which also marks the tensor as used.
const stored_tensor *source_take(weight_files from, tensor_form form, osp_error *error);
// Makes the tensor of this name the parameter's source, and marks it as used.
bool source_bind(const model_source *self, weight_files from, const char *name, parameter *target,
                 osp_error *error);
// The same for a parameter of the model itself, under the names that its files have.
bool source_bind_stored(model_source *self, weight_files from, parameter *target, osp_error *error);
// The same, where they have to be of this type, and not of any compute type.
bool source_bind_typed(model_source *self, weight_files from, dtype type, parameter *target,
                       osp_error *error);
// In how many tensors those files hold a parameter, and the form of each, without its type.
int64_t source_tensor_count(const model_source *self, const parameter_shape *shape);
tensor_form source_tensor_form(const model_source *self, const parameter_shape *shape,
                               int64_t index, stored_name *name);
// The name of such a tensor in an export.
stored_name source_exported_name(const model_source *self, const char *name);
// Reads two tensors that must both have this shape, and marks them as used.
bool source_compare(const model_source *self, weight_files from, const char *const names[2],
                    const parameter_shape *shape, int64_t memory_bytes,
                    const osp_observer *observer, bool *equal, osp_error *error);

// Zeroed memory that lasts as long as the source. NULL on failure.
void *source_new_table(model_source *self, int64_t bytes, osp_error *error);
// Such a table, with an entry for each section of a parameter.
file_place *source_new_sections(model_source *self, const parameter_shape *shape, osp_error *error);
// Once every parameter has its source: refuses a type that one cannot have, and sets stored_type.
bool source_settle_types(model_source *self, const model *whole, osp_error *error);

// The parameter as one tensor of that name, without its type.
tensor_form parameter_form(const parameter_shape *shape, const char *name);
// Makes a whole tensor in a file its source. Only a dry run has no file.
void parameter_set_source(parameter *self, io_file *file, int64_t offset, dtype type);
// The same, where a file may hold a transposed weight `turned`: as [outputs, inputs].
void parameter_set_home(parameter *self, file_place home, bool turned);
// The same, where each section has a place and a type of its own. The table is borrowed.
void parameter_set_sections(parameter *self, const file_place *sections, bool turned);
