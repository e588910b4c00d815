// Reads back the rows that an earlier run wrote, to see how far it came with these prompts. Memory
// does not depend on the file, whatever it holds.
#pragma once

#include "generate/prompts.h"
#include "io/line_file.h"

typedef enum {
    REST_NONE,
    REST_TORN,    // the start of the next row, or bytes that a power cut lost
    REST_RAGGED,  // a last line that has no end, and is not the start of the next row
    REST_FOREIGN, // anything else
} rest_kind;

typedef struct {
    int64_t count, bytes; // of the whole rows that begin the file, each that of its prompt
    rest_kind rest;
    int64_t last_run;       // the last of them that is no error, or else `count`
    uint64_t last_run_hash; // of its tokens and their log-probabilities
    bool is_batch_file;
} earlier_rows;

bool earlier_rows_read(earlier_rows *self, line_file *file, prompts *all,
                       const osp_observer *observer, osp_error *error);
// Whether a new row has the results of row `last_run`.
bool earlier_rows_agree(const earlier_rows *self, const char *row);
