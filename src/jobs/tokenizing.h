// Showing the ids and labels that training would make of each row.
#pragma once

#include "placing/placed_model.h"

bool tokenize_to_sink(placed_model *placed, const osp_rows *rows, bool as_text,
                      const osp_sink *sink, osp_error *error);
