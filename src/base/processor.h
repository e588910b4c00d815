// What only the operating system can tell of the processor.
#pragma once

#include <stdbool.h>

// Arm's sdot. False on other architectures.
bool processor_has_dot_product(void);
