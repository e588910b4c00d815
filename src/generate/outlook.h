// How long a generation will take, at the pace that it has. A count of finished rows cannot tell
// that until the first is out, which for a streamed model may take hours.
#pragma once

#include "base/observer.h"

// Starts as zero.
typedef struct {
    double checked_at, period_seconds;
    int64_t checked_tokens;
    double promised_end; // 0 until the observer has been told
} outlook;

// After each pass. Tells the observer after a minute, and again if that was off by a quarter.
void outlook_update(outlook *self, double now, int64_t new_tokens, int64_t most_tokens_left,
                    const osp_observer *observer);
