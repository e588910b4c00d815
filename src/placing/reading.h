// Reading a job's rows within the budget: beside the placement if they fit, and else in its stead.
#pragma once

#include "generate/prompts.h"
#include "placing/placed_model.h"

enum { ASSUMED_PROMPT_TOKENS = 512 };

// Forgets what was assumed, and what reading took, in the job before.
void placed_begin_job(placed_model *self);
// loaded_open_text, which has the placement's memory to itself if there is anything to load.
bool placed_open_text(placed_model *self, osp_error *error);
// A bound on the memory that reading a row of so many bytes takes.
int64_t row_reading_bytes(int64_t row_bytes);

// Close what these read even after a failure.
// Rank 0 reads for all. Without rows, a dry run assumes some: of samples, `assumed_rows` long ones.
bool placed_read_samples(placed_model *self, const osp_rows *rows, int64_t assumed_rows,
                         samples *read, osp_error *error);
// The same for a run, whose first row it shows. --eval-fraction of the rows go to `held`.
bool placed_read_training(placed_model *self, const osp_rows *rows, bool packing,
                          int64_t assumed_rows, samples *training, samples *held, osp_error *error);
// A run's own rows to evaluate.
bool placed_read_held_out(placed_model *self, const osp_rows *rows, samples *read,
                          osp_error *error);
// The same as placed_read_samples, with each row's fields.
bool placed_read_samples_and_fields(placed_model *self, const osp_rows *rows, int64_t assumed_rows,
                                    samples *read, osp_error *error);
bool placed_read_prompts(placed_model *self, const osp_rows *rows, request_defaults *defaults,
                         prompts *read, osp_error *error);
// Each rank reads its own rows, which may be none if there are other ranks.
bool placed_read_own_samples(placed_model *self, const osp_rows *rows, samples *read,
                             osp_error *error);

// Hands over each row's tokens and keeps none, on this rank alone.
bool placed_stream_tokens(placed_model *self, const osp_rows *rows, dataset_visitor *visit,
                          void *context, osp_error *error);
