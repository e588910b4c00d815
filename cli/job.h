// One command's work, from checking its destinations to writing its report.
#pragma once

#include "arguments.h"
#include "display.h"

// A failure with an empty message needs none: the reader of standard output has gone.
bool job_run(const arguments *request, display *screen, osp_error *error);
// The part of a rank other than 0, which reads no rows and writes no results.
bool job_assist(const arguments *request, display *screen, osp_error *error);
