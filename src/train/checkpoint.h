// Checkpoints: all that a run needs to go on, in files that depend on no budget or placement.
// docs/checkpoints.md gives the layout.
#pragma once

#include "io/files.h"
#include "train/trainer.h"

enum { CHECKPOINT_FORMAT = 1 };
#define CHECKPOINT_VALUES_FILE "master.safetensors"
#define CHECKPOINT_SUMS_FILE "checksums.xxh128"

// What a run began from, under names that lead there from any working directory. With them, a
// checkpoint can be opened as a model.
typedef struct {
    path_text model, adapter, tokenizer; // the last two are empty if there was none
    dtype save_type;                     // DTYPE_UNKNOWN unless --save-dtype was given
} run_inputs;

// A run's state. The model is placed for training or access. All ranks save and load together, and
// only rank 0 sees the folder.
typedef struct {
    model *model;
    trainer *trainer;
    uint64_t data_hash; // 0 where the caller brings each batch
    io_queue *queue;
    int64_t buffer_bytes;
    json_object *config;   // the model's
    uint64_t weights_hash; // of the weights that a whole run began with; else 0
    const run_inputs *inputs;
    bool any_length; // the run may have been extended or shortened since a checkpoint
    int64_t data_rows, data_tokens; // for model cards; 0 where the caller brings each batch
} run_state;

int64_t checkpoint_bytes(const model *trained);
// Fails if `ulimit -f` would not let it be saved.
bool checkpoint_check_size(const model *trained, const char *folder, osp_error *error);
// For a folder that the user named: without checksums, a state.json there may be the user's own.
bool checkpoint_check_replaceable(const run_state *run, const char *folder, osp_error *error);
// Replaces a checkpoint that is already there, but no other folder that holds something.
bool checkpoint_save(const run_state *run, const char *folder, osp_error *error);
// Fails with OSP_ERROR_INPUT, naming the file, if any byte differs from what was saved; and with
// OSP_ERROR_UNSUPPORTED for another program's checkpoint.
bool checkpoint_verify(const run_state *run, const char *folder, osp_error *error);
// The same for state.json, and for the values, which are all that a model needs. Of the run, these
// use only the queue and the buffer.
bool checkpoint_verify_state(const run_state *run, const char *folder, osp_error *error);
bool checkpoint_verify_values(const run_state *run, const char *folder, osp_error *error);
// Calls recipe_settle, and fails unless the result is the checkpoint's recipe. A run by epochs
// takes its length from the checkpoint, since that depended on the data.
bool checkpoint_settle(recipe *how, const char *folder, osp_error *error);
// Gives the larger of the model's vocabulary and the checkpoint's.
bool checkpoint_vocabulary(const model *trained, const char *folder, int64_t *tokens,
                           osp_error *error);
// Marks the parameters that the checkpoint holds, so that the next plan has room for their values.
bool checkpoint_make_room(model *trained, const char *folder, osp_error *error);
// Loads a verified checkpoint. One of another recipe, model or data is refused with nothing
// changed.
bool checkpoint_load(const run_state *run, const char *folder, osp_error *error);

// Gives NULL if state.json is missing, or does not match its checksum.
bool checkpoint_read_state(const run_state *run, const char *folder, json_object **state,
                           osp_error *error);
// Gives the path of something there that no checkpoint holds, or an empty one.
bool checkpoint_find_stranger(const char *folder, path_text *stranger, osp_error *error);

// ---- The checkpoints in a run's output folder

#define CHECKPOINT_PARTIAL ".partial"
#define CHECKPOINT_ASIDE ".replaced"

path_text checkpoint_path(const char *output, int64_t step);
// The step in a name such as "checkpoint-12", with or without one of the suffixes above; or 0.
int64_t checkpoint_step_in(const char *name);
// The latest step before `before` that has a checkpoint, or 0.
bool checkpoint_latest(const char *output, int64_t before, int64_t *step, osp_error *error);
// Puts back a checkpoint that was being replaced when the process died.
bool checkpoint_recover(const io_calls *calls, const char *folder, osp_error *error);

// A run lists its own checkpoints in a buffer of these, by rising step. It removes no others.
typedef struct {
    int64_t step;
    bool damaged;
} own_checkpoint;

// Lists the step as undamaged, whether or not it was there.
void checkpoint_note_own(buffer *own, int64_t step);
// Keeps those of `step` and of `best`, which may be 0, and then the newest undamaged ones until
// there are `limit`; or all if `limit` is 0. One to which somebody has added a file is never
// removed.
bool checkpoint_prune(const io_calls *calls, const char *output, int64_t step, int64_t best,
                      int64_t limit, buffer *own, osp_error *error);
