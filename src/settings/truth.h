// The ways to write true and false in a flag, which are those of transformers' argument parser.
#pragma once

#include <stdbool.h>

// False if the text is none of them.
bool truth_parse(const char *text, bool *truth);
