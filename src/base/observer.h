// Notices, progress and requests to stop. The observer, and any of its callbacks, may be NULL.
#pragma once

#include "base/error.h"

PRINTF_LIKE(2) void notify(const osp_observer *observer, const char *format, ...);
void notify_progress(const osp_observer *observer, osp_progress progress);
// Fails with OSP_ERROR_STOPPED once the caller wants the job to end.
bool may_continue(const osp_observer *observer, osp_error *error);

double monotonic_seconds(void);
void sleep_seconds(double seconds); // a signal cuts it short

// Sets OSP_ERROR_STOPPED and returns false, for when a callback has asked to stop.
static inline bool stopped_on_request(osp_error *error) {
    return FAIL(error, OSP_ERROR_STOPPED, "stopped on request");
}
