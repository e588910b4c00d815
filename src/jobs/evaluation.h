// Scoring rows by the model's loss.
#pragma once

#include "placing/placed_model.h"

bool evaluate_rows(placed_model *placed, const osp_rows *rows, osp_score *score, osp_error *error);
