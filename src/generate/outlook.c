#include "generate/outlook.h"

#include "base/decimal.h"
#include "base/duration.h"

#include <math.h>

#define FIRST_PERIOD_SECONDS 60.0 // each later one is twice as long
#define WORTH_CORRECTING 0.25

void outlook_update(outlook *self, double now, int64_t new_tokens, int64_t most_tokens_left,
                    const osp_observer *observer) {
    const double seconds = now - self->checked_at;
    const int64_t tokens = new_tokens - self->checked_tokens;
    const bool has_begun = self->period_seconds > 0;
    if (has_begun && (seconds < self->period_seconds || !tokens))
        return;
    self->checked_at = now;
    self->checked_tokens = new_tokens;
    self->period_seconds = has_begun ? 2 * self->period_seconds : FIRST_PERIOD_SECONDS;
    if (!has_begun)
        return;
    const double rate = (double)tokens / seconds, left = (double)most_tokens_left / rate;
    if (left < FIRST_PERIOD_SECONDS ||
        (self->promised_end > 0 && fabs(now + left - self->promised_end) < WORTH_CORRECTING * left))
        return;
    self->promised_end = now + left;
    notify(observer, "At %s tokens a second, about %s are left, or less if rows end early",
           decimal_round(rate, 3).text, duration_format(left).text);
}
