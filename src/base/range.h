// The values that a setting may take, whether it comes from a flag or from a file.
#pragma once

#include <stdbool.h>

typedef enum {
    RANGE_COUNT,         // 1, 2, ...
    RANGE_COUNT_OR_ZERO, // 0, 1, ...
    RANGE_COUNT_OR_OFF,  // -1, 0, 1, ...
    RANGE_STEPS,         // 0, 1, ..., or below 1 a share of the run
    RANGE_SEED,
    RANGE_THREADS,
    RANGE_ZERO_STAGE,
    RANGE_POWER, // a power of two that f32 can hold
    RANGE_POSITIVE,
    RANGE_NOT_NEGATIVE,
    RANGE_SHARE,     // [0, 1]
    RANGE_BELOW_ONE, // [0, 1)
    RANGE_PENALTY,   // OpenAI's
    RANGE_SEQUENCES,
    RANGE_TOP_LOGPROBS,
} range;

bool range_holds(range kind, double value);
bool range_is_whole(range kind);
// The words that follow "must be" in a message, such as "a number above 0".
const char *range_rule(range kind);
