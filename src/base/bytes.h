// Searching in bytes that may hold a NUL. Each returns NULL if it finds nothing.
#pragma once

#include <stddef.h>

const char *bytes_find(const void *data, size_t bytes, const void *part, size_t part_bytes);
const char *bytes_find_last(const void *data, int byte, size_t bytes);
