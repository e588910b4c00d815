// A row under the names that --column gives it.
#pragma once

#include "formats/columns.h"
#include "text/allowance.h"

// Gives a new reference, to the same row if the map, which may be NULL, changes nothing in it.
bool row_rename(json_object *row, const column_map *columns, allowance *memory,
                json_object **renamed, osp_error *error);
