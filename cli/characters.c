#include "characters.h"

#include <string.h>
#include <utf8proc.h>

character character_at(const char *text, size_t bytes) {
    int32_t code;
    const utf8proc_ssize_t length =
        utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)bytes, &code);
    return length > 0 ? (character){code, (size_t)length} : (character){NOT_UTF8, 1};
}

size_t character_write(int32_t code, char *text) {
    return (size_t)utf8proc_encode_char(code, (uint8_t *)text);
}

bool character_is_control(int32_t code) {
    return utf8proc_category(code) == UTF8PROC_CATEGORY_CC;
}

bool is_utf8(const char *text) {
    character next = {0};
    for (size_t rest = strlen(text); rest && next.code != NOT_UTF8; rest -= next.bytes)
        next = character_at(text += next.bytes, rest);
    return next.code != NOT_UTF8;
}

void write_visibly(FILE *terminal, const char *text, size_t bytes) {
    for (size_t at = 0; at < bytes;) {
        const character next = character_at(text + at, bytes - at);
        if (next.code == '\n' || next.code == '\t' ||
            (next.code != NOT_UTF8 && !character_is_control(next.code)))
            fwrite(text + at, 1, next.bytes, terminal);
        else if (next.code >= ' ') // a JSON string may hold these as they are
            fprintf(terminal, "\\u%04x", (unsigned)next.code);
        else if (next.code != '\r') // mostly the first half of a line break
            fprintf(terminal, "\\x%02x", (unsigned char)text[at]);
        at += next.bytes;
    }
}
