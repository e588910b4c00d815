#pragma once

#include <pthread.h>

// Returns 0 or an errno. The thread blocks every signal, which leaves those to the host's threads.
int thread_start(pthread_t *handle, size_t stack_bytes, void *(*run)(void *), void *argument);
