// Standard error: notices and progress. A terminal gets one line that is redrawn; a log gets a
// line every --logging-steps, and otherwise one every half minute.
#pragma once

#include "overspill.h"

typedef struct {
    bool terminal;
    bool bar_drawn;
    bool bar_held; // unfinished text is on the terminal's last line
    char activity[32];
    struct {
        double seconds;
        int64_t done, tokens;
    } start; // when the current activity began; rates are measured from here
    double shown_at_seconds;
    int64_t total_steps;
    osp_step step; // the latest
} display;

void display_init(display *self);
// Leaves should_stop for the caller to set.
osp_observer display_observer(display *self);
osp_callbacks display_callbacks(display *self);
// Erases the bar, so that something else can be written.
void display_clear(display *self);
// A line or several. Control characters, which may come from a user's files, are spelled out.
void display_say(display *self, const char *prefix, const char *text);
