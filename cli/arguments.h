// The command line, read and checked.
#pragma once

#include "commands.h"

typedef struct {
    const command *command; // NULL if only --help or --version was given
    const char *model;
    const char *given[OWN_FLAGS]; // by FLAG_*; NULL if absent
    const char *system;           // or NULL
    const char **prompts;         // ends with NULL
    size_t prompt_count;
    const char **data, **eval_data; // of --input or --data, and --eval-data; each ends with NULL
    const char **origins, **hosts;  // that serve allows; each ends with NULL
    char *api_key;                  // a copy, since its word is blanked out
    osp_options *options;
    bool help, version, dry_run, raw, resume, show;
    bool alone; // --ranks 1
} arguments;

// `words` follow the program's name, end with NULL, and are borrowed. Free `self` either way.
bool arguments_parse(arguments *self, char **words, osp_error *error);
void arguments_free(arguments *self);
