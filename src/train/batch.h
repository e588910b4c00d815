// A dataset's rows as the sequences of training steps, or of evaluation passes.
#pragma once

#include "comm/comm.h"
#include "sizing/sizing.h"
#include "train/dataset.h"
#include "train/recipe.h"

// The rows of the current step or pass.
typedef struct {
    arena memory;
    sequence *rows;
    int32_t *ids, *targets;
    int64_t count, tokens, target_count;
    int64_t next_place; // among all ranks' rows of the step; a row's random_key starts as its place
    bool whole_rows;    // as in batch_limits
    // One of each for every rank, to balance the samples with.
    struct assignment *assignments;
    struct load *loads;
} batch;

typedef struct {
    int64_t rows, tokens, longest;
    int ranks;
    bool whole_rows; // rows keep what follows their last target, and are padded to an even length
} batch_limits;

int64_t batch_bytes(batch_limits most);
bool batch_open(batch *self, batch_limits most, osp_error *error);
void batch_close(batch *self);
void batch_clear(batch *self);
bool batch_add(batch *self, dataset *data, int64_t index, osp_error *error);

// A sample is what a batch size counts: a row or, with packing, a run of rows that together fit
// max_length. Packed rows stay sequences of their own, so they share neither attention nor
// positions.
typedef struct {
    dataset *data;
    dataset_facts facts;
    spool *packs;  // first row and count of each; NULL without packing
    spool *fields; // see dataset_source; NULL unless they were asked for
    int64_t count;
    int64_t most_rows, most_tokens; // in one
} samples;

// Builds the dataset too. Close it even after a failure.
bool samples_build(samples *self, const dataset_source *source, io_queue *queue,
                   const char *spill_folder, osp_error *error);
// Moves a share of the rows, rounded up, to `held`. It comes before packing.
bool samples_hold_out(samples *self, double fraction, samples *held, io_queue *queue,
                      const char *spill_folder, osp_error *error);
bool samples_pack(samples *self, int64_t max_length, io_queue *queue, const char *spill_folder,
                  osp_error *error);
void samples_close(samples *self);

// This rank's samples of step `step`, counted from 0. They depend on no earlier step, so resuming
// is exact.
bool batch_of_step(batch *self, samples *all, const recipe *how, int64_t step, const comm *ranks,
                   osp_error *error);

// Hears of each pass: this rank's rows in it, with their `logprobs`, and its next row. Of N ranks,
// each has every Nth.
typedef struct {
    float *logprobs; // room for a chunk's
    bool (*take)(void *context, const batch *scored, int64_t next_row, osp_error *error);
    void *context;
} pass_listener;

// The mean loss of all rows. The model is placed for evaluation, or for training that evaluates.
// The listener may be NULL, and so may `accuracy`.
bool evaluate(model *scorer, samples *all, batch *room, const pass_listener *listener,
              const osp_observer *observer, osp_score *score, double *accuracy, osp_error *error);
