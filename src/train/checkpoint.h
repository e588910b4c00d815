// Checkpoints: all that a run needs to go on, in files that depend on no budget or placement.
// docs/checkpoints.md gives the layout.
#pragma once

#include "io/files.h"
#include "train/trainer.h"

enum { CHECKPOINT_FORMAT = 1 };

// A run's state. The model is placed for training or access. All ranks save and load together, and
// only rank 0 sees the folder.
typedef struct {
    model *model;
    trainer *trainer;
    uint64_t data_hash; // 0 where the caller brings each batch
    io_queue *queue;
    int64_t buffer_bytes;
} run_state;

int64_t checkpoint_bytes(const model *trained);
// Replaces a checkpoint that is already there, but no other folder that holds something.
bool checkpoint_save(const run_state *run, const char *folder, osp_error *error);
// Fails with OSP_ERROR_INPUT, naming the file, if any byte differs from what was saved; and with
// OSP_ERROR_UNSUPPORTED for another program's checkpoint.
bool checkpoint_verify(const run_state *run, const char *folder, osp_error *error);
// Settles a recipe, and fails unless it is the checkpoint's. A run by epochs has the length that
// its data gave it, which only the checkpoint knows.
bool checkpoint_settle(recipe *how, const char *folder, osp_error *error);
// What the model's vocabulary has to grow to; as it is, unless the checkpoint's is larger.
bool checkpoint_vocabulary(const model *trained, const char *folder, int64_t *tokens,
                           osp_error *error);
// Lets the next placement hold all that a checkpoint brings.
bool checkpoint_make_room(model *trained, const char *folder, osp_error *error);
// Of a verified checkpoint. One of another recipe, model or data is refused with nothing changed.
bool checkpoint_load(const run_state *run, const char *folder, osp_error *error);

typedef struct {
    int64_t began_at;
    int64_t step_rows, rank_rows; // of a step; and what the flags asked for on each rank
} run_origin;

// Zero where it does not say, or is damaged.
bool checkpoint_origin(const run_state *run, const char *folder, run_origin *origin,
                       osp_error *error);

// ---- The checkpoints in a run's output folder

path_text checkpoint_path(const char *output, int64_t step);
// The latest step before `before` that has one, or 0.
bool checkpoint_latest(const char *output, int64_t before, int64_t *step, osp_error *error);
// Keeps the newest `limit` up to `step`, or all if that is 0, and removes half-written ones.
// The steps in `damaged` do not count; `step` has just been saved, and is struck from them.
bool checkpoint_prune(const io_calls *calls, const char *output, int64_t step, int64_t limit,
                      buffer *damaged, osp_error *error);
// Puts back a checkpoint that was being replaced when the process died.
bool checkpoint_recover(const io_calls *calls, const char *folder, osp_error *error);
