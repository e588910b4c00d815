// The command reports its own errors as the library does.
#pragma once

#include "overspill.h"

#include <stdio.h>

// Each is false, for `return FAIL(...)`.
#define FAIL(error, kind, ...)                                                                     \
    ((error)->status = (kind), snprintf((error)->message, sizeof(error)->message, __VA_ARGS__),    \
     false)
#define FAIL_MEMORY(error) FAIL(error, OSP_ERROR_SYSTEM, "out of memory")
