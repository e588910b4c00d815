// The variables of huggingface_hub, read as it reads them. An empty one counts as unset.
#pragma once

#include "base/path.h"

// The name of the variable that forbids asking the hub, or NULL.
const char *hub_offline_variable(void);
bool hub_may_link(void);
bool hub_cache_root(path_text *root, osp_error *error);

typedef struct {
    const char *endpoint;
    path_text token;        // empty if there is none to send
    path_text token_source; // a variable or a file
    bool withholds_token;
    long answer_seconds, stall_seconds; // of silence, after a question and within a download
} hub_access;

bool hub_access_read(hub_access *access, osp_error *error);

// The first word of a small file; empty if there is none.
path_text hub_read_word(const char *path);
