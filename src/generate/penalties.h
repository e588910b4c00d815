// What the tokens of a row do to the scores of its next: penalties, bans and forced tokens.
#pragma once

#include "generate/sampling.h"

// False only if the scores would be the row's logits.
bool penalties_may_apply(const sampling *self, const sampling_row *row);
// Fills in a score for each token of the vocabulary; minus infinity for one that is ruled out.
// `spare` is as long.
void penalties_apply(const sampling *self, const sampling_row *row, float *scores, float *spare);
