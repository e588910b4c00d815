// UTF-8 from a keyboard, a pipe or a model, none of which can be trusted to be plain text.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { NOT_UTF8 = -1, REPLACEMENT_CHARACTER = 0xfffd, LONGEST_CHARACTER_BYTES = 4 };

typedef struct {
    int32_t code; // or NOT_UTF8, for one byte
    size_t bytes;
} character;

// Decodes the first character of a text that is not empty.
character character_at(const char *text, size_t bytes);
// Encodes one character as UTF-8, and returns its length.
size_t character_write(int32_t code, char *text);
// C0, DEL and C1: those that a terminal acts on.
bool character_is_control(int32_t code);
bool is_utf8(const char *text);

// Writes text for a terminal to show, with every control character but the line break and the tab
// spelled out. JSON keeps its meaning.
void write_visibly(FILE *terminal, const char *text, size_t bytes);
