#include "base/exit.h"

#include <stdlib.h>

bool at_exit_with_status(void (*handler)(int status, void *context), void *context) {
    return !on_exit(handler, context);
}
