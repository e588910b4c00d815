#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <utf8proc.h>

// The length of the text's longest start that is valid UTF-8.
static inline size_t utf8_valid_bytes(const char *text, size_t bytes) {
    size_t at = 0;
    while (at < bytes) {
        const uint8_t *next = (const uint8_t *)text + at;
        int32_t code;
        utf8proc_ssize_t length =
            *next < 0x80 ? 1 : utf8proc_iterate(next, (utf8proc_ssize_t)(bytes - at), &code);
        if (length < 0)
            break;
        at += (size_t)length;
    }
    return at;
}

// The length of the byte order mark with which the text begins, if any.
static inline size_t utf8_mark_bytes(const char *text, size_t bytes) {
    return bytes >= 3 && !memcmp(text, "\xef\xbb\xbf", 3) ? 3 : 0;
}

static inline bool utf8_is_continuation(char byte) {
    return ((unsigned char)byte & 0xc0) == 0x80;
}
