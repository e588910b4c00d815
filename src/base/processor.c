#include "base/processor.h"

#include <sys/auxv.h>

bool processor_has_dot_product(void) {
#ifdef __aarch64__
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}
