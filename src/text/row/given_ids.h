// Rows that are tokenized already: input_ids, and the lists that go with them.
#pragma once

#include "text/row/builder.h"

bool append_given_ids(row_builder *out, json_object *row, int64_t vocabulary_size,
                      osp_error *error);
