// What can be typed: the commands, and the flags of each.
#pragma once

#include "overspill.h"

typedef struct {
    const char *name;
    unsigned bit; // OSP_FOR_*
    const char *usage, *summary, *example;
} command;

// The flags that say where rows come from, where results go, and who may send requests. The rest
// are the library's.
enum {
    FLAG_PROMPT,
    FLAG_RAW,
    FLAG_SHOW,
    FLAG_INPUT,
    FLAG_DATA,
    FLAG_EVAL_DATA,
    FLAG_OUTPUT,
    FLAG_OUTPUT_DIR,
    FLAG_REPORT,
    FLAG_HOST,
    FLAG_PORT,
    FLAG_API_KEY,
    FLAG_ALLOW_ORIGIN,
    FLAG_ALLOW_HOST,
    FLAG_MAX_REQUESTS,
    OWN_FLAGS
};

// For listing them by index; NULL past the last. A command's own flags precede the library's.
const command *command_at(size_t index);
const osp_option *flag_at(size_t index);

// A failure suggests what may have been meant.
bool command_find(const char *name, const command **found, osp_error *error);
// Also finds Trainer's flags, which flag_at leaves out. Below OWN_FLAGS, *index is a FLAG_*.
const osp_option *flag_find(const command *owner, const char *name, size_t *index,
                            osp_error *error);
