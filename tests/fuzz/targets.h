// Each target hands the files of one input to a parser, and aborts if a promise is broken. An input
// is its files' contents in the target's order, between separators; an empty one is an absent file.
// Targets run in a folder that seeds.py has prepared, and write only there.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define FILE_SEPARATOR "\n=====\n"

typedef struct fuzz_target fuzz_target;

const fuzz_target *fuzz_begin(const char *name); // aborts if there is no such target
// "" if the input was accepted, or else the cause; valid until the next call.
const char *fuzz_run(const fuzz_target *target, const char *input, size_t bytes);
