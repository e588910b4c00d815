#include "base/bytes.h"

#include <string.h>

const char *bytes_find(const void *data, size_t bytes, const void *part, size_t part_bytes) {
    return memmem(data, bytes, part, part_bytes);
}

const char *bytes_find_last(const void *data, int byte, size_t bytes) {
    return memrchr(data, byte, bytes);
}
