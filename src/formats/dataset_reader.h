// The program of --dataset-reader, python/overspill/_reader.py, which reads through the datasets
// package. It runs apart, so that its memory is no part of the budget and is gone before a job
// runs.
//
// It is sent three texts, each ended by a NUL: "table", "saved" or "hub"; the location; and the
// choice of rows. It answers with a line for each row, which is a JSON object, and then "end" or
// "error MESSAGE". Only that last line shows that no row is missing.
#pragma once

#include "formats/row_sources.h"
#include "io/child.h"

// Without a command, which is NULL or empty, says how to get one.
bool dataset_reader_check(const char *command, const row_source *source, osp_error *error);
// Starts the program, unless it runs.
bool dataset_reader_ask(child *reader, const char *command, const row_source *source,
                        osp_error *error);
// For the first line that is no row, which is empty if there was none.
bool dataset_reader_check_end(child *reader, const char *line, osp_error *error);
