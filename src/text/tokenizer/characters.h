// UTF-8, and the two ways in which vocabularies spell a raw byte.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define SPACE_MARKER "\xe2\x96\x81" // U+2581, SentencePiece's spelling of a space
enum { SPACE_MARKER_BYTES = 3 };

// These two take text that is known to be valid.
static inline size_t character_bytes(char first) {
    uint8_t byte = (uint8_t)first;
    return byte < 0x80 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
}

static inline int32_t character_at(const char *text) {
    size_t bytes = character_bytes(*text);
    int32_t code = bytes == 1 ? *text : *text & (0x7f >> bytes);
    for (size_t i = 1; i < bytes; i++)
        code = code << 6 | (text[i] & 0x3f);
    return code;
}

// For bytes that come one at a time, and are not known to be valid.
static inline bool character_may_begin(uint8_t byte) {
    return byte < 0x80 || (byte >= 0xc2 && byte <= 0xf4);
}

// `lead` is the byte before if that began the character, and else 0. The narrower ranges rule out
// overlong forms, surrogates and what lies past U+10FFFF.
static inline bool character_may_continue(uint8_t lead, uint8_t byte) {
    const int lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    const int highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return byte >= lowest && byte <= highest;
}

// A byte-level vocabulary spells each visible Latin-1 byte as itself and the other 68, in order,
// from U+0100 on. Writes one or two bytes and returns how many.
static inline size_t byte_level_spell(uint8_t byte, char *text) {
    if (byte > ' ' && byte < 0x7f) {
        text[0] = (char)byte;
        return 1;
    }
    int code = byte <= ' '    ? 0x100 + byte
               : byte <= 0xa0 ? 0x121 + (byte - 0x7f)
               : byte == 0xad ? 0x143
                              : byte;
    text[0] = (char)(0xc0 | code >> 6);
    text[1] = (char)(0x80 | (code & 0x3f));
    return 2;
}

// The byte that a character spells, or -1.
static inline int byte_level_read(int32_t code) {
    if (code < 0x100)
        return (code > ' ' && code < 0x7f) || (code > 0xa0 && code != 0xad) ? code : -1;
    return code <= 0x120   ? code - 0x100
           : code <= 0x142 ? 0x7f + (code - 0x121)
           : code == 0x143 ? 0xad
                           : -1;
}

// With byte fallback, a byte is a token of its own, such as <0x0A>.
enum { BYTE_TOKEN_BYTES = 6 };

static inline void byte_token_spell(uint8_t byte, char text[BYTE_TOKEN_BYTES + 1]) {
    snprintf(text, BYTE_TOKEN_BYTES + 1, "<0x%02X>", byte);
}
