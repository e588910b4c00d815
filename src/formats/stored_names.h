// The names under which a mixture's files hold its weights. transformers keeps a block's experts in
// two tensors, experts.gate_up_proj and experts.down_proj, and calls them so. Files may have a
// tensor for each matrix of each expert, or older names; that follows the file, not the family.
#pragma once

#include "formats/weights.h"

typedef struct stored_naming stored_naming; // NULL: as transformers names them

typedef struct {
    char text[192];
} stored_name;

// `bank` is transformers' name of any one tensor of experts.
const stored_naming *stored_naming_find(const weights *index, const char *bank);
// Whether each matrix of an expert is a tensor of its own.
bool stored_naming_splits(const stored_naming *self);
stored_name stored_name_of(const stored_naming *self, const char *name);
// Where it splits: the `section`th matrix of a bank, counted over all its experts.
stored_name stored_section_name(const stored_naming *self, const char *bank, int64_t section);
// A table of n-grams may lie in parts, each of some of its rows.
stored_name stored_part_name(const char *table, int64_t part);
