// One command's work, from checking its destinations to writing its report.
#pragma once

#include "arguments.h"
#include "display.h"

// A failure with an empty message is not to be printed: the reader of standard output has gone.
bool job_run(const arguments *request, display *screen, osp_error *error);
// What ranks other than 0 run in place of job_run. They read no rows and write no results.
bool job_assist(const arguments *request, display *screen, osp_error *error);
