// Generation in which each rank takes every Nth prompt and works through them at its own pace.
// Now and then the ranks meet and pool their finished rows, which every sink gets in input order.
#pragma once

#include "generate/generate.h"

// The prompts of one rank. Rank 0's counts are bounds on any rank's.
prompts prompts_of_rank(const prompts *all, int rank, int ranks);

// `job` has all the prompts. Rows wait for their turn in the empty spool `waiting`.
bool generate_divided(const generation *job, comm *ranks, spool *waiting, generation_counts *counts,
                      osp_error *error);
