#pragma once

#include <stdint.h>

// What each thread adds to a CPU back end's host_bytes. It is needed before one is opened.
int64_t cpu_thread_bytes(void);
