// Four lanes are what x86-64 and aarch64 both have without asking.
#include "generate/logits.h"

#include <math.h>
#include <string.h>

enum { LANES = 4 };
typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t masks __attribute__((vector_size(LANES * sizeof(float))));

// Lanes past `count` hold minus infinity, which changes neither a maximum nor a sum of weights.
static inline floats load(const float *from, int64_t count) {
    floats lanes = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    if (count >= LANES)
        memcpy(&lanes, from, sizeof lanes);
    else
        lanes = (floats){from[0], count > 1 ? from[1] : lanes[1], count > 2 ? from[2] : lanes[2],
                         lanes[3]};
    return lanes;
}

static inline floats choose(masks where, floats yes, floats no) {
    return (floats)((where & (masks)yes) | (~where & (masks)no));
}

float logits_highest(const float *logits, int64_t count) {
    floats highest = load(logits, count);
    masks broken = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        floats lanes = load(logits + i, count - i);
        highest = choose((masks)(lanes > highest), lanes, highest);
        broken |= ~(masks)(lanes <= INFINITY);
    }
    if (broken[0] | broken[1] | broken[2] | broken[3])
        return NAN;
    return fmaxf(fmaxf(highest[0], highest[1]), fmaxf(highest[2], highest[3]));
}

float logits_mask(const float *logits, const uint8_t *allowed, int64_t count, float *masked) {
    const floats none = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    const masks byte_of_lane = {0xff, 0xff00, 0xff0000, 0xff000000};
    floats highest = none;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        const uint8_t *four = allowed + i;
        const uint32_t bytes =
            four[0] | (uint32_t)four[1] << 8 | (uint32_t)four[2] << 16 | (uint32_t)four[3] << 24;
        const floats lanes =
            choose((masks)((byte_of_lane & bytes) == 0), none, load(logits + i, LANES));
        highest = choose((masks)(lanes > highest), lanes, highest);
        memcpy(masked + i, &lanes, sizeof lanes);
    }
    for (; i < count; i++)
        highest[0] = fmaxf(highest[0], masked[i] = allowed[i] ? logits[i] : -INFINITY);
    return fmaxf(fmaxf(highest[0], highest[1]), fmaxf(highest[2], highest[3]));
}

int64_t logits_find(const float *logits, float highest) {
    int64_t at = 0;
    while (logits[at] < highest || (isnan(highest) && !isnan(logits[at])))
        at++;
    return at;
}

// For x <= 0, as 2^n * exp(r) with |r| <= ln(2) / 2. What would be subnormal is 0.
static inline floats exponential(floats x) {
    const float rounder = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    floats shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    floats r = x - n * ln2_high - n * ln2_low;
    floats tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    floats series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * tail)));
    return (floats)((masks)(x > -86) & ((masks)series + ((masks)shifted << 23)));
}

double logits_weigh(const float *logits, int64_t count, float highest, float temperature,
                    float *weights) {
    double sum = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        floats terms = exponential((load(logits + i, count - i) - highest) / temperature);
        sum += (terms[0] + terms[2]) + (terms[1] + terms[3]);
        for (int lane = 0; weights && lane < LANES && i + lane < count; lane++)
            weights[i + lane] = terms[lane];
    }
    return sum;
}
