// Scoring rows by the model's loss.
#pragma once

#include "placing/placed_model.h"

// Unless it is NULL, the sink gets each row with its own loss.
bool evaluate_rows(placed_model *placed, const osp_rows *rows, const osp_sink *sink,
                   osp_score *score, osp_error *error);
