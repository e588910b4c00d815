#include "base/observer.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

void notify(const osp_observer *observer, const char *format, ...) {
    if (!observer || !observer->notice)
        return;
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    observer->notice(observer->context, text);
}

void notify_progress(const osp_observer *observer, osp_progress progress) {
    if (observer && observer->progress)
        observer->progress(observer->context, &progress);
}

bool may_continue(const osp_observer *observer, osp_error *error) {
    return !observer || !observer->should_stop || !observer->should_stop(observer->context) ||
           stopped_on_request(error);
}

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void sleep_seconds(double seconds) {
    time_t whole = (time_t)seconds;
    nanosleep(&(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)}, NULL);
}
