// Finding the known name that a mistyped one was meant to be.
#pragma once

typedef struct {
    const char *typed;
    const char *meant; // NULL until a name is near enough
    int edits;
} spelling;

// Begin with (spelling){.typed = name}, and call this with every known name. A name is near if it
// differs by at most one edit for every four of its letters, and two in all.
void spelling_consider(spelling *self, const char *known);
