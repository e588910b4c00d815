// The latest plan and what was measured, as one JSON object.
#pragma once

#include "jobs/generation.h"
#include "jobs/training.h"

void report_format(const placed_model *placed, const training_session *trained,
                   const generation_counts *generated, buffer *text);
