// Draft tokens that cost nothing to make: what came after the same words earlier in the row.
#pragma once

#include <stdint.h>

// Writes up to `limit` ids after the `known` ones: what followed the longest earlier match of the
// row's end. Returns how many.
int32_t prompt_lookup(int32_t *ids, int32_t known, int32_t limit);
