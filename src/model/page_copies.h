// Copying full pages of the KV cache, which is how they change their tier.
#pragma once

#include "model/model.h"

typedef struct {
    int32_t from, to;
} page_copy;

// In order, between passes, in a placement with a pool of pages. A failure shows in the next pass.
void model_copy_pages(model *self, const page_copy *copies, int64_t count);
