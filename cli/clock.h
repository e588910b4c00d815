#pragma once

#include <time.h>

// Since some fixed moment. A signal handler may call it.
static inline double clock_seconds(void) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    return (double)clock.tv_sec + 1e-9 * (double)clock.tv_nsec;
}
