// Looking into a row. Letter case in a key does not matter, and a null is the same as no field.
#pragma once

#include "base/json.h"

// The field's value, or NULL.
json_object *row_field(json_object *row, const char *name);
// The same, but a blank string, which is how CSV spells a missing value, gives NULL too.
json_object *row_filled_field(json_object *row, const char *name);

// Both name the field in their error.
bool require_text(json_object *field, const char *name, osp_error *error);
bool require_list(json_object *field, const char *name, osp_error *error);
