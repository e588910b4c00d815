// Messages that are typed or pasted at a terminal, with libedit's editing and history.
#pragma once

#include "input.h"

typedef struct editor editor;

// Takes over the terminal of standard input, and echoes on `screen`. There can be only one.
// NULL if memory ran out.
editor *editor_open(input *keys, FILE *screen);
void editor_close(editor *self); // NULL is allowed

// False at the end of the input. Ctrl-C gives an empty message.
bool editor_read(editor *self, message *typed);
