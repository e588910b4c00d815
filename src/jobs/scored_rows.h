// Each row of an evaluation with its own loss, handed to every rank's sink in input order.
#pragma once

#include "train/batch.h"

// What writing them takes, for passes of so many `tokens`.
int64_t scored_rows_bytes(const dataset_facts *facts, int64_t tokens);

// `evaluate`, for samples that were read with their fields. This rank's scores wait for their turn
// in the empty spool `waiting`.
bool evaluate_each(model *scorer, samples *all, batch *room, spool *waiting, const osp_sink *sink,
                   const osp_observer *observer, osp_score *score, osp_error *error);
