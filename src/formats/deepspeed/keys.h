// The keys of a DeepSpeed configuration, and what Overspill does about each.
#pragma once

#include "base/range.h"

#include <stddef.h>

typedef enum {
    // Obeyed: each fills the field at `offset` in a deepspeed_config.
    KEY_NUMBER,
    KEY_SWITCH,
    KEY_CHOICE,
    KEY_BETAS,
    KEY_PATH,
    KEY_OLD_OFFLOAD, // a switch that stands for the device "cpu"

    KEY_BLOCK,    // an object, whose own keys follow
    KEY_UNNEEDED, // changes no result here, whatever it holds
    // Result-changing features that Overspill lacks.
    KEY_REFUSED_IF_ON,  // true, or an object with "enabled": true
    KEY_REFUSED_IF_OFF, // false
    KEY_REFUSED,        // anything but false and an empty object
} key_role;

typedef struct {
    const char *path;
    key_role role;
    bool for_inference; // otherwise only training looks at it
    bool for_module;    // only for another framework's model; it goes before a rule for all
    size_t offset;
    range range;
    const char *const *choices; // in the order of their enum, then NULL
} key_rule;

// Ends with a NULL path.
extern const key_rule deepspeed_keys[];
