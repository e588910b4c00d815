#include "base/range.h"

#include <float.h>
#include <math.h>
#include <stdint.h>

static const struct {
    double lowest, highest;
    bool whole;
    const char *rule;
} ranges[] = {
    [RANGE_COUNT] = {1, INT32_MAX, true, "a whole number from 1 to 2147483647"},
    [RANGE_COUNT_OR_ZERO] = {0, INT32_MAX, true, "a whole number from 0 to 2147483647"},
    [RANGE_COUNT_OR_OFF] = {-1, INT32_MAX, true, "a whole number from -1 to 2147483647"},
    [RANGE_STEPS] = {0, INT32_MAX, false,
                     "a whole number from 0 to 2147483647, or a share of the run below 1"},
    [RANGE_SEED] = {0, 0x1p53 - 1, true, "a whole number from 0 to 9007199254740991"},
    [RANGE_THREADS] = {1, 1024, true, "a whole number from 1 to 1024"},
    [RANGE_ZERO_STAGE] = {0, 3, true, "0, 1, 2 or 3"},
    [RANGE_POWER] = {0, 127, true, "a whole number from 0 to 127"},
    [RANGE_POSITIVE] = {FLT_MIN, FLT_MAX, false, "a finite number above 0"},
    [RANGE_NOT_NEGATIVE] = {0, FLT_MAX, false, "a finite number, 0 or above"},
    [RANGE_SHARE] = {0, 1, false, "a number from 0 to 1"},
    [RANGE_BELOW_ONE] = {0, 1 - DBL_EPSILON, false, "a number from 0 to below 1"},
    [RANGE_PENALTY] = {-2, 2, false, "a number from -2 to 2"},
    [RANGE_SEQUENCES] = {1, 1024, true, "a whole number from 1 to 1024"},
    [RANGE_TOP_LOGPROBS] = {0, 256, true, "a whole number from 0 to 256"},
};

bool range_holds(range kind, double value) {
    bool whole = ranges[kind].whole || (kind == RANGE_STEPS && value > 1);
    return value >= ranges[kind].lowest && value <= ranges[kind].highest &&
           (!whole || value == floor(value));
}

bool range_is_whole(range kind) {
    return ranges[kind].whole;
}

const char *range_rule(range kind) {
    return ranges[kind].rule;
}
