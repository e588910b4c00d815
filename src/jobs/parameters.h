// Reading, replacing and resizing parameters. All ranks make each call.
#pragma once

#include "placing/placed_model.h"

bool parameter_get_rows(placed_model *placed, const char *name, int64_t first_row, int64_t rows,
                        float *values, osp_error *error);
bool parameter_set_rows(placed_model *placed, const char *name, int64_t first_row, int64_t rows,
                        const float *values, osp_error *error);
// Grows the token embedding and the head.
bool vocabulary_resize(placed_model *placed, int64_t tokens, bool training_begun, osp_error *error);
