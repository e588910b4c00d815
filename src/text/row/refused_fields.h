// Fields that other trainers act on and Overspill cannot. A row that has one is refused by its
// name.
#pragma once

#include "base/json.h"

bool refuse_fields(json_object *row, bool for_training, osp_error *error);
